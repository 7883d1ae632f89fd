"""Penalty, temperature, top-k, top-p, min-p, Gumbel noise and argmax in one kernel, with no sort.

Top-k is a threshold, found by bisection. Top-p keeps the tokens above some rank, so take the argmax
of the noisy scores and test whether it is in the nucleus, which is one sum over the tokens that
outrank it. If not, no lower token is: retry among the higher ones. Usually the first test passes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from usd.core import rng
from usd.kernels.triton.launch import Value, launch, pad_to_block

TOKEN_BITS = tl.constexpr(rng.TOKEN_BITS)
UNIFORM_SHIFT = tl.constexpr(64 - rng.UNIFORM_BITS)
UNIFORM_MASK = tl.constexpr((1 << rng.UNIFORM_BITS) - 1)
UNIFORM_STEP = tl.constexpr(2.0**-rng.UNIFORM_BITS)
INCREMENT = tl.constexpr(rng.INCREMENT)
FIRST_MULTIPLIER = tl.constexpr(rng.MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(rng.MULTIPLIERS[1])
INF = tl.constexpr(float("inf"))

OPTION_COUNT = tl.constexpr(6)
MAX_BLOCK = 8192


def sample(logits: Tensor, seen: Tensor | None, counters: Tensor, options: Tensor) -> Tensor:
    """Return a token id for each row of `logits`, or -1 where they are invalid.

    seen      [rows, vocab_size] bool: the tokens that the repetition penalty applies to
    counters  [rows, 2] int64: the RNG key and the position
    options   [rows, 6] float32: penalty, temperature, top-k, top-p, min-p, and 0 for greedy or 1
    """
    row_count, size = logits.shape
    expected = [((row_count, 2), torch.int64), ((row_count, OPTION_COUNT.value), torch.float32)]
    if [(tensor.shape, tensor.dtype) for tensor in (counters, options)] != expected:
        raise ValueError(f"expected int64 counters and float32 options for {row_count} rows")
    if seen is not None and (seen.shape, seen.dtype) != (logits.shape, torch.bool):
        raise ValueError("seen must be bool, with the shape of logits")
    logits, tokens = logits.contiguous(), counters.new_empty(row_count)
    seen_mask = logits if seen is None else seen.contiguous().view(torch.uint8)
    scores, noisy = (options.new_empty((row_count, size)) for _ in range(2))
    tensors = (logits, seen_mask, counters, options, scores, noisy, tokens)
    constants = {"HAS_PENALTY": seen is not None, "BLOCK": min(MAX_BLOCK, pad_to_block(size))}
    launch(sample_kernel, (row_count,), *tensors, size, **constants, num_warps=16)
    return tokens


@triton.jit
def sample_kernel(
    logits_ptr: Value,
    seen_ptr: Value,
    counters_ptr: Value,
    options_ptr: Value,
    scores_ptr: Value,
    noisy_ptr: Value,
    tokens_ptr: Value,
    size: Value,
    HAS_PENALTY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row of `size` logits."""
    row = tl.program_id(0).to(tl.int64)
    scores_ptr += row * size
    noisy_ptr += row * size
    options_ptr += row * OPTION_COUNT
    penalty, temperature = tl.load(options_ptr), tl.load(options_ptr + 1)
    top_k = tl.load(options_ptr + 2)
    top_p, min_p = tl.load(options_ptr + 3), tl.load(options_ptr + 4)
    lane_max, lane_argmax = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
    is_nan = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = tl.load(logits_ptr + row * size + ids, ids < size, 0).to(tl.float32)
        if HAS_PENALTY:
            seen = tl.load(seen_ptr + row * size + ids, ids < size, 0) != 0
            penalized = tl.where(scores < 0, scores * penalty, scores / penalty)
            scores = tl.where(seen, penalized, scores)
        scores = tl.where(ids < size, scores / temperature, -INF)
        tl.store(scores_ptr + ids, scores, ids < size)
        is_nan |= (scores != scores).to(tl.int32)
        lane_argmax = tl.where(scores > lane_max, ids, lane_argmax)
        lane_max = tl.where(scores > lane_max, scores, lane_max)
    tl.debug_barrier()
    row_max, is_valid = tl.max(lane_max), tl.max(is_nan) == 0
    token = tl.full((), -1, tl.int32)
    if tl.load(options_ptr + 5) == 0:
        token = tl.where(is_valid, tl.min(tl.where(lane_max == row_max, lane_argmax, size)), token)
    elif is_valid & (tl.abs(row_max) < INF):
        threshold = tl.full((), -INF, tl.float32)
        if (top_k > 0) & (top_k < size):
            threshold = _find_kth_score(scores_ptr, size, top_k.to(tl.int32), row_max, BLOCK)
        key, position = tl.load(counters_ptr + 2 * row), tl.load(counters_ptr + 2 * row + 1)
        mass = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, size, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            scores = tl.load(scores_ptr + ids, ids < size, -INF)
            probs = tl.where(scores >= threshold, tl.exp(scores - row_max), 0)
            mass += probs
            noisy = scores + _sample_gumbel(key, position, ids)
            allowed = (scores >= threshold) & (probs >= min_p)
            tl.store(noisy_ptr + ids, tl.where(allowed, noisy, -INF), ids < size)
        tl.debug_barrier()
        limit = tl.where(top_p < 1, top_p * tl.sum(mass), INF)
        token = _sample_nucleus(scores_ptr, noisy_ptr, size, row_max, limit, BLOCK)
    tl.store(tokens_ptr + row, token)


