"""The GEMM of a linear layer on a CPU, which overlaps arithmetic with loading the weights.

A task is one panel of outputs for one block of tokens. A thread packs the block's inputs into its
workspace, and iterates over the panel in chunks. It decodes a chunk to words unless it is stored as
words, and multiplies each tile of tokens by it, while it prefetches the following chunks.

Chunks start at fixed input indices and are accumulated in order, and no sum mixes tokens. So a
token's output is bitwise independent of the batch and of the thread count.
"""

import ctypes
import threading
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from torch import Tensor

from usd.kernels.cpu import gemm_microkernel as microkernel
from usd.kernels.cpu.dtypes import BF16_PAIRS, DTYPE_CODES, FP32, copy_row
from usd.kernels.cpu.gemm_microkernel import PANEL_WIDTH, ROW_BYTES, TILE_TOKENS, WEIGHTS_PER_WORD
from usd.kernels.cpu.packed_weight import CHUNK_ROWS, PackedWeight
from usd.kernels.cpu.runtime import simd
from usd.kernels.cpu.runtime.bound_calls import BoundKernel
from usd.kernels.cpu.runtime.compile_cache import compile_kernel
from usd.kernels.cpu.runtime.launch import get_thread_count, launch
from usd.kernels.cpu.runtime.simd import CACHE_LINE, fetch_add, jit_inline, prefetch

MAX_BLOCK_TOKENS = 384
PREFETCH_DISTANCE = 8192  # Bytes of weights.
# Bytes between workspaces. Prefetching would otherwise take lines that another thread is writing.
WORKSPACE_GAP = 16384
MIN_PARALLEL_SIZE = 1 << 17  # Weights times tiles. For fewer, threads cost more than they save.


class KernelArgs(ctypes.Structure):
    """A call's arguments, shared by all threads. Tensors are addresses, or 0 if absent."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in (
            "src", "dst", "bias", "src_dtype", "dst_dtype", "bias_dtype",
            "token_count", "in_features", "out_features", "row_count", "block_tokens",
            "workspace_size", "weights", "codebook", "outliers", "outlier_offsets",
            "input_affine", "weight_scales", "thread_count", "scratch",
        )
    )  # fmt: skip


ARGS_DTYPE = np.dtype(KernelArgs)


class Workspace(NamedTuple):
    """The addresses of a thread's buffers, which hold 32-bit words."""

    chunk: int  # [CHUNK_ROWS, PANEL_WIDTH]: decoded weights
    bias: int  # [PANEL_WIDTH]
    input_row: int  # [4 * row_count]: one token's inputs before packing
    inputs: int  # [tiles, lines, TILE_TOKENS, LINE_WORDS]
    accumulators: int  # [block_tokens, PANEL_WIDTH]
    params: int  # [block_tokens, 2]: the accumulators' initial value, and the input scale


class Task(NamedTuple):
    panel: int
    first_token: int
    token_count: int
    tile_count: int  # The tokens are divided evenly among the tiles.


class _Scratch(threading.local):
    """A calling thread's memory: 1 + thread_count counters, a cache line each, then workspaces."""

    size = address = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self.memory = np.empty(size + CACHE_LINE, np.uint8)
            self.size, self.address = size, (self.memory.ctypes.data + CACHE_LINE - 1) & -CACHE_LINE
        return self.address


_scratch = _Scratch()


