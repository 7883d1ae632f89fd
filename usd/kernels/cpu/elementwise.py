"""The arguments and task scheduling that the norm, activation and checksum kernels share."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from usd.kernels.cpu.dtypes import DTYPE_CODES
from usd.kernels.cpu.runtime.bound_calls import BoundKernel
from usd.kernels.cpu.runtime.launch import get_thread_count, launch
from usd.kernels.cpu.runtime.simd import IRBuilder, Value, fetch_add, jit

VECTOR_WIDTH = 32  # Elements. It is the same on every processor, and so is the order of sums.
TASK_SIZE = 8192  # Approximate number of elements in a task.
MIN_PARALLEL_SIZE = 4 * TASK_SIZE  # For fewer elements, threads cost more than they save.


class KernelArgs(ctypes.Structure):
    """A call's arguments, shared by all threads. Tensors are addresses, or 0 if absent."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in (
            "task_counter", "counter_address", "src", "dst", "count", "task_size", "dtype",
            "variant", "width", "weight", "bias", "table",
        )),
        ("epsilon", ctypes.c_double),
    )  # fmt: skip


ARGS_DTYPE = np.dtype(KernelArgs)


def bind_elementwise(
    kernel: Any, inputs: Tensor, output: Tensor, width: int = 1, **fields: Any
) -> BoundKernel:
    """Bind `kernel` with further `fields` of `KernelArgs`. No task splits a row of `width`."""
    parameters = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    tensors = (inputs, output, *parameters.values())
    if not all(t.is_cpu and t.layout == torch.strided and t.is_contiguous() for t in tensors):
        raise ValueError("all tensors must be dense, contiguous, and on the CPU")
    if inputs.dtype not in DTYPE_CODES or any(tensor.dtype != inputs.dtype for tensor in tensors):
        raise ValueError("all tensors must share a dtype: bf16, fp16 or fp32")
    if inputs.shape != output.shape:
        raise ValueError(f"output must have shape {list(inputs.shape)}, not {list(output.shape)}")
    count, task_size = inputs.numel(), -(-TASK_SIZE // width) * width
    fields |= {name: tensor.data_ptr() for name, tensor in parameters.items()}
    fields |= {"src": inputs.data_ptr(), "dst": output.data_ptr(), "width": width}
    args = KernelArgs(count=count, task_size=task_size, dtype=DTYPE_CODES[inputs.dtype], **fields)
    args.counter_address = address = ctypes.addressof(args)  # `task_counter` is the first field.

    def run(_keep_alive: object = tensors) -> None:
        args.task_counter = 0
        launch(kernel, address, get_thread_count() if count >= MIN_PARALLEL_SIZE else 1)

    return run


@jit
def claim_task(args: Any) -> tuple[int, int]:
    """Return the start and end of a task that no other thread gets: empty if none is left."""
    start = fetch_add(args.counter_address) * args.task_size
    return start, min(start + args.task_size, args.count)


def emit_vector_loop(builder: IRBuilder, start: Any, end: Value) -> Iterator[tuple[Value, int]]:
    """Emit the caller's loop body for full vectors, then for the scalar tail: (index, lanes)."""
    tail_start = end - ((end - start) & (VECTOR_WIDTH - 1))
    for low, high, lanes in ((start, tail_start, VECTOR_WIDTH), (tail_start, end, 1)):
        with builder.loop(low, high, lanes) as index:
            yield index, lanes
