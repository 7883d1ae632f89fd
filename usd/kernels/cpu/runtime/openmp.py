"""Finds the entry point that starts a parallel region in the OpenMP runtime that torch uses."""

import ctypes
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int, c_uint, c_void_p

import torch

# Takes the address of a C function, the address that is its argument, and a thread count.
RunParallel = Callable[[int, int, int], None]

# torch uses Intel's runtime on x86, and Microsoft's on ARM. Both implement MSVC's ABI.
WINDOWS_LIBRARIES = ("libiomp5md.dll", "vcomp140.dll")
OMP_PAUSE_SOFT = 1


def find_openmp() -> RunParallel | None:
    """Return None if there is no runtime, and warn if torch itself uses several threads."""
    if sys.platform == "win32":
        candidates = [(_bind_msvc_abi, name) for name in WINDOWS_LIBRARIES]
    else:
        # Except on Windows, a symbol lookup in a library covers those that it links to.
        candidates = [(_bind_gnu_abi, torch._C.__file__)]
    for bind, library_name in candidates:
        with suppress(OSError, AttributeError):  # The library or the symbol is missing.
            return bind(ctypes.CDLL(library_name))
    if torch.get_num_threads() > 1:
        warnings.warn(
            "usd found no OpenMP runtime in torch, so its CPU kernels run on one thread instead "
            f"of {torch.get_num_threads()}.",
            stacklevel=1,
        )
    return None


def _bind_gnu_abi(library: ctypes.CDLL) -> RunParallel:
    parallel = library.GOMP_parallel
    parallel.argtypes, parallel.restype = [c_void_p, c_void_p, c_uint, c_uint], None
    # A forked child would wait for its parent's workers, in torch's operators too. Pausing ends the
    # forking thread's workers, and each process starts new ones at its next parallel region.
    pause = library.omp_pause_resource_all
    os.register_at_fork(before=lambda: pause(OMP_PAUSE_SOFT))
    return lambda function, argument, thread_count: parallel(function, argument, thread_count, 0)


def _bind_msvc_abi(library: ctypes.CDLL) -> RunParallel:
    set_thread_count, fork = library._vcomp_set_num_threads, library._vcomp_fork
    set_thread_count.argtypes, set_thread_count.restype = [c_int], None
    # Whether to run in parallel, the argument count and the function. The arguments are variadic.
    fork.argtypes, fork.restype = [c_int, c_int, c_void_p], None

    def run_parallel(function: int, argument: int, thread_count: int) -> None:
        set_thread_count(thread_count)  # For this thread's next region only.
        fork(1, 1, function, c_void_p(argument))

    return run_parallel
