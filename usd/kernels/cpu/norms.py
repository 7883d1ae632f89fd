"""RMSNorm and LayerNorm on a CPU. Each row is reduced on its own, in a fixed order."""

import operator
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from torch import Tensor

from usd.kernels.cpu.dtypes import DTYPE_CODES, ITEM_SIZES, from_fp32, load_fp32, to_fp32
from usd.kernels.cpu.elementwise import (
    ARGS_DTYPE,
    VECTOR_WIDTH,
    bind_elementwise,
    claim_task,
    emit_vector_loop,
)
from usd.kernels.cpu.runtime.bound_calls import BoundKernel
from usd.kernels.cpu.runtime.compile_cache import compile_kernel
from usd.kernels.cpu.runtime.simd import F32, IRBuilder, Value, intrinsic

# All variants compute in fp32. With x divided by its root mean square, they return:
NORM_VARIANTS = ROUNDED, UNROUNDED, PLUS_ONE, CENTERED = range(4)
#   ROUNDED    weight * x, where x is first rounded to the dtype, as in Llama
#   UNROUNDED  weight * x
#   PLUS_ONE   (1 + weight) * x, as in Gemma
#   CENTERED   weight * x, where the row's mean is first subtracted: LayerNorm


@dataclass(frozen=True, eq=False)
class NormKernel:
    variant: int
    weight: Tensor
    bias: Tensor | None
    epsilon: float

    def supports(self, inputs: Tensor) -> bool:
        return inputs.dtype == self.weight.dtype and inputs.shape[-1:] == self.weight.shape

    def bind(self, inputs: Tensor, output: Tensor) -> BoundKernel:
        shapes = {tensor.shape for tensor in (self.weight, self.bias) if tensor is not None}
        if shapes != {inputs.shape[-1:]} or self.weight.dim() != 1 or not self.weight.numel():
            raise ValueError(f"weight and bias must have the shape {list(inputs.shape[-1:])}")
        if self.variant not in NORM_VARIANTS:
            raise ValueError(f"variant must be one of {list(NORM_VARIANTS)}, not {self.variant}")
        fields = vars(self) | {"bias": 0 if self.bias is None else self.bias}
        kernel = compile_kernel(_norm_kernel)
        return bind_elementwise(kernel, inputs, output, width=inputs.shape[-1], **fields)


def _norm_kernel(address: Any) -> int:
    args = numba.carray(address, 1, ARGS_DTYPE)[0]
    while True:
        start, end = claim_task(args)
        if start >= end:
            return 0
        for row in range(start, end, args.width):  # The index of the row's first element.
            mean = numba.float32(0)
            if args.variant == CENTERED:
                mean = _compute_moment(args.dtype, 1, args.src, row, args.width, mean)
            variance = _compute_moment(args.dtype, 2, args.src, row, args.width, mean)
            rstd = numba.float32(1) / np.sqrt(variance + numba.float32(args.epsilon))
            arrays = args.src, args.dst, args.weight, args.bias
            _normalize_row(args.dtype, args.variant, *arrays, row, args.width, mean, rstd)


@intrinsic(numba.float32)
def _compute_moment(
    builder: IRBuilder, dtype: Value, power: int, src: Value, row: Value, width: Value, mean: Value
) -> Value:
    """Return the average of `(x - mean) ** power` over a row, where `power` is 1 or 2."""
    sums = {n: builder.variable(builder.constant(F32, [0.0] * n)) for n in (VECTOR_WIDTH, 1)}
    for code in builder.switch(dtype, DTYPE_CODES.values()):
        for index, lanes in emit_vector_loop(builder, 0, width):
            x = load_fp32(builder, code, src, row + index, lanes) - mean.broadcast(lanes)
            builder.set(sums[lanes], x.fma(x if power == 2 else 1.0, builder.get(sums[lanes])))
    vector_sum, tail_sum = (builder.get(acc).reduce(operator.add) for acc in sums.values())
    return (vector_sum + tail_sum) / width.cast("sitofp", F32)


@intrinsic()
def _normalize_row(
    builder: IRBuilder,
    dtype: Value,
    variant: Value,
    src: Value,
    dst: Value,
    weight: Value,
    bias: Value,
    row: Value,
    width: Value,
    mean: Value,
    rstd: Value,
) -> None:
    for code in builder.switch(dtype, DTYPE_CODES.values()):
        for index, lanes in emit_vector_loop(builder, 0, width):
            x = load_fp32(builder, code, src, row + index, lanes)
            x = builder.variable((x - mean.broadcast(lanes)) * rstd.broadcast(lanes))
            scale = builder.variable(load_fp32(builder, code, weight, index, lanes))
            shift = builder.variable(builder.constant(F32, [-0.0] * lanes))  # The exact identity.
            for _ in builder.switch(variant, [ROUNDED]):
                builder.set(x, to_fp32(code, from_fp32(code, builder.get(x))))
            for _ in builder.switch(variant, [PLUS_ONE]):
                builder.set(scale, builder.get(scale) + 1.0)
            with builder.llvm.if_then(bias.compare(">", 0).raw):
                builder.set(shift, load_fp32(builder, code, bias, index, lanes))
            result = builder.get(x).fma(builder.get(scale), builder.get(shift))
            builder.store(dst + ITEM_SIZES[code] * (row + index), from_fp32(code, result))
