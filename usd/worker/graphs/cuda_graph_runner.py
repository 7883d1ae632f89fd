"""Pads forward passes to bucket sizes, and replays them as CUDA graphs.

With the Triton backend, a graph is keyed by its token count alone. With a backend that gathers KV,
it is also keyed by its KV length, and holds the buffer addresses of one `KVCache`.
"""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from usd.core.self_test import NumericalMismatchError, run_self_test
from usd.kernels.tree_attention import DEPTH, PREFIX_END
from usd.kv_cache.kv_tensors import KVCache
from usd.layers.attention import DEVICE_SCORES, ForwardBatch, build_address_table
from usd.worker.graphs.cuda_graph_capture import capture_cuda_graph
from usd.worker.packed_forward import PackedForward

# Token counts. A larger pass is compute-bound, so a graph would save nothing.
CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
MAX_GRAPHS = 64  # For one KV cache.
KV_BLOCK_SIZE = 256
MIN_RESERVED_SLOTS = 8192  # A KV cache whose addresses graphs hold starts here, and then doubles.

_Key = tuple[int, int]  # The padded token count and KV length.
_Graphs = dict[_Key, tuple[Any, ForwardBatch]]  # With their inputs, least recently used first.


def get_bucket_size(size: int) -> int:
    """Return `size` rounded up to one of `CAPTURE_SIZES`, or to the continuation of that series."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if power >= 32 and size <= power * 3 // 4 else power


class CudaGraphRunner:
    """Replaces `forward`. A replay's logits may differ from an eager pass's by `tolerance`."""

    def __init__(self, forward: PackedForward, tolerance: float) -> None:
        self._forward, self._tolerance = forward, tolerance
        self.gathers_kv = forward.backend != "triton"
        self._graphs: _Graphs = {}
        self._logits: Tensor | None = None  # The output buffer that all graphs share.
        self.capture_sizes: tuple[int, ...] = CAPTURE_SIZES
        self.disabled_reason: str | None = None

    def get_reserved_slot_count(self, size: int, capacity: int) -> int:
        """Return how many KV slots to reserve for a prefix cache of this `size` and `capacity`."""
        if not (self.gathers_kv and self.capture_sizes):
            return size
        return max(size, min(capacity, max(MIN_RESERVED_SLOTS, 1 << (size - 1).bit_length())))

    def __call__(self, cache: KVCache, batch: ForwardBatch) -> Tensor:
        token_count = get_bucket_size(len(batch.input_ids))
        block_count = get_bucket_size(-(-len(batch.slots) // KV_BLOCK_SIZE))
        kv_length = block_count * KV_BLOCK_SIZE if self.gathers_kv else 0
        fits = token_count * kv_length <= DEVICE_SCORES and kv_length <= self._forward.max_kv_length
        if token_count not in self.capture_sizes or not fits:
            return self._forward(cache, batch)
        if not self.gathers_kv:
            batch = replace(batch, address_table=build_address_table(cache, batch))
        key, graphs = (token_count, kv_length), cache.graphs if self.gathers_kv else self._graphs
        if key not in graphs:
            if reason := run_self_test(lambda: self._capture(graphs, key, cache, batch=batch)):
                self.capture_sizes, self.disabled_reason, self._logits = (), reason, None
                self._graphs.clear()
                model_name = self._forward.model.__class__.__name__
                warnings.warn(f"{model_name} runs without CUDA graphs: {reason}.", stacklevel=1)
            if key not in graphs:
                return self._forward(cache, batch)
        graph, inputs = graphs[key] = graphs.pop(key)
        return self._replay(graph, inputs, batch)[batch.logits_indices]

    def _capture(self, graphs: _Graphs, key: _Key, cache: KVCache, batch: ForwardBatch) -> None:
        """Capture on dummy inputs, so that a replay on `batch` reveals any missing kernel.

        Each run writes to the slots of `batch`, and the last one writes the correct KV.
        """
        token_count, kv_length = key
        inputs = _allocate_inputs(batch, token_count, kv_length)
        _copy_with_padding(inputs, _create_dummy_batch(batch))

        def run_forward() -> None:
            logits = self._forward(cache, inputs)
            if self._logits is None:
                self._logits = logits.new_empty((CAPTURE_SIZES[-1], logits.shape[1]))
            self._logits[:token_count] = logits

        # A memory pool is freed with its last graph, so only a live graph's may be shared.
        pool = next((graph.pool() for graph, _ in graphs.values()), None)
        if (graph := capture_cuda_graph(run_forward, self._forward.device, pool)) is None:
            # MoE layers may sync only in larger passes, where a graph would copy weights per token.
            self.capture_sizes = tuple(size for size in self.capture_sizes if size < token_count)
            if not self.capture_sizes:
                raise RuntimeError("its forward pass synchronizes with the host")
            return
        replayed, expected = self._replay(graph, inputs, batch), self._forward(cache, inputs)
        errors = (replayed.float().nan_to_num() - expected.float().nan_to_num()).square().mean(1)
        if not (error := float(errors.max().sqrt())) <= self._tolerance:
            raise NumericalMismatchError(f"a replay's logits are off by {error:.2g}")
        graphs[key] = (graph, inputs)
        if len(graphs) > MAX_GRAPHS:
            del graphs[next(iter(graphs))]

    def _replay(self, graph: Any, inputs: ForwardBatch, batch: ForwardBatch) -> Tensor:
        """Return the logits of all padded tokens. The next replay overwrites them."""
        assert self._logits is not None
        _copy_with_padding(inputs, batch)
        graph.replay()
        return self._logits[: len(inputs.input_ids)]


def _allocate_inputs(batch: ForwardBatch, token_count: int, kv_length: int) -> ForwardBatch:
    """Return static input buffers. They select all logits, since `logits_indices` varies."""
    inputs = ForwardBatch(
        batch.input_ids.new_empty(token_count),
        batch.tree_metadata.new_empty((token_count, batch.tree_metadata.shape[1])),
        batch.slots.new_empty(kv_length),
        logits_indices=torch.arange(token_count, device=batch.input_ids.device),
        sequence_ranges=[],
        address_table=None if (table := batch.address_table) is None else torch.empty_like(table),
    )
    return replace(inputs, sequence_ranges=[inputs.full_range])


def _copy_with_padding(inputs: ForwardBatch, batch: ForwardBatch) -> None:
    """Copy `batch` to `inputs`. Padding repeats the first slot and token, with the same KV."""
    slots_name = "slots" if batch.address_table is None else "address_table"
    for name in ("input_ids", "tree_metadata", slots_name):
        buffer, values = getattr(inputs, name), getattr(batch, name)
        buffer[: len(values)] = values
        if len(values) < len(buffer):
            buffer[len(values) :] = values[:1]


def _create_dummy_batch(batch: ForwardBatch) -> ForwardBatch:
    """Return other tokens in the slots of `batch`, each of which attends only to itself."""
    metadata = batch.tree_metadata[:, -1:].repeat(1, batch.tree_metadata.shape[1])
    metadata[:, PREFIX_END] += 1
    metadata[:, DEPTH].zero_()
    return replace(batch, input_ids=(batch.input_ids == 0).long(), tree_metadata=metadata)
