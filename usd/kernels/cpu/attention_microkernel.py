"""The inner loops of attention with online softmax. Each result depends only on its own row."""

import math
import operator
from functools import reduce

import numba

from usd.kernels.cpu.dtypes import BF16_PAIRS
from usd.kernels.cpu.runtime import simd
from usd.kernels.cpu.runtime.simd import F32, I32, LANES, IRBuilder, Value, intrinsic

KV_BLOCK = 64  # Positions whose keys are processed together.
TILE_ROWS, TILE_COLUMNS = 6, LANES * simd.REGISTER_COUNT // 8  # Accumulators that fit in registers.

Matrix = tuple[Value, Value | int]  # An address, and the row stride in 32-bit words.


@intrinsic()
def transpose_keys(builder: IRBuilder, src: Value, words: Value, dst: Value) -> None:
    """Write LANES rows of `src` [KV_BLOCK, words] as columns of `dst` [words, KV_BLOCK]."""
    with builder.loop(0, words, LANES) as word:
        rows = [builder.load(src + 4 * (row * words + word)) for row in range(LANES)]
        # Each stage swaps squares of `bit` by `bit` across the diagonal.
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            indices = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            for row in (row for row in range(LANES) if not row & bit):
                upper, lower = rows[row], rows[row + bit]
                rows[row] = upper.shuffle(lower, indices)
                rows[row + bit] = upper.shuffle(lower, [lane + bit for lane in indices])
        for index, vector in enumerate(rows):
            builder.store(dst + 4 * KV_BLOCK * (word + index), vector)


def _multiply_tile(
    builder: IRBuilder,
    row_count: Value,
    depth: Value,
    matrices: tuple[Matrix, Matrix, Matrix],
    accumulate: bool = False,
    is_paired: bool = False,
) -> None:
    """Emit C = A [row_count, depth] @ B [depth, TILE_COLUMNS], for `matrices` A, B and C."""
    (a, a_stride), (b, b_stride), (c, c_stride) = matrices
    columns, zero = range(0, TILE_COLUMNS, LANES), builder.constant(F32, [0.0] * LANES)
    for count in builder.switch(row_count, range(1, TILE_ROWS + 1)):
        addresses = {(i, j): c + 4 * (i * c_stride + j) for i in range(count) for j in columns}
        accs = {
            key: builder.variable(builder.load(address) if accumulate else zero)
            for key, address in addresses.items()
        }
        with builder.loop(0, depth) as k:
            b_vectors = {j: builder.load(b + 4 * (k * b_stride + j)) for j in columns}
            for i in range(count):
                factor = builder.load(a + 4 * (k + i * a_stride), 1).broadcast(LANES)
                for j, vector in b_vectors.items():
                    acc = builder.get(accs[i, j])
                    acc = acc.add_bf16_dot(vector, factor) if is_paired else vector.fma(factor, acc)
                    builder.set(accs[i, j], acc)
        for key, address in addresses.items():
            builder.store(address, builder.get(accs[key]))


@intrinsic()
def compute_scores(
    builder: IRBuilder, dtype: Value, rows: Value, q: Value, words: Value, k: Value, scores: Value
) -> None:
    """scores [rows, KV_BLOCK] = q [rows, words] @ k [words, KV_BLOCK]."""
    for is_paired in builder.switch(dtype // BF16_PAIRS, range(1 + simd.HAS_BF16_DOT)):
        with builder.loop(0, rows.coerce(4 * KV_BLOCK), 4 * TILE_COLUMNS) as offset:
            matrices = (q, words), (k + offset, KV_BLOCK), (scores + offset, KV_BLOCK)
            _multiply_tile(builder, rows, words, matrices, is_paired=bool(is_paired))


@intrinsic()
def accumulate_values(
    builder: IRBuilder, rows: Value, probs: Value, count: Value, v: Value, words: Value, acc: Value
) -> None:
    """acc [rows, words] += probs [rows, count] @ v [count, words], in key order."""
    with builder.loop(0, 4 * words, 4 * TILE_COLUMNS) as offset:
        matrices = (probs, KV_BLOCK), (v + offset, words), (acc + offset, words)
        _multiply_tile(builder, rows, count, matrices, accumulate=True)


@intrinsic(numba.float32)
def apply_mask(builder: IRBuilder, scores: Value, start: Value, end: Value, scale: Value) -> Value:
    """Scale a row's `scores`, set those outside `start` to `end` to -inf, and return their max."""
    low, high, vectors = start.cast("trunc", I32), end.cast("trunc", I32), []
    for column in range(0, KV_BLOCK, LANES):
        indices = builder.constant(I32, range(column, column + LANES))
        scaled = builder.load(scores + 4 * column) * scale
        masked = scaled.coerce(-math.inf)
        vectors.append((indices < low).select(masked, (indices < high).select(scaled, masked)))
    for index, vector in enumerate(vectors):
        builder.store(scores + 4 * LANES * index, vector)
    return reduce(Value.maximum, vectors).reduce(Value.maximum)


@intrinsic()
def exp_and_sum(builder: IRBuilder, scores: Value, row_max: Value, row_sum: Value) -> None:
    """Replace a row's `scores` with 2 ** (score - row_max), and add them to `row_sum` [LANES]."""
    acc = builder.load(row_sum)
    for column in range(0, KV_BLOCK, LANES):
        probs = (builder.load(scores + 4 * column) - row_max).exp2()
        builder.store(scores + 4 * column, probs)
        acc += probs
    builder.store(row_sum, acc)


@intrinsic()
def rescale(builder: IRBuilder, array: Value, count: Value, exponent: Value) -> None:
    """Multiply `count` floats of `array`, a multiple of LANES, by 2 ** exponent."""
    alpha = exponent.broadcast(LANES).exp2()
    with builder.loop(array, array + 4 * count, 4 * LANES) as address:
        builder.store(address, builder.load(address) * alpha)


@intrinsic(numba.float32)
def sum_lanes(builder: IRBuilder, address: Value) -> Value:
    return builder.load(address).reduce(operator.add)
