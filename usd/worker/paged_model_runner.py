"""Builds packed batches from sequences and their draft trees, and manages their KV cache slots.

An engine step is `begin_step`, `add_tokens` for each sequence, `score_trees`, and `commit_tokens`
for each that grew. Callers pass whole sequences: the runner finds their cached prefixes.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from usd.core.draft_tree import MAX_DEPTH, DraftTree
from usd.core.platform import copy_to_device
from usd.core.process_group import ProcessGroup
from usd.core.rng import derive_key
from usd.kernels.tree_attention import DEPTH, PATH, PREFIX_END, START, SequenceRange, merge_ranges
from usd.kv_cache.kv_tensors import KVCache
from usd.kv_cache.prefix_cache import BlockTable, PrefixCache
from usd.kv_cache.segments import CacheTags
from usd.layers.attention import ForwardBatch
from usd.models.length_limits import UNLIMITED
from usd.worker.graphs.cuda_graph_runner import CudaGraphRunner
from usd.worker.packed_forward import PackedForward

METADATA_WIDTH = PATH + MAX_DEPTH + 1  # A drafter may attach a whole draft to one extra node.
# Prefill tokens per pass. A CPU gains nothing from more, and other requests wait for the pass.
# A GPU, or a model with offloaded weights, is faster with many.
SMALL_CHUNK, LARGE_CHUNK = 256, 4096
_Sequences = Mapping[BlockTable, list[int]]


@dataclass
class _StepInput:
    slots: np.ndarray  # Of the sequence, and then of its tree's nodes.
    token_ids: list[int]  # The suffix of the sequence that this step computes.
    tree: DraftTree = field(default_factory=DraftTree)
    node_slots: list[int] = field(default_factory=list)


class _BatchItem(NamedTuple):
    """One sequence's share of a `ForwardBatch`, with KV indices that start at 0."""

    input_ids: Any  # An array, or a tensor that is already on the device. So is `tree_metadata`.
    tree_metadata: Any
    slots: np.ndarray
    logits_to_keep: int


