"""Attention backends: KV cache writes and attention for the layers of one packed forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from usd.core.platform import copy_to_device
from usd.core.self_test import NumericalMismatchError, validate_kernel
from usd.kernels import tree_attention
from usd.kernels.tree_attention import SequenceRange
from usd.kv_cache.kv_tensors import KVCache, KVCacheSpec
from usd.models.length_limits import UNLIMITED

# The most attention scores in a merged range. On a GPU, masked scores cost less than launches.
CPU_SCORES, DEVICE_SCORES = 1 << 14, 1 << 23
SELF_TEST_LENGTH = 2200  # Each KV split of the Triton kernel gets keys, and one split does twice.


@dataclass(frozen=True)
class ForwardBatch:
    """The inputs of a forward pass. `usd/kernels/tree_attention.py` defines the tree metadata."""

    input_ids: Tensor  # [tokens]
    tree_metadata: Tensor  # [tokens, fields]
    slots: Tensor  # The KV cache slot of each KV index.
    logits_indices: Tensor  # Ascending indices of the tokens whose logits are returned.
    sequence_ranges: list[SequenceRange]  # One per sequence.
    address_table: Tensor | None = None  # A CUDA graph's static result of `build_address_table`.

    @property
    def full_range(self) -> SequenceRange:
        return SequenceRange(0, len(self.input_ids), 0, len(self.slots))


class TorchAttentionBackend:
    """The reference implementation: gathers each sequence's slots and runs masked attention."""

    def __init__(self, kv_cache: KVCache, batch: ForwardBatch) -> None:
        self._kv_cache, self._batch = kv_cache, batch
        self._masks: dict[tuple[int | None, torch.device], list[Tensor]] = {}

    def write_kv(self, layer: int, *states: Tensor) -> None:
        for buffer, state in zip(self._kv_cache.get_layer(layer), states, strict=True):
            buffer.index_copy_(2, self._slot_mapping.to(buffer.device), state.to(buffer))

    def attend(self, layer: int, query: Tensor, scale: float) -> Tensor:
        """Return [1, tokens, heads, head_dim] for a `query` of [1, heads, tokens, head_dim]."""
        return self.attend_with(partial(tree_attention.grouped_sdpa, scale=scale), layer, query)

    def attend_with(self, attention: Callable[..., Tensor], layer: int, query: Tensor) -> Tensor:
        masks = self._get_masks(self._kv_cache.spec.windows[layer], query)
        outputs = [
            attention(query[:, :, block.query_slice], *self.gather_kv(layer, block), mask)
            for block, mask in zip(self._blocks, masks, strict=True)
        ]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def gather_kv(self, layer: int, block: SequenceRange) -> tuple[Tensor, ...]:
        slots, buffers = self._batch.slots[block.kv_slice], self._kv_cache.get_layer(layer)
        return tuple(buffer.index_select(2, slots.to(buffer.device)) for buffer in buffers)

    @cached_property
    def _slot_mapping(self) -> Tensor:
        return self._batch.slots[self._batch.tree_metadata[:, -1]]

    @cached_property
    def _blocks(self) -> list[SequenceRange]:
        max_scores = CPU_SCORES if self._batch.slots.is_cpu else DEVICE_SCORES
        return tree_attention.merge_ranges(self._batch.sequence_ranges, max_scores, UNLIMITED)

    def _get_masks(self, window: int | None, query: Tensor) -> list[Tensor]:
        if (key := (window, query.device)) not in self._masks:
            metadata = self._batch.tree_metadata.to(query.device)
            self._masks[key] = [
                tree_attention.build_tree_mask(metadata, block, window, query.dtype)
                for block in self._blocks
            ]
        return self._masks[key]


class CpuAttentionBackend(TorchAttentionBackend):
    def attend(self, layer: int, query: Tensor, scale: float) -> Tensor:
        from usd.kernels.cpu.attention import attend

        (keys, values), window = self._kv_cache.get_layer(layer), self._kv_cache.spec.windows[layer]
        metadata, slots, ranges = self._batch.tree_metadata, self._batch.slots, self._ranges
        return attend(query[0], keys[0], values[0], metadata, slots, ranges, scale, window)[None]

    @cached_property
    def _ranges(self) -> Tensor:
        return torch.tensor(self._batch.sequence_ranges)


