"""The prefix cache, which allocates KV cache slots. The tensors are in `kv_tensors.py`.

The slots form a trie: each holds one token, and is a child of the previous token's slot. So
sequences with a common prefix share its slots, and no entry ever moves. No sequence owns a slot.
A step pins the slots that it uses. Any other slot can be evicted, least recently used first.
"""

import heapq
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from usd.kv_cache.segments import CacheTags
from usd.kv_cache.sequences import count_common_prefix

NO_PARENT = np.iinfo(np.int64).min  # Marks a slot that is not in the trie.
SLOT_ALIGNMENT = 256
MAX_IDLE_STEPS = 8  # A live sequence counts as running for this long after it was extended.


@dataclass(eq=False)
class BlockTable:
    """A sequence's slots as of its last lookup, which saves a trie traversal from the root."""

    root: int = -1  # Negative. Sequences share slots only under the same root.
    tags: CacheTags = field(default_factory=dict)  # Added to the token ids in the trie's keys.
    token_ids: list[int] = field(default_factory=list)
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    epoch: object = None  # The prefix cache's epoch at the last lookup.
    computed_token_count: int = 0  # Tokens that forward passes have computed, excluding drafts.

    @property
    def last_slot(self) -> int:
        return int(self.slots[-1]) if self.token_ids else self.root

    def extend(self, token_ids: list[int], slots: list[int]) -> None:
        if token_ids:
            self.token_ids += token_ids
            self.slots = np.concatenate([self.slots, slots])


