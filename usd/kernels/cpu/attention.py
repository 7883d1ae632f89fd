"""Paged tree attention on a CPU, with online softmax. `tree_attention.py` defines the metadata.

A row is one head's query for one token. A task is a range of one sequence's tokens, with all the
rows that share one KV head. It iterates over blocks of positions: it gathers a block's keys and
values from their slots into the thread's workspace, and accumulates them into each row.

Blocks start at fixed positions and are accumulated in order, and no sum mixes rows. So a token's
output is bitwise independent of the batch, of the slots that its keys lie in, and of the threads.
"""

import ctypes
import math
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from usd.kernels.cpu import attention_microkernel as microkernel
from usd.kernels.cpu.attention_microkernel import KV_BLOCK, TILE_COLUMNS, TILE_ROWS
from usd.kernels.cpu.dtypes import BF16, BF16_PAIRS, DTYPE_CODES, copy_row
from usd.kernels.cpu.runtime import simd
from usd.kernels.cpu.runtime.compile_cache import compile_kernel
from usd.kernels.cpu.runtime.launch import get_thread_count, launch
from usd.kernels.cpu.runtime.simd import LANES, fetch_add, fp32_ptr, int64_ptr, jit, prefetch
from usd.kernels.tree_attention import DEPTH, PATH, PREFIX_END, START

MAX_TASK_ROWS = 192  # Enough to amortize gathering a block, and few enough to balance threads.
MIN_PARALLEL_SIZE = 100_000  # Query-key products. For fewer, threads cost more than they save.
MAX_MEMORY_BOUND_ROWS = 3  # Up to here, a task waits for memory more than it computes.
RESCALE_THRESHOLD = 8  # A row is rescaled only once a score exceeds its `row_max` by this much.
INVALID_RANGES, INVALID_METADATA, INVALID_SLOTS = -1, -2, -3
ERROR_MESSAGES = {
    INVALID_RANGES: "ranges must partition the tokens, and their KV indices must lie within slots",
    INVALID_METADATA: "tree_metadata must give each token 1 or more KV indices, all in its range",
    INVALID_SLOTS: "slots must lie within the KV cache",
}


class KernelArgs(ctypes.Structure):
    """A call's arguments, shared by all threads. Tensors are addresses, and strides are bytes."""

    _fields_ = (
        ("scale", ctypes.c_double),
        *((name, ctypes.c_int64) for name in (
            "query", "keys", "values", "metadata", "slots", "ranges", "output",
            "head_count", "token_count", "head_dim", "kv_head_count", "slot_count", "value_dim",
            "metadata_stride", "kv_length", "range_count", "head_stride", "token_stride",
            "window", "item_size", "key_dtype", "value_dtype",
            "task_tokens", "workspaces", "workspace_size", "counters",
        )),
    )  # fmt: skip


ARGS_DTYPE = np.dtype(KernelArgs)