class TritonAttentionBackend(TorchAttentionBackend):
    def __init__(self, kv_cache: KVCache, batch: ForwardBatch) -> None:
        from usd.kernels.triton import attention as triton_attention

        super().__init__(kv_cache, batch)
        self._kernels, table = triton_attention, batch.address_table
        self._table = build_address_table(kv_cache, batch) if table is None else table

    def write_kv(self, layer: int, *states: Tensor) -> None:
        unbatched, buffers = [state[0] for state in states], self._kv_cache.get_layer(layer)
        self._kernels.write_kv(unbatched, buffers, self._batch.tree_metadata, self._table, layer)

    def attend(self, layer: int, query: Tensor, scale: float) -> Tensor:
        buffers, window = self._kv_cache.get_layer(layer), self._kv_cache.spec.windows[layer]
        metadata, table = self._batch.tree_metadata, self._table
        return self._kernels.attend(query[0], buffers, metadata, table, layer, scale, window)[None]


def build_address_table(kv_cache: KVCache, batch: ForwardBatch) -> Tensor:
    """Return the table through which Triton kernels find `batch.slots` and the KV buffers."""
    from usd.kernels.triton import attention as triton_attention

    table = triton_attention.build_address_table(batch.slots, kv_cache.buffers)
    return copy_to_device(table, batch.slots.device)


def get_backend_disabled_reason(
    kernel: type[TorchAttentionBackend], layer: KVCacheSpec, heads: int, fields: int
) -> str | None:
    """Return why `kernel` fails for this layer shape, or None. A model's self-test is too short."""
    dtype, cpu = layer.tensor_specs[0].dtype, torch.device("cpu")

    def compare_with_reference() -> None:
        fp32 = tuple(replace(spec, dtype=torch.float32, device=cpu) for spec in layer.tensor_specs)
        actual = compute_output(kernel, layer)
        expected = compute_output(TorchAttentionBackend, replace(layer, tensor_specs=fp32))
        tolerance = 1e-3 + 4 * torch.finfo(dtype).eps
        if not ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all():
            raise NumericalMismatchError("its results differ from the reference's")

    @torch.autocast("cpu", enabled=False)
    def compute_output(backend_class: type[TorchAttentionBackend], spec: KVCacheSpec) -> Tensor:
        generator, key_spec = torch.Generator().manual_seed(0), spec.tensor_specs[0]

        def draw_states(*shape: int) -> Tensor:  # Rounded to `dtype` for the reference too.
            states = torch.randn((1, *shape), generator=generator, device="cpu").to(dtype)
            return copy_to_device(states, key_spec.device, key_spec.dtype)

        kv_cache, batch = KVCache(spec), _make_self_test_batch(fields, key_spec.device)
        kv_cache.reserve_slots(len(batch.slots))
        shapes = [(states.head_count, states.head_dim) for states in spec.tensor_specs]
        for buffer, (kv_heads, dim) in zip(kv_cache.buffers, shapes, strict=True):
            buffer.copy_(draw_states(kv_heads, kv_cache.size, dim))
        backend, token_count = backend_class(kv_cache, batch), len(batch.input_ids)
        backend.write_kv(0, *(draw_states(kv_heads, token_count, dim) for kv_heads, dim in shapes))
        query = draw_states(heads, token_count, key_spec.head_dim)
        return backend.attend(0, query, key_spec.head_dim**-0.5).float().cpu()

    return validate_kernel("the attention kernel", (layer, heads, fields), compare_with_reference)


def _make_self_test_batch(field_count: int, device: torch.device) -> ForwardBatch:
    """Return, in shuffled slots, a 3-token sequence and the end of a long one with a draft tree."""
    end, width = 3 + SELF_TEST_LENGTH, max(field_count, tree_attention.PATH + 2)
    rows = [[0, kv_index + 1, 0, kv_index] for kv_index in range(3)]
    rows += [[3, kv_index + 1, 0, kv_index] for kv_index in range(end - 18, end)]
    rows += [[3, end, 1, end], [3, end, 1, end + 1], [3, end, 2, end + 1, end + 2]]
    metadata = copy_to_device([row + row[-1:] * (width - len(row)) for row in rows], device)
    slots = torch.randperm(end + 3, generator=torch.Generator().manual_seed(0), device="cpu")
    ranges = [SequenceRange(0, 3, 0, 3), SequenceRange(3, len(rows), 3, end + 3)]
    unused = metadata[:, 0]  # Attention reads neither `input_ids` nor `logits_indices`.
    return ForwardBatch(unused, metadata, copy_to_device(slots, device), unused, ranges)
