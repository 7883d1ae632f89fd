"""Two-phase kernel calls, so that a forward pass can be recorded and replayed without its Python.

Binding validates the tensors and fills in the kernel's arguments, from their addresses, shapes and
strides but never their values. The bound kernel can then run any number of times.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

BoundKernel = Callable[[], object]
KernelBinder = Callable[..., BoundKernel]  # Takes tensors, of which the last is the output.
Recorder = Callable[[KernelBinder, tuple[Tensor, ...]], None]


class _ThreadState(threading.local):
    recorder: Recorder | None = None


_thread_state = _ThreadState()


def run_kernel(bind: KernelBinder, *tensors: Tensor) -> Tensor:
    """Bind a kernel to `tensors`, run it, and return its output tensor."""
    if _thread_state.recorder:
        _thread_state.recorder(bind, tensors)
    else:
        bind(*tensors)()
    return tensors[-1]


@contextmanager
def record_kernels(recorder: Recorder) -> Iterator[None]:
    """Redirect this thread's `run_kernel` calls to `recorder`, which has to run them."""
    previous_recorder, _thread_state.recorder = _thread_state.recorder, recorder
    try:
        yield
    finally:
        _thread_state.recorder = previous_recorder