class PagedModelRunner:
    def __init__(
        self,
        forward: PackedForward,
        capacity: int = UNLIMITED,
        retained_capacity: int = 0,
        graphs: CudaGraphRunner | None = None,
        prefix_caching: bool = True,
    ) -> None:
        self._forward, self._graphs = forward, graphs
        self._capacity, self._retained_capacity = capacity, retained_capacity
        # With a trie root of its own, no sequence matches another's prefix.
        self._unique_roots = None if prefix_caching else itertools.count(-1, -1)
        on_cpu = all(weight.is_cpu for weight in forward.model.parameters())
        self.chunk_size = SMALL_CHUNK if on_cpu else LARGE_CHUNK
        self.clear()

    def clear(self) -> None:
        """Drop all sequences, and free the KV cache."""
        self.prefix_cache = PrefixCache(self._capacity, self._retained_capacity)
        self.kv_cache = KVCache(self._forward.kv_cache_spec)
        self._step_inputs: dict[BlockTable, _StepInput] = {}
        self._speculative_slots: set[int] = set()  # Written in this step, but not in the trie.
        self._tree_metadata = torch.empty(0)  # [sequences, 1 + nodes, METADATA_WIDTH]
        self._is_consistent = True  # False while the trie may hold slots without KV.

    def create_block_table(
        self, salt: str | None = None, tags: CacheTags | None = None
    ) -> BlockTable:
        """Return a table that shares slots only under the same `salt`, as far as `tags` match."""
        if self._unique_roots:
            return BlockTable(next(self._unique_roots))
        return BlockTable(-1 if salt is None else -2 - derive_key(salt) % (1 << 62), tags or {})

    def begin_step(self) -> None:
        if not self._is_consistent:  # An error or an interrupt aborted the last step.
            self.clear()
        self._is_consistent = False
        self.prefix_cache.release_slots(list(self._speculative_slots))
        self._step_inputs, self._speculative_slots = {}, set()
        self.prefix_cache.begin_step()
        self._is_consistent = True

    def add_tokens(self, table: BlockTable, token_ids: list[int], max_count: int) -> int:
        """Add up to `max_count` uncomputed `token_ids` to this step, and return their number.

        They enter the trie at once, so that later sequences of the pass share them. The last token
        counts as uncomputed even if it is cached, since its logits are needed.
        """
        self._is_consistent, cache = False, self.prefix_cache
        cache.match_prefix(table, token_ids)
        cache.pin_slots(table.slots)
        start = len(table.token_ids)
        if start == len(token_ids):  # Other sequences read the last slot, so another is written.
            new_ids, slots = token_ids[-1:], np.append(table.slots[:-1], self._allocate_slots(1))
        else:
            cache.ensure_free_slots(len(token_ids) - start)  # For all chunks, so it grows once.
            new_ids = token_ids[start : start + max_count]
            cache.insert_tokens(table, new_ids, cache.allocate_slots(len(new_ids)))
            slots = table.slots
        self._step_inputs[table] = _StepInput(slots, new_ids)
        table.computed_token_count += len(new_ids)
        return len(new_ids)

    @torch.inference_mode()
    def score_trees(self, trees: Mapping[BlockTable, DraftTree]) -> dict[BlockTable, Tensor]:
        """Run the pass. Return logits [1 + nodes, vocabulary], root first, for each of `trees`."""
        items, counts = [], {}
        for table, state in self._step_inputs.items():
            if table in trees:
                state.tree, state.node_slots = trees[table], self._allocate_slots(len(trees[table]))
                counts[table] = 1 + len(state.tree)
            metadata = _build_tree_metadata(len(state.slots), len(state.token_ids), state.tree)
            state.slots = np.concatenate([state.slots, np.array(state.node_slots, dtype=np.int64)])
            input_ids = np.array([*state.token_ids, *state.tree.tokens])
            items.append(_BatchItem(input_ids, metadata, state.slots, counts.get(table, 0)))
        logits = self._run_forward(items, lambda arrays: self._to_device(np.concatenate(arrays)))
        self._is_consistent = True
        return dict(zip(counts, logits.split(list(counts.values())), strict=True)) if counts else {}

    def commit_tokens(self, table: BlockTable, token_ids: list[int]) -> None:
        """Move the scored tree nodes that `token_ids` has accepted into the prefix cache."""
        if state := self._step_inputs.pop(table, None):
            self._is_consistent = False
            path = state.tree.match_path(token_ids[len(table.token_ids) :])
            accepted_ids = [state.tree.tokens[node] for node in path]
            slots = [state.node_slots[node] for node in path]
            self._speculative_slots.difference_update(slots)
            self.prefix_cache.insert_tokens(table, accepted_ids, slots)
            self._is_consistent = True

    def set_cache_tags(self, table: BlockTable, tags: CacheTags) -> None:
        """Set the `tags` under which others can match a sequence that finished in this step."""
        if not self._unique_roots:
            self._is_consistent = False
            self.prefix_cache.update_tags(table, tags)
            self._is_consistent = True

    def evict_non_finite(self, group: ProcessGroup) -> None:
        """Evict each slot that holds NaN or infinity on any rank. Call it between engine steps.

        Attention multiplies masked values by zero, so one such value spreads to all tokens that
        share an attention call with it, in other sequences and at earlier positions too.
        """
        if self._is_consistent:  # Otherwise `begin_step` clears the cache.
            self._is_consistent, self._step_inputs = False, {}
            slots = set[int]().union(*group.all_gather(self.kv_cache.find_non_finite_slots()))
            self.prefix_cache.evict_subtrees(list(slots))
            self._is_consistent = True

    def execute_model(self, sequences: _Sequences, trees: Sequence[DraftTree]) -> list[Tensor]:
        """Return the logits of `trees`, from a whole step with chunked prefill and no commits."""
        self.begin_step()
        prefixes = {table: token_ids[:-1] for table, token_ids in sequences.items()}
        self.prefill(prefixes, max_uncomputed=self.chunk_size - 1)
        for table, token_ids in sequences.items():
            self.add_tokens(table, token_ids, len(token_ids))
        return list(self.score_trees(dict(zip(sequences, trees, strict=True))).values())

    def prefill(self, sequences: _Sequences, max_uncomputed: int = 0) -> None:
        """Compute and pin the KV of `sequences`, until at most `max_uncomputed` tokens remain."""
        while True:
            uncomputed_count = 0
            for table, token_ids in sequences.items():
                self.prefix_cache.match_prefix(table, token_ids)
                self.prefix_cache.pin_slots(table.slots)
                uncomputed_count += len(token_ids) - len(table.token_ids)
            if uncomputed_count <= max_uncomputed:
                return
            budget = self.chunk_size
            for table, token_ids in sequences.items():
                if budget and self.prefix_cache.match_prefix(table, token_ids):
                    budget -= self.add_tokens(table, token_ids, budget)
            self.score_trees({})
            self._step_inputs = {}

    @torch.inference_mode()
    def expand_trees(self, token_ids: Tensor, parents: Tensor) -> Tensor:
        """Add [sequences, width] nodes to the trees of `execute_model`, and return their logits.

        The trees must be of one size. The arguments may stay on the device, so a drafter needs no
        host sync between draft steps.
        """
        self._is_consistent = False
        states, width = list(self._step_inputs.values()), token_ids.shape[1]
        if all(len(state.node_slots) == len(state.tree) for state in states):  # The first level.
            trees = [(len(state.slots) - len(state.tree), state.tree) for state in states]
            arrays = [_build_tree_metadata(length, 1, tree) for length, tree in trees]
            self._tree_metadata = self._to_device(np.stack(arrays))
        parent_indices = (parents + 1)[..., None].expand(-1, -1, METADATA_WIDTH)
        inherited = self._tree_metadata.gather(1, parent_indices)
        kv_lengths = self._to_device(np.array([len(state.slots) for state in states]))
        kv_indices = kv_lengths[:, None] + torch.arange(width, device=kv_lengths.device)
        # A child attends to what its parent does, and then to itself.
        fields = torch.arange(METADATA_WIDTH, device=kv_lengths.device)
        is_past_parent = fields >= PATH + inherited[..., DEPTH, None]
        metadata = torch.where(is_past_parent, kv_indices[..., None], inherited)
        metadata[..., DEPTH] += 1
        self._tree_metadata = torch.cat([self._tree_metadata, metadata], dim=1)
        items = []
        for state, row_ids, row_metadata in zip(states, token_ids, metadata, strict=True):
            slots = self._allocate_slots(width)
            state.node_slots, state.slots = state.node_slots + slots, np.append(state.slots, slots)
            items.append(_BatchItem(row_ids, row_metadata, state.slots, logits_to_keep=width))
        logits = self._run_forward(items, torch.cat)
        self._is_consistent = True
        return logits.view(len(states), width, -1)

    def gather_kv(self, table: BlockTable) -> list[Tensor]:
        """Return a [1, heads, tokens, head_dim] copy of a sequence's part of each KV buffer."""
        buffers = self.kv_cache.buffers
        return [kv.index_select(2, copy_to_device(table.slots, kv.device)) for kv in buffers]

    def _allocate_slots(self, count: int) -> list[int]:
        slots = self.prefix_cache.allocate_slots(count) if count else []
        self._speculative_slots.update(slots)
        return slots

    def _run_forward(self, items: list[_BatchItem], concat: Callable[[Any], Tensor]) -> Tensor:
        """Return the logits of `items`, from as many passes as `max_kv_length` requires."""
        size, graphs = self.prefix_cache.size, self._graphs
        slot_count = graphs.get_reserved_slot_count(size, self._capacity) if graphs else size
        self.kv_cache.reserve_slots(slot_count)
        outputs, ranges = [], _get_ranges(items)
        for merged in merge_ranges(ranges, UNLIMITED, self._forward.max_kv_length):
            pairs = zip(items, ranges, strict=True)
            group = [item for item, own in pairs if merged.kv_start <= own.kv_start < merged.kv_end]
            logits = (graphs or self._forward)(self.kv_cache, self._build_batch(group, concat))
            outputs.append(logits[: sum(item.logits_to_keep for item in group)])
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _build_batch(self, items: list[_BatchItem], concat: Callable[..., Tensor]) -> ForwardBatch:
        ranges, metadata = _get_ranges(items), concat([item.tree_metadata for item in items])
        if len(items) > 1:
            kv_starts = [sequence_range.kv_start for sequence_range in ranges]
            offsets = self._to_device(np.repeat(kv_starts, [len(item.input_ids) for item in items]))
            metadata[:, :DEPTH] += offsets[:, None]
            metadata[:, PATH:] += offsets[:, None]
        logits_indices: list[int] = []
        for item, (_, query_end, _, _) in zip(items, ranges, strict=True):
            logits_indices += range(query_end - item.logits_to_keep, query_end)
        slots = self._to_device(np.concatenate([item.slots for item in items]))
        input_ids = concat([item.input_ids for item in items])
        indices = self._to_device(np.array(logits_indices or [0]))
        return ForwardBatch(input_ids, metadata, slots, indices, sequence_ranges=ranges)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return copy_to_device(array, self._forward.device)


def _get_ranges(items: list[_BatchItem]) -> list[SequenceRange]:
    ranges, query_start, kv_start = [], 0, 0
    for item in items:
        query_end, kv_end = query_start + len(item.input_ids), kv_start + len(item.slots)
        ranges.append(SequenceRange(query_start, query_end, kv_start, kv_end))
        query_start, kv_start = query_end, kv_end
    return ranges


def _build_tree_metadata(length: int, token_count: int, tree: DraftTree) -> np.ndarray:
    """Return a row for each of the last `token_count` of `length` tokens, then for each node."""
    kv_indices = np.arange(length - token_count, length + len(tree))
    rows = np.repeat(kv_indices[:, None], METADATA_WIDTH, axis=1)
    rows[:, START], rows[:, PREFIX_END], rows[:, DEPTH] = 0, np.minimum(kv_indices + 1, length), 0
    for row, path in zip(rows[token_count:], tree.paths, strict=True):
        row[DEPTH], row[PATH : PATH + len(path)] = len(path), [length + node for node in path]
    return rows
