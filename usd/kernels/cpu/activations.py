"""Activations on a CPU. An element's result is bitwise independent of its index, unlike in torch.

A 16-bit dtype has only 65,536 values, so a lookup table holds any function's exact results.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numba
import torch
from torch import Tensor

from usd.kernels.cpu.elementwise import ARGS_DTYPE, bind_elementwise, claim_task, emit_vector_loop
from usd.kernels.cpu.runtime.bound_calls import BoundKernel
from usd.kernels.cpu.runtime.compile_cache import compile_kernel
from usd.kernels.cpu.runtime.simd import I16, I64, IRBuilder, Value, intrinsic

FP32_ACTIVATIONS = SILU, TANH_GELU, QUICK_GELU, GELU = range(4)
TABLE_SIZE = 1 << 16
LOG2_E = math.log2(math.e)
# erfc(z) is t * exp(series(t) - z * z) with t = 1 / (1 + z / 2), to a relative error of 1.2e-7.
# The coefficients are from Press et al., Numerical Recipes, highest power first.
ERFC_COEFFICIENTS = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class LookupTableActivation:
    table: Tensor  # [TABLE_SIZE] bf16 or fp16, indexed by an input's bit pattern

    @classmethod
    def from_function(cls, function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Self:
        table = function(torch.arange(TABLE_SIZE, device="cpu").to(torch.int16).view(dtype))
        return cls(_intern_table(table.view(torch.int16).numpy().tobytes(), table.dtype))

    def supports(self, inputs: Tensor) -> bool:
        return inputs.dtype == self.table.dtype

    def bind(self, inputs: Tensor, output: Tensor) -> BoundKernel:
        if self.table.shape != (TABLE_SIZE,) or self.table.element_size() != 2:
            raise ValueError(f"table must have {TABLE_SIZE} entries of a 16-bit dtype")
        kernel = compile_kernel(_activation_kernel)
        return bind_elementwise(kernel, inputs, output, table=self.table)


@dataclass(frozen=True)
class Fp32Activation:
    variant: int

    def supports(self, inputs: Tensor) -> bool:
        return inputs.dtype == torch.float32

    def bind(self, inputs: Tensor, output: Tensor) -> BoundKernel:
        if self.variant not in FP32_ACTIVATIONS or not self.supports(inputs):
            raise ValueError(f"variant must be one of {list(FP32_ACTIVATIONS)}, and inputs fp32")
        kernel = compile_kernel(_activation_kernel)
        return bind_elementwise(kernel, inputs, output, variant=self.variant)


@cache
def _intern_table(data: bytes, dtype: torch.dtype) -> Tensor:
    """Return one tensor for all layers, so that it stays in the CPU cache."""
    return torch.frombuffer(bytearray(data), dtype=dtype)


def _activation_kernel(address: Any) -> int:
    args = numba.carray(address, 1, ARGS_DTYPE)[0]
    while True:
        start, end = claim_task(args)
        if start >= end:
            return 0
        if args.table:
            _apply_table(args.table, args.src, args.dst, start, end)
        else:
            _apply_fp32(args.variant, args.src, args.dst, start, end)


@intrinsic()
def _apply_table(
    builder: IRBuilder, table: Value, src: Value, dst: Value, start: Value, end: Value
) -> None:
    for index, lanes in emit_vector_loop(builder, start, end):
        for lane in range(lanes):
            bits = builder.load(src + 2 * index + 2 * lane, 1, I16).convert("zext", I64)
            result = builder.load(table + 2 * bits.cast("bitcast", I64), 1, I16)
            builder.store(dst + 2 * index + 2 * lane, result)


@intrinsic()
def _apply_fp32(
    builder: IRBuilder, variant: Value, src: Value, dst: Value, start: Value, end: Value
) -> None:
    for case in builder.switch(variant, FP32_ACTIVATIONS):
        for index, lanes in emit_vector_loop(builder, start, end):
            x = builder.load(src + 4 * index, lanes)
            builder.store(dst + 4 * index, x * _compute_gate(case, x))


def _compute_gate(variant: int, x: Value) -> Value:
    """Return `activation(x) / x`, which lies between 0 and 1."""
    if variant == GELU:
        z = x.maximum(x * -1.0) * math.sqrt(0.5)
        t, series = x.coerce(1.0) / z.fma(0.5, 1.0), x.coerce(0.0)
        for coefficient in ERFC_COEFFICIENTS:
            series = series.fma(t, coefficient)
        tail = t * 0.5 * ((series - z * z) * LOG2_E).exp2()
        return (x < 0.0).select(tail, x.coerce(1.0) - tail)
    if variant == TANH_GELU:  # (1 + tanh(y)) / 2 is the sigmoid of 2 * y.
        return _sigmoid(x * (x * x).fma(0.044715, 1.0), math.sqrt(8 / math.pi))
    return _sigmoid(x, 1.702 if variant == QUICK_GELU else 1.0)


def _sigmoid(x: Value, slope: float) -> Value:
    exp = (x.maximum(x * -1.0) * (-slope * LOG2_E)).exp2()  # At most 1, so nothing overflows.
    return (x < 0.0).select(exp, x.coerce(1.0)) / (exp + 1.0)
