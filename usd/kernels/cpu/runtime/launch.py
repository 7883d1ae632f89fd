"""Runs a compiled kernel on torch's own threads.

Numba's threads would be a second thread pool, which spins beside torch's and competes for its
cores. So a kernel is a C function of one address, passed to the OpenMP runtime that torch loaded.
"""

from typing import Any

import torch

from usd.kernels.cpu.runtime.openmp import find_openmp

_run_parallel = find_openmp()  # Without OpenMP, kernels are single-threaded.


def get_thread_count() -> int:
    return torch.get_num_threads() if _run_parallel else 1


def launch(kernel: Any, args_address: int, thread_count: int) -> None:
    """Call `kernel(args_address)` on up to `thread_count` threads at once, without the GIL."""
    if thread_count > 1 and _run_parallel:
        _run_parallel(kernel.address, args_address, thread_count)
    else:
        kernel.ctypes(args_address)