class PrefixCache:
    """Grows to `capacity` for running sequences, but only to `retained_capacity` for others.

    The caller must stay within `available_slots`. Otherwise the cache grows past `capacity`.
    """

    def __init__(self, capacity: int, retained_capacity: int) -> None:
        self.capacity, self._retained_capacity = capacity, retained_capacity
        self.parents, self.keys, self._depths, self._last_used = np.empty((4, 0), dtype=np.int64)
        self.children: dict[tuple[int, int], int] = {}  # By parent slot and `token_id + tag`.
        self.free_slots: list[int] = []  # A min-heap, so that a sequence's slots are adjacent.
        self._step = 0  # A slot is pinned if its `_last_used` equals this.
        self.available_slots = capacity  # How many more slots this step may pin.
        self._epoch = object()  # Replaced after each eviction.
        self._extension_steps = WeakKeyDictionary[BlockTable, int]()

    @property
    def size(self) -> int:
        return len(self.parents)

    def begin_step(self) -> None:
        self._step, self.available_slots = self._step + 1, self.capacity

    def match_prefix(self, table: BlockTable, token_ids: list[int]) -> int:
        """Set `table` to the longest cached prefix of `token_ids`.

        Return the number of slots that `token_ids` needs beyond those already pinned in this step.
        """
        start = count_common_prefix(table.token_ids, token_ids) if table.epoch is self._epoch else 0
        del table.token_ids[start:]
        table.slots, table.epoch = table.slots[:start], self._epoch
        slots, slot = [], table.last_slot
        for position in range(start, len(token_ids)):
            key = token_ids[position] + table.tags.get(position, 0)
            if (child := self.children.get((slot, key))) is None:
                break
            slots.append(slot := child)
        table.extend(token_ids[start : start + len(slots)], slots)
        return len(token_ids) - int(np.count_nonzero(self._last_used[table.slots] == self._step))

    def pin_slots(self, slots: np.ndarray | list[int]) -> None:
        """Protect `slots` from eviction in this step. A pinned slot's parent must be pinned too."""
        self.available_slots -= int(np.count_nonzero(self._last_used[slots] != self._step))
        self._last_used[slots] = self._step

    def allocate_slots(self, count: int) -> list[int]:
        """Return `count` pinned slots. Pass each to `insert_tokens` or to `release_slots`."""
        self.ensure_free_slots(count)
        slots = [heapq.heappop(self.free_slots) for _ in range(count)]
        self.pin_slots(slots)
        return slots

    def release_slots(self, slots: list[int]) -> None:
        self._last_used[slots] = -1
        for slot in slots:
            heapq.heappush(self.free_slots, slot)

    def insert_tokens(self, table: BlockTable, token_ids: list[int], slots: list[int]) -> None:
        """Append `token_ids` to `table` and the trie. An already cached token keeps its slot."""
        path, parent, start = [], table.last_slot, len(table.token_ids)
        for depth, (token_id, slot) in enumerate(zip(token_ids, slots, strict=True), start):
            key = token_id + table.tags.get(depth, 0)
            child = self.children.setdefault((parent, key), slot)
            if child == slot:
                self.parents[slot], self.keys[slot], self._depths[slot] = parent, key, depth
            else:
                self.release_slots([slot])
            path.append(parent := child)
        self.pin_slots(path)
        table.extend(token_ids, path)
        self._extension_steps[table] = self._step

    def update_tags(self, table: BlockTable, tags: CacheTags) -> None:
        """Rekey the slots of `table`, which no other sequence may use, with `tags`."""
        for index in {index for index, _ in table.tags.items() ^ tags.items()}:
            if index < len(table.token_ids):
                slot, key = int(table.slots[index]), table.token_ids[index] + tags.get(index, 0)
                parent = int(self.parents[slot])
                if self.children.setdefault((parent, key), slot) == slot:  # Else it is cached.
                    del self.children[parent, int(self.keys[slot])]
                    self.keys[slot] = key

    def evict_subtrees(self, slots: list[int]) -> None:
        """Evict those of `slots` that are in the trie, and their descendants, between steps."""
        in_trie, evicted = np.flatnonzero(self.parents != NO_PARENT), set(slots)
        for slot in in_trie[np.argsort(self._depths[in_trie])].tolist():
            if int(self.parents[slot]) in evicted:
                evicted.add(slot)
        self._evict_slots(np.intersect1d(in_trie, np.array(list(evicted), dtype=np.int64)))

    def ensure_free_slots(self, count: int) -> None:
        if (deficit := count - len(self.free_slots)) <= 0:
            return
        oldest_step = self._step
        if self.size + deficit <= self.capacity:  # Else prefills in turn would evict each other.
            steps = (oldest_step, *self._extension_steps.values())
            oldest_step = min(step for step in steps if step >= self._step - MAX_IDLE_STEPS)
        unpinned = np.flatnonzero((self.parents != NO_PARENT) & (self._last_used < oldest_step))
        if len(unpinned) and self.size < self._retained_capacity:
            self._grow_to(min(self._retained_capacity, self._get_next_size(deficit)))
        if (deficit := count - len(self.free_slots)) > 0:
            # Evict in bulk, since an eviction invalidates all block tables. Leaves go first.
            order = np.lexsort((-self._depths[unpinned], self._last_used[unpinned]))
            self._evict_slots(unpinned[order[: max(deficit, self.size // 32)]])
        if (deficit := count - len(self.free_slots)) > 0:
            size = self._get_next_size(deficit)
            self._grow_to(size if self.size + deficit > self.capacity else min(size, self.capacity))

    def _get_next_size(self, deficit: int) -> int:
        """Growth by 1/4 keeps the copying linear. A long prompt gets 1/16 extra for its output."""
        size = max((self.size + deficit) * 17 // 16, self.size * 5 // 4)
        return -(-size // SLOT_ALIGNMENT) * SLOT_ALIGNMENT

    def _evict_slots(self, slots: np.ndarray) -> None:
        if len(slots):
            for edge in zip(self.parents[slots].tolist(), self.keys[slots].tolist(), strict=True):
                del self.children[edge]
            self.parents[slots], self._epoch = NO_PARENT, object()
            self.release_slots(slots.tolist())

    def _grow_to(self, size: int) -> None:
        padding = (0, size - self.size)
        self.free_slots += range(self.size, size)  # They are the largest, so it remains a heap.
        self.parents = np.pad(self.parents, padding, constant_values=NO_PARENT)
        self.keys = np.pad(self.keys, padding, constant_values=-1)
        self._depths = np.pad(self._depths, padding, constant_values=-1)
        self._last_used = np.pad(self._last_used, padding, constant_values=-1)