class Workspace(NamedTuple):
    """A thread's buffers: two row sizes in 32-bit words, and then addresses."""

    key_words: int
    value_words: int
    tags: int  # [KV_BLOCK] int64: the KV cache row that each position of the block holds now
    key_rows: int  # [KV_BLOCK, key_words]
    keys: int  # [key_words, KV_BLOCK]
    values: int  # [KV_BLOCK, value_words]
    scores: int  # [TILE_ROWS, KV_BLOCK]
    queries: int  # [rows, key_words]
    acc: int  # [rows, value_words]: the unnormalized output
    row_sum: int  # [rows, LANES]: the softmax denominator
    row_max: int  # [rows]: subtracted from the scores, so that their exponentials don't overflow
    bounds: int  # [rows, 2] int64: the start and end of the positions that a row attends to
    end: int


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tree_metadata: Tensor,
    slots: Tensor,
    ranges: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """Return the attention output [tokens, heads, value_dim], over a sliding `window` if given.

    query          [heads, tokens, head_dim]
    keys           [kv_heads, cache_slots, head_dim]
    values         [kv_heads, cache_slots, value_dim]
    tree_metadata  [tokens, 3 + max_depth]
    slots          [kv_length]: the KV cache slot of each KV index
    ranges         [sequences, 4]: each sequence's `SequenceRange`
    """
    tensors = (query, keys, values, tree_metadata, slots, ranges)
    _validate_tensors(tensors)
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    head_count, token_count, head_dim = query.shape
    kv_head_count, slot_count, value_dim = values.shape
    item_size, value_dtype = query.element_size(), DTYPE_CODES[query.dtype]
    key_dtype = BF16_PAIRS if value_dtype == BF16 and simd.HAS_BF16_DOT else value_dtype
    output = query.new_empty((token_count, head_count, value_dim), dtype=torch.float32)
    args = KernelArgs(
        scale * math.log2(math.e),  # The softmax is computed in base 2.
        *map(Tensor.data_ptr, (*tensors, output)),
        *(head_count, token_count, head_dim, kv_head_count, slot_count, value_dim),
        *(8 * tree_metadata.shape[1], slots.shape[0], ranges.shape[0]),
        *(item_size * query.stride(0), item_size * query.stride(1)),
        *(min(window or 2**62, 2**62), item_size, key_dtype, value_dtype),
    )
    thread_count, group_size = get_thread_count(), head_count // kv_head_count
    task_rows = max(-(-token_count * head_count // (4 * thread_count)), 2 * TILE_ROWS)
    args.task_tokens = -(-min(task_rows, MAX_TASK_ROWS) // group_size)
    pair_count = compile_kernel(_prepare_kernel).ctypes(ctypes.addressof(args))
    if pair_count < 0:
        raise ValueError(ERROR_MESSAGES[pair_count])
    if pair_count * head_count * head_dim < MIN_PARALLEL_SIZE:
        thread_count = 1
    workspaces = query.new_empty(thread_count * args.workspace_size, dtype=torch.uint8)
    counters = (ctypes.c_int64 * 2)()  # The next free workspace, and the next task.
    args.workspaces, args.counters = workspaces.data_ptr(), ctypes.addressof(counters)
    launch(compile_kernel(_attention_kernel), ctypes.addressof(args), thread_count)
    return output.to(query.dtype)


def _validate_tensors(tensors: tuple[Tensor, ...]) -> None:
    query, keys, values, tree_metadata, slots, ranges = tensors
    if not all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors):
        raise ValueError("all tensors must be dense, and on the CPU")
    if query.dtype not in DTYPE_CODES or not query.dtype == keys.dtype == values.dtype:
        raise ValueError("query, keys and values must share a dtype: bf16, fp16 or fp32")
    if not tree_metadata.dtype == slots.dtype == ranges.dtype == torch.int64:
        raise ValueError("tree_metadata, slots and ranges must be int64")
    q, k, v, metadata_shape, _, ranges_shape = shapes = [tensor.shape for tensor in tensors]
    if not (
        list(map(len, shapes)) == [3, 3, 3, 2, 1, 2]
        and min(q[0], q[2], k[0], v[2]) > 0
        and (q[0] % k[0], q[1], q[2]) == (0, metadata_shape[0], k[2])
        and (k[0], k[1], ranges_shape[1]) == (v[0], v[1], 4)
        and metadata_shape[1] >= PATH
    ):
        names = "query, keys, values, tree_metadata, slots and ranges"
        raise ValueError(f"{names} have incompatible shapes: {list(map(list, shapes))}")
    if (q[2] > 1 and query.stride(2) != 1) or not all(map(Tensor.is_contiguous, tensors[1:])):
        raise ValueError("query's last axis, and all the other tensors, must be contiguous")


def _prepare_kernel(address: Any) -> int:
    """Set `workspace_size`. Return the number of query-key pairs, or a key of ERROR_MESSAGES."""
    args = numba.carray(address, 1, ARGS_DTYPE)[0]
    args.workspace_size = _build_workspace(args, np.int64(0)).end
    has_invalid_slot = False
    for kv_index in range(args.kv_length):
        slot = int64_ptr(args.slots)[kv_index]
        has_invalid_slot |= (slot < 0) | (slot >= args.slot_count)
    if has_invalid_slot:
        return INVALID_SLOTS
    pair_count = query_end = 0
    for sequence in range(args.range_count):
        limits = int64_ptr(args.ranges + 32 * sequence)
        if not query_end == limits[0] <= limits[1] <= args.token_count:
            return INVALID_RANGES
        query_end, kv_start, kv_end = limits[1], limits[2], limits[3]
        if not 0 <= kv_start <= kv_end <= args.kv_length:
            return INVALID_RANGES
        for token in range(limits[0], query_end):
            metadata = int64_ptr(args.metadata + args.metadata_stride * token)
            length = metadata[PREFIX_END] - kv_start + metadata[DEPTH]
            if not (kv_start == metadata[START] <= metadata[PREFIX_END] <= kv_end and length > 0):
                return INVALID_METADATA
            if not 0 <= metadata[DEPTH] <= args.metadata_stride // 8 - PATH:
                return INVALID_METADATA
            for level in range(metadata[DEPTH]):
                if not kv_start <= metadata[PATH + level] < kv_end:
                    return INVALID_METADATA
            pair_count += min(length, args.window)
    return pair_count if query_end == args.token_count else INVALID_RANGES


@jit
def _build_workspace(args: Any, tags: int) -> Workspace:
    """Lay out buffers from the address `tags` on, each on a cache line, with padded rows."""
    words = (args.head_dim + 1) // 2 if args.key_dtype == BF16_PAIRS else args.head_dim
    key_words = (words + LANES - 1) & -LANES
    value_words = (args.value_dim + TILE_COLUMNS - 1) & -TILE_COLUMNS
    group_size = args.head_count // args.kv_head_count
    row_count = (min(args.task_tokens, args.token_count) * group_size + 15) & -16
    key_rows = tags + 8 * KV_BLOCK
    keys = key_rows + 4 * KV_BLOCK * key_words
    values = keys + 4 * KV_BLOCK * key_words
    scores = values + 4 * KV_BLOCK * value_words
    queries = scores + 4 * KV_BLOCK * TILE_ROWS
    acc = queries + 4 * row_count * key_words
    row_sum = acc + 4 * row_count * value_words
    row_max = row_sum + 4 * row_count * LANES
    bounds = row_max + 4 * row_count
    buffers = tags, key_rows, keys, values, scores, queries, acc, row_sum, row_max, bounds
    return Workspace(key_words, value_words, *buffers, bounds + 16 * row_count)


def _attention_kernel(address: Any) -> int:
    """Enumerate all tasks, and run those whose index this thread gets from the task counter."""
    args = numba.carray(address, 1, ARGS_DTYPE)[0]
    thread = fetch_add(args.counters)
    workspace = _build_workspace(args, args.workspaces + args.workspace_size * thread)
    for word in range((workspace.acc - workspace.tags) // 4):
        fp32_ptr(workspace.tags)[word] = 0  # The padding of rows stays zero.
    for position in range(KV_BLOCK):
        int64_ptr(workspace.tags)[position] = -1
    task, claimed_task = 0, fetch_add(args.counters + 8)
    for sequence in range(args.range_count):
        limits = int64_ptr(args.ranges + 32 * sequence)
        for kv_head in range(args.kv_head_count):
            for start in range(limits[0], limits[1], args.task_tokens):
                if task == claimed_task:
                    token_count = min(args.task_tokens, limits[1] - start)
                    _run_task(args, workspace, kv_head, start, token_count)
                    claimed_task = fetch_add(args.counters + 8)
                task += 1
    return 0


@jit
def _run_task(args: Any, ws: Workspace, kv_head: int, first_token: int, token_count: int) -> None:
    group_size, bounds = args.head_count // args.kv_head_count, int64_ptr(ws.bounds)
    task_metadata, stride = args.metadata + args.metadata_stride * first_token, args.metadata_stride
    start, end, max_prefix = 2**62, 0, 0
    for row in range(token_count * group_size):
        token, head = first_token + row // group_size, kv_head * group_size + row % group_size
        query = args.query + head * args.head_stride + token * args.token_stride
        copy_row(args.key_dtype, query, ws.queries + 4 * ws.key_words * row, args.head_dim)
        metadata = int64_ptr(args.metadata + stride * token)
        length = metadata[PREFIX_END] - metadata[START] + metadata[DEPTH]
        bounds[2 * row], bounds[2 * row + 1] = max(length - args.window, 0), length
        start, end = min(start, bounds[2 * row]), max(end, length)
        max_prefix = max(max_prefix, length - metadata[DEPTH])
        fp32_ptr(ws.row_max)[row] = -3e38
    for word in range((ws.row_max - ws.acc) // 4):
        fp32_ptr(ws.acc)[word] = 0

    sequence_slots = args.slots + 8 * int64_ptr(task_metadata)[START]
    memory_bound = token_count * group_size <= MAX_MEMORY_BOUND_ROWS
    for block in range(start & -KV_BLOCK, end, KV_BLOCK):
        token, lookahead = 0, max(min(max_prefix - block - KV_BLOCK, KV_BLOCK), 0)
        while token < token_count:
            # Consecutive tokens whose keys in this block all belong to the prefix share them. Any
            # other token is processed alone, with its ancestors gathered to their positions.
            end_token, low, high, prefix = token, KV_BLOCK, 0, KV_BLOCK
            while end_token < token_count and prefix == KV_BLOCK:
                metadata = int64_ptr(task_metadata + stride * end_token)
                prefix_length = metadata[PREFIX_END] - metadata[START]
                if metadata[DEPTH] > 0 and prefix_length < block + KV_BLOCK:
                    if end_token > token:
                        break
                    prefix = prefix_length - block
                low = min(low, max(bounds[2 * end_token * group_size] - block, 0))
                high = max(high, min(bounds[2 * end_token * group_size + 1] - block, KV_BLOCK))
                end_token += 1
            slots, path = sequence_slots + 8 * block, task_metadata + stride * token + 8 * PATH
            _gather_kv(args, ws, kv_head, slots, path, prefix, low, high, lookahead, memory_bound)
            lookahead = 0 if memory_bound else lookahead
            first_row, end_row = token * group_size, end_token * group_size
            _accumulate_block(args, ws, kv_head, slots, block, first_row, end_row, lookahead)
            token, lookahead = end_token, 0

    for row in range(token_count * group_size):
        token, head = first_token + row // group_size, kv_head * group_size + row % group_size
        output = fp32_ptr(args.output + 4 * args.value_dim * (token * args.head_count + head))
        acc = fp32_ptr(ws.acc + 4 * ws.value_words * row)
        row_sum = microkernel.sum_lanes(ws.row_sum + 4 * LANES * row)
        for index in range(args.value_dim):
            output[index] = acc[index] / row_sum


@jit
def _gather_kv(
    args: Any,
    ws: Workspace,
    kv_head: int,
    slots: int,
    path: int,
    prefix: int,
    low: int,
    high: int,
    lookahead: int,
    prefetch_values: bool,
) -> None:
    """Gather the block's positions `low` to `high`. From `prefix` on, they follow `path`.

    Prefetch the first `lookahead` keys of the next block. Their values are prefetched here too, or,
    if there is enough arithmetic to hide the latency, by `_accumulate_block`.
    """
    tags, head_offset, value_dtype = int64_ptr(ws.tags), kv_head * args.slot_count, args.value_dtype
    key_bytes, value_bytes = args.item_size * args.head_dim, args.item_size * args.value_dim
    for start in range(low & -LANES, high, LANES):
        has_changed = False
        for position in range(max(start, low), min(start + LANES, high)):
            if position < lookahead:
                next_row = head_offset + int64_ptr(slots)[KV_BLOCK + position]
                prefetch(args.keys + key_bytes * next_row, key_bytes)
                if prefetch_values:
                    prefetch(args.values + value_bytes * next_row, value_bytes)
            if position < prefix:
                row = head_offset + int64_ptr(slots)[position]
            else:
                row = head_offset + int64_ptr(args.slots)[int64_ptr(path)[position - prefix]]
            if tags[position] != row:  # The nodes of a tree differ in a few positions only.
                tags[position], has_changed = row, True
                key = ws.key_rows + 4 * ws.key_words * position
                value = ws.values + 4 * ws.value_words * position
                copy_row(args.key_dtype, args.keys + key_bytes * row, key, args.head_dim)
                copy_row(value_dtype, args.values + value_bytes * row, value, args.value_dim)
        if has_changed:
            key_rows = ws.key_rows + 4 * ws.key_words * start
            microkernel.transpose_keys(key_rows, ws.key_words, ws.keys + 4 * start)


@jit
def _accumulate_block(
    args: Any, ws: Workspace, kv_head: int, slots: int, block: int, start: int, end: int, count: int
) -> None:
    """Add the gathered block to rows `start` to `end`, and prefetch the next `count` values."""
    bounds, row_max, words = int64_ptr(ws.bounds), fp32_ptr(ws.row_max), ws.value_words
    value_bytes = args.item_size * args.value_dim
    prefetched, per_row = 0, -(-count // (end - start))
    head_values = args.values + value_bytes * kv_head * args.slot_count
    for tile in range(start, end, TILE_ROWS):
        row_count = min(TILE_ROWS, end - tile)
        # All rows of the tile attend to the positions `shared_low` to `shared_high`.
        shared_low, shared_high, is_attended = 0, KV_BLOCK, False
        for row in range(tile, tile + row_count):
            low, high = bounds[2 * row] - block, bounds[2 * row + 1] - block
            shared_low, shared_high = max(shared_low, low), min(shared_high, high)
            is_attended |= (low < KV_BLOCK) & (high > 0)
        if not is_attended:
            continue
        q = ws.queries + 4 * ws.key_words * tile
        microkernel.compute_scores(args.key_dtype, row_count, q, ws.key_words, ws.keys, ws.scores)
        if shared_low >= shared_high:
            shared_low = shared_high = KV_BLOCK
        for row in range(tile, tile + row_count):
            for index in range(prefetched, min(prefetched + per_row, count)):
                next_slot = int64_ptr(slots)[KV_BLOCK + index]
                prefetch(head_values + value_bytes * next_slot, value_bytes)
            prefetched += per_row
            low, high = bounds[2 * row] - block, bounds[2 * row + 1] - block
            scores, row_sum = ws.scores + 4 * KV_BLOCK * (row - tile), ws.row_sum + 4 * LANES * row
            block_max = microkernel.apply_mask(scores, low, high, args.scale)
            if block_max > row_max[row] + RESCALE_THRESHOLD:
                microkernel.rescale(ws.acc + 4 * words * row, words, row_max[row] - block_max)
                microkernel.rescale(row_sum, LANES, row_max[row] - block_max)
                row_max[row] = block_max
            microkernel.exp_and_sum(scores, row_max[row], row_sum)
            # 0 * NaN is NaN, so each row adds exactly the values that it attends to.
            if max(low, 0) < shared_low:
                _add_values(ws, tile, row, row + 1, max(low, 0), min(high, shared_low))
        _add_values(ws, tile, tile, tile + row_count, shared_low, shared_high)
        if shared_high < KV_BLOCK:
            for row in range(tile, tile + row_count):
                high = min(bounds[2 * row + 1] - block, KV_BLOCK)
                _add_values(ws, tile, row, row + 1, shared_high, high)


@jit
def _add_values(ws: Workspace, tile: int, start: int, end: int, low: int, high: int) -> None:
    """Add positions `low` to `high` to rows `start` to `end` of the tile that starts at `tile`."""
    if low < high:
        probs, words = ws.scores + 4 * (KV_BLOCK * (start - tile) + low), ws.value_words
        values, acc = ws.values + 4 * words * low, ws.acc + 4 * words * start
        microkernel.accumulate_values(end - start, probs, high - low, values, words, acc)