@triton.jit
def _find_kth_score(
    scores_ptr: Value, size: Value, k: Value, row_max: Value, BLOCK: tl.constexpr
) -> Value:
    """Return the k-th largest score. The bounds snap to actual scores, so ties terminate too."""
    low, high = tl.full((), -INF, tl.float32), row_max
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where(middle < high, middle, low)
        count = tl.zeros((BLOCK,), tl.int32)
        min_above = tl.full((BLOCK,), INF, tl.float32)
        max_below = tl.full((BLOCK,), -INF, tl.float32)
        for start in range(0, size, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            scores = tl.load(scores_ptr + ids, ids < size, -INF)
            count += (scores > pivot).to(tl.int32)
            min_above = tl.minimum(min_above, tl.where(scores > pivot, scores, INF))
            max_below = tl.maximum(max_below, tl.where(scores > pivot, -INF, scores))
        count_above = tl.sum(count)
        low = tl.where(count_above >= k, tl.min(min_above), low)
        high = tl.where(count_above < k, tl.max(max_below), tl.where(count_above == k, low, high))
    return low


@triton.jit
def _sample_nucleus(
    scores_ptr: Value,
    noisy_ptr: Value,
    size: Value,
    row_max: Value,
    limit: Value,
    BLOCK: tl.constexpr,
) -> Value:
    """Return the noisy argmax among the tokens that less than `limit` of the mass outranks."""
    token, score = tl.full((), -1, tl.int32), tl.full((), -INF, tl.float32)
    is_searching = tl.full((), True, tl.int1)
    while is_searching:
        mass = tl.zeros((BLOCK,), tl.float32)
        lane_max = tl.full((BLOCK,), -INF, tl.float32)
        lane_argmax = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, size, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            scores = tl.load(scores_ptr + ids, ids < size, -INF)
            # Of equal scores the higher id ranks first, as in `SamplingTransform`.
            outranks = (scores > score) | ((scores == score) & (ids > token))
            mass += tl.where(outranks, tl.exp(scores - row_max), 0)
            noisy = tl.load(noisy_ptr + ids, (ids < size) & outranks, -INF)
            lane_argmax = tl.where(noisy > lane_max, ids, lane_argmax)
            lane_max = tl.maximum(lane_max, noisy)
        max_noisy = tl.max(lane_max)
        is_searching = (token < 0) | ((tl.sum(mass) >= limit) & (max_noisy > -INF))
        candidate = tl.min(tl.where(lane_max == max_noisy, lane_argmax, size))
        token = tl.where(is_searching, candidate, token)
        score = tl.load(scores_ptr + token)
    return token


@triton.jit
def _sample_gumbel(key: Value, position: Value, tokens: Value) -> Value:
    """Return the same noise as `sample_gumbel` in `usd/core/rng.py`."""
    bits = ((position << TOKEN_BITS) + tokens.to(tl.int64)) * INCREMENT + key
    bits = (bits ^ ((bits >> 30) & ((1 << 34) - 1))) * FIRST_MULTIPLIER
    bits = (bits ^ ((bits >> 27) & ((1 << 37) - 1))) * SECOND_MULTIPLIER
    top_bits = (bits >> UNIFORM_SHIFT) & UNIFORM_MASK
    u = tl.minimum((top_bits.to(tl.float32) + 0.5) * UNIFORM_STEP, 1 - 1.0 / (1 << 24))
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))  # Of -log(1 - u).
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))
