"""Mappings between the token ids of two vocabularies."""

import threading
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from vocab_maps.cache import CACHE_SIZE
from vocab_maps.vocabulary import Vocabulary

UNMAPPED = -1


@dataclass(frozen=True)
class Overlap:
    """The number of tokens in each vocabulary that have a byte-equal token in the other."""

    draft_shared: int
    draft_total: int
    target_shared: int
    target_total: int

    @property
    def draft_fraction(self) -> float:
        return self.draft_shared / max(self.draft_total, 1)

    @property
    def target_fraction(self) -> float:
        return self.target_shared / max(self.target_total, 1)


class Translator:
    """Maps tokens with equal bytes, and control tokens with the same role, to each other.

    The arrays are int64 with -1 for unmapped ids. They are shared between callers: don't mutate.
    """

    def __init__(self, draft: Vocabulary, target: Vocabulary) -> None:
        self.draft = draft
        self.target = target
        has_equal_strings = draft.spellings == target.spellings  # Control tokens have no bytes.
        self.identical = has_equal_strings and draft.token_bytes == target.token_bytes
        self.draft_to_target = _map_ids(draft, target, self.identical)
        self.target_to_draft = _map_ids(target, draft, self.identical)

    @property
    def first_target_token(self) -> np.ndarray:
        """For each draft id, its mapped id, or else the first target id that encodes its bytes."""
        return self._target_encodings[0]

    @property
    def target_token_count(self) -> np.ndarray:
        """For each draft id, the number of target tokens for its bytes; 0 if unencodable."""
        return self._target_encodings[1]

    def suppression_mask(self, logit_count: int | None = None) -> np.ndarray:
        """Return True for each drafter logit without a target token, including padding rows."""
        size = len(self.draft) if logit_count is None else logit_count
        return self._get_target_ids(size) == UNMAPPED

    def project(self, probabilities: np.ndarray, logit_count: int | None = None) -> np.ndarray:
        """Return [..., logit_count] over target ids, for `probabilities` over draft ids.

        Ids that share a target token are summed. The mass of suppressed ids is dropped, and the
        result is not renormalized.
        """
        probabilities = np.asarray(probabilities)
        size = len(self.target) if logit_count is None else logit_count
        targets = self._get_target_ids(probabilities.shape[-1])
        kept = np.flatnonzero((targets != UNMAPPED) & (targets < size))
        projected = np.zeros((*probabilities.shape[:-1], size), dtype=probabilities.dtype)
        for row in np.ndindex(probabilities.shape[:-1]):
            projected[row] = np.bincount(targets[kept], probabilities[row][kept], minlength=size)
        return projected

    def overlap(self, text: str | None = None) -> Overlap:
        """Return the overlap of the vocabularies' text tokens, or of the tokens of `text`."""
        return Overlap(
            *_count_shared(self.draft, self.target, text),
            *_count_shared(self.target, self.draft, text),
        )

    def _get_target_ids(self, logit_count: int) -> np.ndarray:
        target_ids = self.draft_to_target[:logit_count]
        return np.pad(target_ids, (0, logit_count - len(target_ids)), constant_values=UNMAPPED)

    @cached_property
    def _target_encodings(self) -> tuple[np.ndarray, np.ndarray]:
        first_ids = self.draft_to_target.copy()
        counts = (first_ids != UNMAPPED).astype(np.int64)
        unmapped = np.flatnonzero(first_ids == UNMAPPED).tolist()
        texts = [self.draft.token_bytes[draft_id] or b"" for draft_id in unmapped]
        encodings = self.target.encode_continuations(texts)
        for draft_id, data, ids in zip(unmapped, texts, encodings, strict=True):
            if ids and sum(len(self.target.token_bytes[i] or b"") for i in ids) == len(data):
                first_ids[draft_id], counts[draft_id] = ids[0], len(ids)
        return first_ids, counts


def _map_ids(source: Vocabulary, destination: Vocabulary, identical: bool) -> np.ndarray:
    if identical:
        ids = [UNMAPPED if token is None else i for i, token in enumerate(source.spellings)]
    else:
        table = destination.ids_by_bytes
        ids = [table.get(data, UNMAPPED) if data else UNMAPPED for data in source.token_bytes]
    # Where one token is both BOS and EOS, as in GPT-2, a generated one means EOS.
    bos_ids = [side.bos_id for side in (source, destination) if side.bos_id != side.eos_id]
    for pair in (bos_ids, [source.eos_id, destination.eos_id]):
        match pair:
            case [int(source_id), int(destination_id)]:
                ids[source_id] = destination_id
    return np.array(ids, dtype=np.int64)


def _count_shared(side: Vocabulary, other: Vocabulary, text: str | None) -> tuple[int, int]:
    if text is None:
        tokens: list[bytes | None] = [data for data in side.token_bytes if data]
    else:
        tokens = [side.token_bytes[token_id] for token_id in side.encode(text)]
    return sum(data in other.ids_by_bytes for data in tokens), len(tokens)


_get_cached_translator = lru_cache(maxsize=CACHE_SIZE)(Translator)
_lock = threading.Lock()  # lru_cache alone lets two threads build the same entry.


def get_translator(draft_tokenizer: Any, target_tokenizer: Any) -> Translator:
    """Return the translator between two tokenizers. Equal pairs of tokenizers share one."""
    draft = Vocabulary.from_tokenizer(draft_tokenizer)
    target = Vocabulary.from_tokenizer(target_tokenizer)
    with _lock:
        return _get_cached_translator(draft, target)
