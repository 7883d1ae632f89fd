"""A mock of `torch.cuda` for the simulated device.

A graph records the operators and kernels of its stream, and replays only those, on the same memory.
As in torch, one capture runs at a time, a host sync fails it, and destroying a graph frees its
stream's cuBLAS workspace. A replay that needs a freed workspace raises, where a GPU might not.
"""

import itertools
import threading
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree

STREAM_COUNT = 32  # The size of torch's round-robin pool of streams.
MATMUL_OPS = {"linear", "mm", "addmm", "bmm", "matmul"}


class State:
    capture_count = replay_count = failed_capture_count = 0
    debug_mode = 0
    active_graph = None  # The graph under capture.
    workspaces = {}  # noqa: RUF012


class Stream:
    _ids = itertools.cycle(range(1, 1 + STREAM_COUNT))

    def __init__(self, stream_id=None):
        self.stream_id = next(self._ids) if stream_id is None else stream_id

    def wait_stream(self, stream):
        pass


class _ThreadState(threading.local):
    stream = Stream(0)


_thread_state = _ThreadState()


class Workspace:
    def __init__(self, in_pool):
        self.in_pool, self.is_freed = in_pool, False


class MemoryPool:
    def __init__(self):
        self.graphs = weakref.WeakSet()


def clear_workspaces(*stream_ids):
    """Free the workspaces of `stream_ids`, or all, except those in a graph's memory pool."""
    for stream_id in stream_ids or list(State.workspaces):
        if workspace := State.workspaces.pop(stream_id, None):
            workspace.is_freed = not workspace.in_pool


class Graph:
    def __init__(self):
        self.kernels, self.workspaces, self.stream = [], set(), None

    def pool(self):
        return self._pool

    @torch.inference_mode()
    def replay(self):
        if any(workspace.is_freed for workspace in self.workspaces):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        State.replay_count += 1
        for kernel in self.kernels:
            kernel()

    def __del__(self):
        if self.stream is not None:
            clear_workspaces(self.stream)


@contextmanager
def capture_graph(graph, pool, new_stream, mode):
    if State.active_graph is not None:
        raise RuntimeError("another capture is in progress")
    if pool is not None and not pool.graphs:
        raise RuntimeError("the memory pool was freed with its last graph")
    graph.stream, graph._pool, State.active_graph = (
        new_stream.stream_id,
        pool or MemoryPool(),
        graph,
    )
    graph._pool.graphs.add(graph)
    State.capture_count += 1
    try:
        with use_stream(new_stream):
            yield
    except BaseException:
        State.failed_capture_count += 1
        raise
    finally:
        State.active_graph = None


@contextmanager
def use_stream(new_stream):
    old_stream, _thread_state.stream = _thread_state.stream, new_stream
    try:
        yield
    finally:
        _thread_state.stream = old_stream


def _get_capturing_graph():
    graph = State.active_graph
    return graph if graph and graph.stream == _thread_state.stream.stream_id else None


def check_sync_allowed():
    if _get_capturing_graph():
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def record_kernel(kernel):
    if graph := _get_capturing_graph():
        graph.kernels.append(kernel)


def record_operator(operator, args, kwargs, result):
    graph, name = _get_capturing_graph(), operator.overloadpacket.__name__
    if name in MATMUL_OPS:
        workspace = State.workspaces.setdefault(
            _thread_state.stream.stream_id, Workspace(bool(graph))
        )
        if graph:
            graph.workspaces.add(workspace)
    if graph and "empty" not in name:
        graph.kernels.append(partial(_replay_operator, operator, args, kwargs, result))


def _replay_operator(operator, args, kwargs, result):
    for old, new in zip(*map(pytree.tree_leaves, (result, operator(*args, **kwargs))), strict=True):
        if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


MODULE = SimpleNamespace(
    CUDAGraph=Graph,
    graph=capture_graph,
    Stream=Stream,
    stream=use_stream,
    current_stream=lambda: _thread_state.stream,
    set_stream=partial(setattr, _thread_state, "stream"),
    device=lambda _: nullcontext(),
    get_sync_debug_mode=lambda: State.debug_mode,
    set_sync_debug_mode=partial(setattr, State, "debug_mode"),
    # What torch and transformers require of any device module.
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device: torch.get_rng_state(),
    set_rng_state=lambda state, device: torch.set_rng_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    _is_in_bad_fork=lambda: False,
)
