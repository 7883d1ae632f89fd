"""Draft-to-target id tables on the drafter's device, and the retokenization of draft paths."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from usd.core.platform import copy_to_device
from usd.spec_decode.draft_model.context import ids_to_bytes, split_trailing_newlines
from vocab_maps import Translator

DraftPath = tuple[tuple[int, ...], int]  # Draft ids, and how many leading bytes to skip.
MAX_CACHED_PATHS = 1 << 14  # Short paths recur often.


class VocabMapping:
    """Without a `translator` the two vocabularies are equal, except for their sizes."""

    def __init__(
        self,
        translator: Translator | None,
        draft_vocab_size: int,
        target_vocab_size: int,
        device: torch.device,
    ) -> None:
        self.translator, self.target_vocab_size, self.device = translator, target_vocab_size, device
        if translator is None:
            mapped = first = np.arange(draft_vocab_size)
            counts = np.ones(draft_vocab_size, dtype=np.int64)
        else:
            mapped, first = translator.draft_to_target, translator.first_target_token
            counts = translator.target_token_count
        mapped, first = (np.where(ids < target_vocab_size, ids, -1) for ids in (mapped, first))
        tables = [_resize_table(table, draft_vocab_size) for table in (mapped, first, counts)]
        self._mapped_ids, self._first_ids, self._counts = tables  # On the host.
        self.draft_to_target = self.to_device(self._mapped_ids)
        self.first_target_id = self.to_device(self._first_ids)
        self.target_token_count = self.to_device(self._counts)
        self.untranslatable_mask = self.first_target_id < 0
        self.unmapped_mask = self.draft_to_target < 0
        self._path_cache: dict[DraftPath, list[int]] = {}

    def to_device(self, array: Any) -> torch.Tensor:
        return copy_to_device(array, self.device)

    def find_completions(self, draft_id: int) -> np.ndarray:
        """Return the extensions of `draft_id` with the same first target token, and more tokens."""
        if self.translator is None or draft_id >= len(self._first_ids):
            return np.empty(0, dtype=np.int64)
        ids = self.translator.draft.extensions(draft_id)
        ids = ids[ids < len(self._first_ids)]
        has_same_start = self._first_ids[ids] == self._first_ids[draft_id]
        return ids[has_same_start & (self._counts[ids] > self._counts[draft_id])]

    def find_suppressed_ids(self, target_id: int) -> list[int]:
        """Return the draft ids that would extend the indentation in `target_id`.

        For a longer indentation, the target would have generated its longer token.
        """
        if self.translator is None:
            return []
        target, ids_by_bytes = self.translator.target, self.translator.draft.ids_by_bytes
        indentation = ids_to_bytes(target.token_bytes, [target_id])
        if len(indentation) < 2 or not (indentation.isspace() and indentation.endswith(b" ")):
            return []
        texts = (ids_to_bytes(target.token_bytes, [id_]) for id_ in target.extensions(target_id))
        ids = (ids_by_bytes.get(text.removeprefix(indentation)) for text in texts)
        return [token for token in ids if token is not None and token < len(self._first_ids)]

    def count_bytes(self, draft_id: int) -> int:
        translator = self.translator
        return len(ids_to_bytes(translator.draft.token_bytes, [draft_id])) if translator else 0

    def retokenize_paths(self, paths: Sequence[DraftPath]) -> list[list[int]]:
        """Return `paths` in target ids. The lists are cached, and must not be modified."""
        if self.translator is None:
            return [list(ids) for ids, _ in paths]
        if len(self._path_cache) > MAX_CACHED_PATHS:
            self._path_cache = {}
        cache, target = self._path_cache, self.translator.target
        token_bytes, texts, eos_ids = self.translator.draft.token_bytes, [], []
        for ids, skipped_bytes in (misses := [path for path in paths if path not in cache]):
            # The only control tokens that get this far end the sequence.
            end = next((i for i, token in enumerate(ids) if token_bytes[token] is None), len(ids))
            texts.append(ids_to_bytes(token_bytes, ids[:end])[skipped_bytes:])
            eos_ids.append([int(self._mapped_ids[token]) for token in ids[end : end + 1]])
        encoded = target.encode_continuations(texts)
        for path, text_ids, eos in zip(misses, encoded, eos_ids, strict=True):
            target_ids = split_trailing_newlines(target, text_ids) + eos
            cache[path] = list(takewhile(lambda id_: 0 <= id_ < self.target_vocab_size, target_ids))
        return [cache[path] for path in paths]


def _resize_table(table: np.ndarray, size: int) -> np.ndarray:
    return np.pad(table[:size], (0, max(0, size - len(table))), constant_values=-1)