def bind(
    weight: PackedWeight,
    bias: Tensor | None,
    inputs: Tensor,
    output: Tensor,
    scales: tuple[Tensor, Tensor] | None = None,
) -> BoundKernel:
    """Bind `output` [..., out_features] = `inputs` [..., in_features] @ `weight`.T + `bias`.

    An INT8 weight needs fp32 `scales`, padded like it: a factor and a shift for each input, as
    [2, in_features], and the scale of each output's weights.
    """
    fmt, row_count = weight.fmt, weight.row_count
    in_features, out_features = weight.in_features, weight.out_features
    shape, token_count = inputs.shape, inputs.numel() // in_features
    if not shape or shape[-1] != in_features or output.shape != (*shape[:-1], out_features):
        expected = f"[..., {in_features}] and [..., {out_features}]"
        raise ValueError(f"inputs and output must be {expected}, not {shape} and {output.shape}")
    if fmt != microkernel.INT8 and inputs.dtype != weight.dtype:
        raise ValueError(f"inputs must be {weight.dtype} like the weight, not {inputs.dtype}")
    if bias is not None and bias.shape != (out_features,):
        raise ValueError(f"bias must have {out_features} features, not {list(bias.shape)}")
    if not token_count:
        return lambda: None
    block_tokens = -(-token_count // -(-token_count // MAX_BLOCK_TOKENS))
    token_bytes = (block_tokens + -block_tokens % TILE_TOKENS) * (4 * row_count + ROW_BYTES + 8)
    workspace_size = (CHUNK_ROWS + 1) * ROW_BYTES + 16 * row_count + token_bytes + WORKSPACE_GAP
    workspace_size &= -CACHE_LINE
    args = KernelArgs(
        _get_address(inputs), _get_address(output), 0 if bias is None else _get_address(bias),
        DTYPE_CODES[inputs.dtype], DTYPE_CODES[output.dtype],
        0 if bias is None else DTYPE_CODES[bias.dtype], token_count, in_features, out_features,
        row_count, block_tokens, workspace_size, weight.data.data_ptr(),
    )  # fmt: skip
    if fmt == microkernel.BF12:
        tables: Any = weight.codebook, weight.outliers, weight.outlier_offsets
        args.codebook, args.outliers, args.outlier_offsets = map(Tensor.data_ptr, tables)
    elif fmt == microkernel.INT8:
        padded_outputs = out_features + -out_features % PANEL_WIDTH
        sizes = 8 * row_count * WEIGHTS_PER_WORD[fmt], 4 * padded_outputs
        if scales is None or (scales[0].nbytes, scales[1].nbytes) != sizes:
            raise ValueError("an int8 weight needs scales for its padded inputs and outputs")
        args.input_affine, args.weight_scales = map(_get_address, scales)
    kernel, address = _get_kernel(fmt), ctypes.addressof(args)
    is_small = in_features * out_features * -(-token_count // TILE_TOKENS) < MIN_PARALLEL_SIZE

    def run(_keep_alive: Any = (weight, bias, inputs, output, scales)) -> None:
        args.thread_count = thread_count = 1 if is_small else get_thread_count()
        counter_bytes = CACHE_LINE * (1 + thread_count)
        args.scratch = scratch = _scratch.reserve(counter_bytes + thread_count * workspace_size)
        ctypes.memset(scratch, 0, counter_bytes)
        launch(kernel, address, thread_count)

    return run


def _get_address(tensor: Tensor) -> int:
    is_supported = tensor.is_cpu and tensor.dtype in DTYPE_CODES and tensor.is_contiguous()
    if is_supported and (address := tensor.data_ptr()):  # A wrapper subclass has no address.
        return address
    raise ValueError("tensors must be contiguous, on the CPU, and bf16, fp16 or fp32")


@cache
def _get_kernel(fmt: int) -> Any:
    def gemm_kernel(address: Any) -> int:
        """Run this thread's partition of the tasks, then steal from the other partitions."""
        args = numba.carray(address, 1, ARGS_DTYPE)[0]
        thread_count, thread = args.thread_count, fetch_add(args.scratch)
        workspace = _init_workspace(args, thread)
        panel_count = (args.out_features + PANEL_WIDTH - 1) // PANEL_WIDTH
        task_count = (args.token_count + args.block_tokens - 1) // args.block_tokens * panel_count
        packed_token, predecoded = -1, (0, 0)
        for offset in range(thread_count):
            partition = (thread + offset) % thread_count
            counter = args.scratch + CACHE_LINE * (1 + partition)
            while True:
                index = task_count * partition // thread_count + fetch_add(counter)
                if index >= task_count * (partition + 1) // thread_count:
                    break
                first_token = index // panel_count * args.block_tokens
                token_count = min(args.block_tokens, args.token_count - first_token)
                tile_count = (token_count + TILE_TOKENS - 1) // TILE_TOKENS
                task = Task(index % panel_count, first_token, token_count, tile_count)
                if first_token != packed_token:
                    packed_token = first_token
                    prefetch(_get_panel_address(fmt, args, task.panel), PREFETCH_DISTANCE)
                    _pack_inputs(fmt, args, workspace, task)
                predecoded = _multiply_panel(fmt, args, workspace, task, panel_count, predecoded)
        return 0

    return compile_kernel(gemm_kernel)


@jit_inline
def _init_workspace(args: Any, thread: int) -> Workspace:
    padded_tokens = (args.block_tokens + TILE_TOKENS - 1) // TILE_TOKENS * TILE_TOKENS
    chunk = args.scratch + CACHE_LINE * (1 + args.thread_count) + args.workspace_size * thread
    bias = chunk + CHUNK_ROWS * ROW_BYTES
    input_row = bias + ROW_BYTES
    inputs = input_row + 16 * args.row_count
    accumulators = inputs + 4 * args.row_count * padded_tokens
    params = accumulators + ROW_BYTES * padded_tokens
    for index in range(PANEL_WIDTH):
        simd.fp32_ptr(bias)[index] = 0
    return Workspace(chunk, bias, input_row, inputs, accumulators, params)


@jit_inline
def _get_panel_address(fmt: int, args: Any, panel: int) -> int:
    return args.weights + microkernel.STORED_ROW_BYTES[fmt] * args.row_count * panel


@jit_inline
def _get_item_size(dtype: int) -> int:
    return 4 if dtype == FP32 else 2


@jit_inline
def _pack_inputs(fmt: int, args: Any, workspace: Workspace, task: Task) -> None:
    row, tile_bytes = workspace.input_row, 4 * TILE_TOKENS * args.row_count
    src_stride = _get_item_size(args.src_dtype) * args.in_features
    for tile in range(task.tile_count):
        start = task.token_count * tile // task.tile_count
        for token in range(start, task.token_count * (tile + 1) // task.tile_count):
            src = args.src + src_stride * (task.first_token + token)
            _load_input_row(WEIGHTS_PER_WORD[fmt], args, src, row)
            dst = workspace.inputs + tile_bytes * tile + CACHE_LINE * (token - start)
            params = workspace.params + 8 * token
            microkernel.pack_token(fmt, row, args.row_count, args.input_affine, dst, params)


@simd.jit
def _load_input_row(weights_per_word: int, args: Any, src: int, dst: int) -> None:
    """Copy a token's inputs, zero-padded: as bf16 pairs if the weights are, or else as fp32."""
    is_paired, count = weights_per_word == 2, args.in_features
    word_count = args.row_count * (1 if is_paired else weights_per_word)
    for index in range(count // 2 if is_paired else count, word_count):
        simd.fp32_ptr(dst)[index] = 0
    copy_row(BF16_PAIRS if is_paired else args.src_dtype, src, dst, count)


@jit_inline
def _multiply_panel(
    fmt: int, args: Any, workspace: Workspace, task: Task, panel_count: int, predecoded: Any
) -> Any:
    """Compute a task's outputs, and return the new `predecoded`.

    That is the address and row count of the weights that the last tile decoded ahead of their use.
    """
    row_count, row_bytes = args.row_count, microkernel.STORED_ROW_BYTES[fmt]
    is_encoded, is_fused = row_bytes != ROW_BYTES, microkernel.FUSES_DECODE[fmt]
    weights = _get_panel_address(fmt, args, task.panel)
    weights_end = _get_panel_address(fmt, args, panel_count)
    output_count = min(PANEL_WIDTH, args.out_features - PANEL_WIDTH * task.panel)
    if args.bias:
        bias = args.bias + _get_item_size(args.bias_dtype) * PANEL_WIDTH * task.panel
        copy_row(args.bias_dtype, bias, workspace.bias, output_count)
    microkernel.init_accumulators(task.token_count, workspace.params, workspace.accumulators)
    # Decoding and each tile prefetch a part of one chunk. Their strides are in bytes per row.
    distance = PREFETCH_DISTANCE + CHUNK_ROWS * row_bytes * (is_encoded + (task.tile_count > 1))
    decode_stride = row_bytes // (6 * task.tile_count) if is_encoded and not is_fused else 0
    tile_stride = (row_bytes - decode_stride + task.tile_count - 1) // task.tile_count
    tile_bytes = 4 * TILE_TOKENS * row_count
    chunk_count = (row_count + CHUNK_ROWS - 1) // CHUNK_ROWS
    for chunk in range(chunk_count):
        chunk_rows = min(CHUNK_ROWS, row_count - CHUNK_ROWS * chunk)
        is_last = chunk == chunk_count - 1
        prefetch_address = weights + distance
        if is_encoded:
            first_row = min(predecoded[1], chunk_rows) if predecoded[0] == weights else 0
            src, dst = weights + row_bytes * first_row, workspace.chunk + ROW_BYTES * first_row
            remaining = chunk_rows - first_row
            _decode_rows(fmt, args, src, dst, remaining, prefetch_address, decode_stride)
            prefetch_address += decode_stride * chunk_rows
            next_weights = weights + row_bytes * chunk_rows
            can_predecode = is_fused and next_weights + row_bytes * chunk_rows <= weights_end
            predecoded = next_weights, chunk_rows * can_predecode
        if fmt == microkernel.BF12:
            _patch_chunk(fmt, args, task.panel * chunk_count + chunk, workspace.chunk)
        words, end = workspace.chunk if is_encoded else weights, 0
        chunk_inputs = workspace.inputs + 4 * TILE_TOKENS * CHUNK_ROWS * chunk
        next_inputs = workspace.inputs if is_last else chunk_inputs + 4 * TILE_TOKENS * CHUNK_ROWS
        for tile in range(task.tile_count):
            start, end = end, task.token_count * (tile + 1) // task.tile_count
            inputs, is_last_tile = chunk_inputs + tile_bytes * tile, end == task.token_count
            microkernel.multiply_tile(
                fmt, end - start, inputs, words, chunk_rows,
                workspace.accumulators + ROW_BYTES * start,
                next_inputs if is_last_tile else inputs + tile_bytes, prefetch_address, tile_stride,
                predecoded[0] if is_fused and predecoded[1] and is_last_tile else 0, args.codebook,
            )  # fmt: skip
            prefetch_address += tile_stride * chunk_rows
            if is_last:
                _store_tile(fmt, args, workspace, task, start, end, output_count)
        weights += row_bytes * chunk_rows
    return predecoded


@jit_inline
def _decode_rows(
    fmt: int, args: Any, src: int, dst: int, row_count: int, prefetch_address: int, row_stride: int
) -> None:
    group_count = row_count * PANEL_WIDTH * WEIGHTS_PER_WORD[fmt] // microkernel.GROUP_WEIGHTS
    stride = 4 * row_stride // WEIGHTS_PER_WORD[fmt]  # A group is 4 / WEIGHTS_PER_WORD rows.
    microkernel.decode_weights(fmt, src, group_count, args.codebook, dst, prefetch_address, stride)


@jit_inline
def _patch_chunk(fmt: int, args: Any, chunk_index: int, dst: int) -> None:
    offsets = args.outlier_offsets + 8 * chunk_index
    start = args.outliers + 4 * simd.int64_ptr(offsets)[0]
    end = args.outliers + 4 * simd.int64_ptr(offsets)[1]
    prefetch(offsets + CACHE_LINE, 1)
    prefetch(end + CACHE_LINE, CACHE_LINE)
    microkernel.patch_outliers(fmt, start, end, dst)


@jit_inline
def _store_tile(
    fmt: int, args: Any, workspace: Workspace, task: Task, start: int, end: int, output_count: int
) -> None:
    """Write the outputs of the task's tokens from `start` to `end`."""
    item_size = _get_item_size(args.dst_dtype)
    stride = item_size * args.out_features
    dst = args.dst + stride * (task.first_token + start) + item_size * PANEL_WIDTH * task.panel
    microkernel.store_outputs(
        fmt, args.dst_dtype, end - start, workspace.accumulators + ROW_BYTES * start,
        workspace.params + 8 * start, args.weight_scales + ROW_BYTES * task.panel,
        workspace.bias, output_count, dst, stride,
    )  # fmt: skip
