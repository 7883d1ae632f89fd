"""Paged tree attention on a GPU, with split-KV. `tree_attention.py` defines the metadata.

A sequence's positions are distributed over SPLITS programs, CHUNK at a time, so that even a single
token occupies many multiprocessors. A second kernel merges their partial results in order, and adds
a node's ancestors. Chunks start at fixed positions and no sum mixes rows, so a token's output is
bitwise independent of the batch.

The kernels find the KV cache and the batch's slots through an address `table`, which they read at
run time. So a CUDA graph that contains them serves any sequences, even after the KV cache grows.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from usd.kernels import tree_attention
from usd.kernels.triton.launch import Value, launch, pad_to_block

START, PREFIX_END = tl.constexpr(tree_attention.START), tl.constexpr(tree_attention.PREFIX_END)
DEPTH, PATH = tl.constexpr(tree_attention.DEPTH), tl.constexpr(tree_attention.PATH)
SPLITS, CHUNK = tl.constexpr(8), tl.constexpr(256)
INITIAL_MAX = tl.constexpr(-1e30)  # Finite, so that a fully masked row gives no NaN.
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_TOKENS = 512  # Per launch, which bounds the memory of the partial results.


def build_address_table(slots: Tensor, buffers: Sequence[Tensor]) -> list[int]:
    """Return the table for `buffers`: each layer's [1, kv_heads, cache_slots, dim] keys and values.

    Until the kernels have run, these tensors must stay alive, and `slots` must lie in the cache.
    """
    if slots.dtype != torch.int64 or len({buffer.shape[2] for buffer in buffers}) != 1:
        raise ValueError("slots must be int64, and all buffers must have the same slot count")
    tensors = [slots, *buffers]
    addresses = [tensor.data_ptr() for tensor in tensors]
    if not all(tensor.device == slots.device and tensor.is_contiguous() for tensor in tensors):
        raise ValueError("all tensors must be contiguous, and on one device")
    if any(address % 16 for address in addresses):
        raise ValueError("all tensors must be aligned to 16 bytes")
    return [buffers[0].shape[2], *addresses]


def write_kv(
    states: Sequence[Tensor], buffers: Sequence[Tensor], metadata: Tensor, table: Tensor, layer: int
) -> None:
    """Write `states`, a layer's [kv_heads, tokens, dim] keys and values, to their tokens' slots."""
    _validate_arguments(buffers, metadata, table, layer)
    keys, values = (s.to(b.dtype).transpose(0, 1) for s, b in zip(states, buffers, strict=True))
    if [keys.shape, values.shape] != [(len(metadata), b.shape[1], b.shape[3]) for b in buffers]:
        raise ValueError("the shapes of states must match those of buffers and metadata")
    tensors = (keys.contiguous(), values.contiguous(), metadata, table)
    launch(write_kv_kernel, keys.shape[:2], *tensors, layer, **_get_sizes(buffers, metadata))


def attend(
    query: Tensor,
    buffers: Sequence[Tensor],
    metadata: Tensor,
    table: Tensor,
    layer: int,
    scale: float,
    window: int | None,
) -> Tensor:
    """Return [tokens, heads, value_dim] for `query` [heads, tokens, head_dim] over `buffers`."""
    _validate_arguments(buffers, metadata, table, layer)
    head_count, token_count, head_dim = query.shape
    _, kv_head_count, _, value_dim = buffers[1].shape
    if head_count % kv_head_count or query.shape[1:] != (len(metadata), buffers[0].shape[3]):
        raise ValueError(f"query's shape {list(query.shape)} must match buffers and metadata")
    if query.dtype != buffers[0].dtype:
        raise ValueError("query, keys and values must share a dtype")
    output = query.new_empty((token_count, head_count, value_dim))
    group_size = head_count // kv_head_count
    sizes = _get_sizes(buffers, metadata) | {"GROUP": group_size}
    tiling = _get_tiling(group_size, max(head_dim, value_dim), query.dtype)
    options = (layer, float(scale), min(window or 2**30, 2**30))
    parts = (t.split(MAX_TOKENS) for t in (query.transpose(0, 1).contiguous(), metadata, output))
    for query_part, metadata_part, output_part in zip(*parts, strict=True):
        count = len(query_part)
        acc = query.new_empty((count, head_count, SPLITS.value, value_dim), dtype=torch.float32)
        stats = acc.new_empty((count, head_count, SPLITS.value, 2))  # row_max and row_sum
        args = (query_part, metadata_part, table, acc, stats, *options)
        grid = (count, kv_head_count)
        launch(split_kernel, (*grid, SPLITS.value), *args, count, **sizes, **tiling)
        launch(merge_kernel, grid, *args, output_part, **sizes, BLOCK_M=pad_to_block(group_size))
    return output


def _get_tiling(group_size: int, head_dim: int, dtype: torch.dtype) -> dict[str, int]:
    """Return tile sizes that fit in the 64 KiB of shared memory of the oldest GPUs."""
    block_d = pad_to_block(head_dim)
    block_n = 64 if block_d * dtype.itemsize <= 128 else 32 if block_d <= 128 else 16
    block_m = max(block_n, pad_to_block(group_size))
    # The interpreter would multiply the bits of a bf16 as if they were an integer.
    upcast = dtype == torch.bfloat16 and triton.knobs.runtime.interpret
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "UPCAST": upcast, "num_stages": 2}


def _get_sizes(buffers: Sequence[Tensor], metadata: Tensor) -> dict[str, int]:
    (_, kv_head_count, _, k_dim), v_dim = buffers[0].shape, buffers[1].shape[3]
    sizes = {"KV_HEADS": kv_head_count, "K_DIM": k_dim, "V_DIM": v_dim}
    return sizes | {"BLOCK_D": pad_to_block(max(k_dim, v_dim)), "META_STRIDE": metadata.shape[1]}


def _validate_arguments(
    buffers: Sequence[Tensor], metadata: Tensor, table: Tensor, layer: int
) -> None:
    keys, values = buffers
    if keys.dtype not in DTYPES or keys.dtype != values.dtype or keys.shape[1] != values.shape[1]:
        raise ValueError("keys and values must share a head count and a dtype: bf16, fp16 or fp32")
    if not metadata.dtype == table.dtype == torch.int64 or metadata.shape[1] <= tree_attention.PATH:
        raise ValueError("metadata and table must be int64, and metadata must have a PATH column")
    if not 0 <= layer < len(table) // 2 - 1:
        raise ValueError(f"table has no layer {layer}")


@triton.jit
def _load_table(table_ptr: Value, layer: Value, like: Value) -> tuple[Value, Value, Value, Value]:
    """Return the slot count, and pointers to the batch's slots and the layer's keys and values."""
    slots_ptr = tl.load(table_ptr + 1).to(tl.pointer_type(tl.int64))
    k_ptr = tl.load(table_ptr + 2 + 2 * layer).to(like.dtype)
    v_ptr = tl.load(table_ptr + 3 + 2 * layer).to(like.dtype)
    return tl.load(table_ptr), slots_ptr, tl.multiple_of(k_ptr, 16), tl.multiple_of(v_ptr, 16)


@triton.jit(do_not_specialize=["layer"])
def write_kv_kernel(
    new_k_ptr: Value,
    new_v_ptr: Value,
    meta_ptr: Value,
    table_ptr: Value,
    layer: Value,
    KV_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    META_STRIDE: tl.constexpr,
) -> None:
    """One program per token and KV head. A token's last metadata entry is its own KV index."""
    token, kv_head, dim = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)
    capacity, slots_ptr, k_ptr, v_ptr = _load_table(table_ptr, layer, new_k_ptr)
    slot = tl.load(slots_ptr + tl.load(meta_ptr + (token + 1) * META_STRIDE - 1))
    src, dst = token * KV_HEADS + kv_head, kv_head * capacity + slot
    k = tl.load(new_k_ptr + src * K_DIM + dim, dim < K_DIM)
    v = tl.load(new_v_ptr + src * V_DIM + dim, dim < V_DIM)
    tl.store(k_ptr + dst * K_DIM + dim, k, dim < K_DIM)
    tl.store(v_ptr + dst * V_DIM + dim, v, dim < V_DIM)


