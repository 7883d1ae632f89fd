"""The weight checksums of `usd/models/checksums.py` on a CPU, at memory bandwidth."""

import ctypes
import operator
from typing import Any

import numba
import torch
from torch import Tensor

from usd.kernels.cpu.elementwise import ARGS_DTYPE, VECTOR_WIDTH, KernelArgs, claim_task
from usd.kernels.cpu.runtime.compile_cache import compile_kernel
from usd.kernels.cpu.runtime.launch import get_thread_count, launch
from usd.kernels.cpu.runtime.simd import I32, I64, IRBuilder, Value, int64_ptr, intrinsic

BLOCKS_PER_TASK = 32


def multiply_blocks(blocks: Tensor, keys: Tensor) -> Tensor:
    """Return the wrapping int64 dot product of each row of int32 `blocks` with `keys`."""
    for tensor in (blocks, keys):
        if not (tensor.is_cpu and tensor.is_contiguous() and tensor.dtype == torch.int32):
            raise ValueError("blocks and keys must be contiguous int32 tensors on the CPU")
    if blocks.dim() != 2 or keys.shape != blocks.shape[1:] or len(keys) % VECTOR_WIDTH:
        raise ValueError(f"blocks and keys must have one width, a multiple of {VECTOR_WIDTH}")
    products = blocks.new_empty(len(blocks), dtype=torch.int64)
    args = KernelArgs(src=blocks.data_ptr(), dst=products.data_ptr(), weight=keys.data_ptr())
    args.count, args.width, args.task_size = len(blocks), len(keys), BLOCKS_PER_TASK
    args.counter_address = address = ctypes.addressof(args)
    thread_count = get_thread_count() if len(blocks) > BLOCKS_PER_TASK else 1
    launch(compile_kernel(_checksum_kernel), address, thread_count)
    return products


def _checksum_kernel(address: Any) -> int:
    args = numba.carray(address, 1, ARGS_DTYPE)[0]
    while True:
        start, end = claim_task(args)
        if start >= end:
            return 0
        for block in range(start, end):
            words = args.src + 4 * args.width * block
            int64_ptr(args.dst)[block] = _dot(words, args.weight, args.width)


@intrinsic(numba.int64)
def _dot(builder: IRBuilder, words: Value, keys: Value, width: Value) -> Value:
    acc = builder.variable(builder.constant(I64, [0] * VECTOR_WIDTH))
    with builder.loop(0, width, VECTOR_WIDTH) as index:
        left, right = (builder.load(row + 4 * index, VECTOR_WIDTH, I32) for row in (words, keys))
        builder.set(acc, builder.get(acc) + left.convert("sext", I64) * right.convert("sext", I64))
    return builder.get(acc).reduce(operator.add)
