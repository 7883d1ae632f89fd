"""The dtype codes of the CPU kernels, and the conversions to and from fp32."""

import torch

from usd.kernels.cpu.runtime.simd import F16, F32, I16, I32, LANES, IRBuilder, Value, intrinsic

# BF16_PAIRS are not widened: they stay two to a 32-bit word, for the bf16 dot instruction.
FP32, FP16, BF16, BF16_PAIRS = range(4)
DTYPE_CODES = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}
ITEM_SIZES = (4, 2, 2, 2)  # Bytes, by dtype code.
_ELEMENTS = (F32, F16, I16, I16)


def to_fp32(dtype: int, values: Value) -> Value:
    if dtype == BF16:  # A bf16 is the upper half of an fp32.
        return (values.convert("zext", I32) << 16).convert("bitcast", F32)
    return values.convert("bitcast", F16).convert("fpext", F32) if dtype == FP16 else values


def from_fp32(dtype: int, values: Value) -> Value:
    """Round `values` to `dtype` as torch does: to nearest, with ties to even."""
    if dtype != BF16:
        return values.convert("fptrunc", F16) if dtype == FP16 else values
    bits = values.convert("bitcast", I32)
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    is_not_nan = (bits & 0x7FFFFFFF) < 0x7F800001
    return is_not_nan.select(rounded, bits.coerce(0x7FC0)).convert("trunc", I16)


def load_fp32(builder: IRBuilder, dtype: int, array: Value, index: Value, lanes: int) -> Value:
    """Return `array[index : index + lanes]` as fp32. BF16_PAIRS are returned unconverted."""
    return to_fp32(dtype, builder.load(array + ITEM_SIZES[dtype] * index, lanes, _ELEMENTS[dtype]))


@intrinsic()
def copy_row(builder: IRBuilder, dtype: Value, src: Value, dst: Value, count: Value) -> None:
    """Copy `count` elements of `dtype` from `src` to `dst`, as fp32 or as BF16_PAIRS."""
    for code in builder.switch(dtype, (FP32, FP16, BF16, BF16_PAIRS)):
        tail_start = count & -(2 * LANES)
        for start, end, lanes in ((0, tail_start, 2 * LANES), (tail_start, count, 1)):
            with builder.loop(start, end, lanes) as index:
                values = load_fp32(builder, code, src, index, lanes)
                builder.store(dst + (2 if code == BF16_PAIRS else 4) * index, values)