@triton.jit(do_not_specialize=["layer", "window", "token_count"])
def split_kernel(
    q_ptr: Value,
    meta_ptr: Value,
    table_ptr: Value,
    acc_ptr: Value,
    stats_ptr: Value,
    layer: Value,
    scale: Value,
    window: Value,
    token_count: Value,
    KV_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    META_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UPCAST: tl.constexpr,
) -> None:
    """A tile is consecutive tokens of one sequence, with all query heads of one KV head.

    Every token has programs, since a CUDA graph can't know where sequences begin. Those of a tile's
    first token do the work, and the others exit at once.
    """
    first, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    TILE_TOKENS: tl.constexpr = BLOCK_M // GROUP
    start = tl.load(meta_ptr + first * META_STRIDE + START)
    previous_start = tl.load(meta_ptr + tl.maximum(first - 1, 0) * META_STRIDE + START)
    if (first % TILE_TOKENS == 0) | (start != previous_start):
        token, dim = first + tl.arange(0, BLOCK_M) // GROUP, tl.arange(0, BLOCK_D)[None, :]
        row = (token * KV_HEADS + kv_head) * GROUP + tl.arange(0, BLOCK_M) % GROUP  # [BLOCK_M]
        row_ptr, tile_end = meta_ptr + token * META_STRIDE, (first // TILE_TOKENS + 1) * TILE_TOKENS
        starts = tl.load(row_ptr + START, token < tl.minimum(token_count, tile_end), -1)
        valid = token < tl.min(tl.where(starts == start, token_count, token))
        # A row attends to the positions from `low` up to `prefix`.
        prefix = tl.where(valid, tl.load(row_ptr + PREFIX_END, valid, 0) - start, 0).to(tl.int32)
        low = tl.maximum(prefix + tl.load(row_ptr + DEPTH, valid, 0).to(tl.int32) - window, 0)
        end = tl.max(prefix)
        begin = tl.min(tl.where(valid, low, end)) // BLOCK_N * BLOCK_N

        capacity, slots_ptr, k_ptr, v_ptr = _load_table(table_ptr, layer, q_ptr)
        q = tl.load(q_ptr + row[:, None] * K_DIM + dim, valid[:, None] & (dim < K_DIM), 0)
        dtype: tl.constexpr = tl.float32 if UPCAST else q.dtype
        row_max = tl.full((BLOCK_M,), INITIAL_MAX, tl.float32)
        row_sum, acc = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        for chunk in range(split * CHUNK, end, SPLITS * CHUNK):
            for block in range(tl.maximum(chunk, begin), tl.minimum(chunk + CHUNK, end), BLOCK_N):
                positions = block + tl.arange(0, BLOCK_N)
                kv_mask = (positions < end)[:, None]
                slots = tl.load(slots_ptr + start + positions, positions < end, 0)
                kv_row = (kv_head * capacity + slots)[:, None]  # [BLOCK_N, 1]
                k = tl.load(k_ptr + kv_row * K_DIM + dim, kv_mask & (dim < K_DIM), 0)
                v = tl.load(v_ptr + kv_row * V_DIM + dim, kv_mask & (dim < V_DIM), 0)
                scores = tl.dot(q.to(dtype), tl.trans(k.to(dtype)), input_precision="ieee")
                mask = (positions[None, :] >= low[:, None]) & (positions[None, :] < prefix[:, None])
                scores = tl.where(mask, scale * scores, -float("inf"))  # [BLOCK_M, BLOCK_N]
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                probs, alpha = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
                update = tl.dot(probs.to(dtype), v.to(dtype), input_precision="ieee")
                row_max, row_sum = new_max, row_sum * alpha + tl.sum(probs, 1)
                acc = acc * alpha[:, None] + update

        part, has_keys = row * SPLITS + split, split * CHUNK < prefix
        store_mask = has_keys[:, None] & (dim < V_DIM)
        tl.store(acc_ptr + part[:, None] * V_DIM + dim, acc, store_mask)
        tl.store(stats_ptr + 2 * part, row_max, has_keys)
        tl.store(stats_ptr + 2 * part + 1, row_sum, has_keys)


@triton.jit(do_not_specialize=["layer", "window"])
def merge_kernel(
    q_ptr: Value,
    meta_ptr: Value,
    table_ptr: Value,
    acc_ptr: Value,
    stats_ptr: Value,
    layer: Value,
    scale: Value,
    window: Value,
    output_ptr: Value,
    KV_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    META_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """One program per token and KV head: merge the splits in order, and then the node's path."""
    token, kv_head, dim = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)[None, :]
    head, row_ptr = tl.arange(0, BLOCK_M)[:, None], meta_ptr + token * META_STRIDE
    row, valid = (token * KV_HEADS + kv_head) * GROUP + head, head < GROUP  # [BLOCK_M, 1]
    prefix = (tl.load(row_ptr + PREFIX_END) - tl.load(row_ptr + START)).to(tl.int32)
    depth = tl.load(row_ptr + DEPTH).to(tl.int32)
    row_max = tl.full((BLOCK_M, 1), INITIAL_MAX, tl.float32)
    row_sum, acc = tl.zeros((BLOCK_M, 1), tl.float32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for split in range(tl.minimum(tl.cdiv(prefix, CHUNK), SPLITS)):
        part = row * SPLITS + split
        part_acc = tl.load(acc_ptr + part * V_DIM + dim, valid & (dim < V_DIM), 0)
        part_max = tl.load(stats_ptr + 2 * part, valid, 0)
        part_sum = tl.load(stats_ptr + 2 * part + 1, valid, 1)
        row_max, row_sum, acc = _merge_states(row_max, row_sum, acc, part_max, part_sum, part_acc)

    capacity, slots_ptr, k_ptr, v_ptr = _load_table(table_ptr, layer, q_ptr)
    q = tl.load(q_ptr + row * K_DIM + dim, valid & (dim < K_DIM), 0).to(tl.float32)
    for level in range(tl.maximum(depth - window, 0), depth):
        kv_row = kv_head * capacity + tl.load(slots_ptr + tl.load(row_ptr + PATH + level))
        k = tl.load(k_ptr + kv_row * K_DIM + dim, dim < K_DIM, 0).to(tl.float32)
        v = tl.load(v_ptr + kv_row * V_DIM + dim, dim < V_DIM, 0).to(tl.float32)
        score = scale * tl.sum(q * k, 1, keep_dims=True)
        row_max, row_sum, acc = _merge_states(row_max, row_sum, acc, score, 1.0, v)
    output = (acc / row_sum).to(output_ptr.dtype.element_ty)
    tl.store(output_ptr + row * V_DIM + dim, output, valid & (dim < V_DIM))


@triton.jit
def _merge_states(
    max_a: Value, sum_a: Value, acc_a: Value, max_b: Value, sum_b: Value, acc_b: Value
) -> tuple[Value, Value, Value]:
    """Return the (row_max, row_sum, acc) of the union of two online-softmax states."""
    row_max = tl.maximum(max_a, max_b)
    alpha, beta = tl.exp(max_a - row_max), tl.exp(max_b - row_max)
    return row_max, sum_a * alpha + sum_b * beta, acc_a * alpha + acc_b * beta
