"""CUDA graph capture, guarded against host syncs, other threads and stale cuBLAS workspaces."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from usd.core.platform import get_cuda_module
from usd.models import hf_compat

_capture_lock = threading.Lock()  # A process may run one capture at a time.


def capture_cuda_graph(function: Callable[[], object], device: torch.device, pool: Any) -> Any:
    """Return the graph of the idempotent `function`, in the memory `pool` (None for a new one).

    Return None, without starting a capture, if `function` synchronizes with the host. That would
    fail the capture, which can corrupt torch's allocator and random generator.
    """
    cuda = get_cuda_module(device)
    with _capture_lock, cuda.device(device):
        caller_stream, capture_stream = cuda.current_stream(), _get_capture_stream(device)
        capture_stream.wait_stream(caller_stream)
        try:
            with cuda.stream(capture_stream):
                function()  # A warm-up, since the lazy set-up of libraries can't be captured.
                if _has_host_sync(cuda, function):
                    return None
            graph = cuda.CUDAGraph()
            with _isolate_capture(), cuda.graph(graph, pool, capture_stream, "thread_local"):
                function()
            return graph
        finally:
            cuda.set_stream(caller_stream)  # A failed capture leaves `capture_stream` current.
            caller_stream.wait_stream(capture_stream)


@cache
def _get_capture_stream(device: torch.device) -> Any:
    """Return one stream for all captures, since a pool reuses memory only within a stream."""
    return get_cuda_module(device).Stream()


def _has_host_sync(cuda: Any, function: Callable[[], object]) -> bool:
    """Return whether `function` syncs in this thread. torch warns of the syncs of all threads."""
    thread_ids: set[int] = set()
    debug_mode, show_warning = cuda.get_sync_debug_mode(), warnings.showwarning

    def record_sync(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if "synchronizing CUDA operation" in str(message):
            thread_ids.add(threading.get_ident())
        else:
            show_warning(message, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.showwarning = record_sync
        cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            cuda.set_sync_debug_mode(debug_mode)
    return threading.get_ident() in thread_ids


@contextmanager
def _isolate_capture() -> Iterator[None]:
    # cuBLAS keeps a workspace for each stream, and frees it when any graph of the stream is
    # destroyed. Clearing them before and after a capture puts the graph's in its own pool.
    was_gc_enabled = gc.isenabled()
    hf_compat.clear_cublas_workspaces()
    gc.disable()  # Destroying another graph would fail the capture.
    try:
        yield
    finally:
        if was_gc_enabled:
            gc.enable()
        hf_compat.clear_cublas_workspaces()
