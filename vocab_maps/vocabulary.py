"""A tokenizer's vocabulary as a table of byte strings."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vocab_maps.backend import TokenizerBackend, UnsupportedTokenizerError
from vocab_maps.cache import TokenizerCache


class Vocabulary:
    """The bytes of every token, and text encoders. Instances are shared: don't mutate them.

    `token_bytes[id]` is what the token adds in the middle of a text. It is None for control
    tokens, for the unknown token and for unused ids.
    """

    def __init__(self, backend: TokenizerBackend) -> None:
        # transformers builds such a tokenizer, silently, from a directory without tokenizer files.
        if not any(data and data.strip() for data in backend.token_bytes):
            raise UnsupportedTokenizerError("it has no text tokens; are its files missing?")
        self.backend = backend
        self.family = backend.family
        self.space_sign = backend.space_sign
        self.spellings = backend.spellings
        self.token_bytes = backend.token_bytes
        self.eos_id = backend.eos_id
        self.bos_id = backend.bos_id

    @staticmethod
    def from_tokenizer(tokenizer: Any) -> "Vocabulary":
        """Return the vocabulary of a transformers, `tokenizers` or SentencePiece tokenizer.

        Equal tokenizers give the same object. Raises `UnsupportedTokenizerError` for others.
        """
        return _CACHE.get(tokenizer)

    def __len__(self) -> int:
        return len(self.token_bytes)

    def __repr__(self) -> str:
        return f"<Vocabulary: {self.family}, {len(self):,} ids>"

    def encode(self, text: str) -> list[int]:
        """Encode a whole text as the tokenizer does, with no BOS or EOS added."""
        return self.backend.encode(text)

    def encode_continuations(self, continuations: Sequence[bytes]) -> list[list[int]]:
        """Return the ids of each continuation, as encoded in mid-text after a fixed prefix.

        Nothing is normalized and no control id is returned: the ids decode to exactly the given
        bytes, or to the longest prefix of them that this vocabulary can encode.
        """
        candidates = self.backend.encode_continuations(list(map(_decode_prefix, continuations)))
        pairs = zip(continuations, candidates, strict=True)
        return [self._encode_bytes(data, candidate_ids) for data, candidate_ids in pairs]

    def extensions(self, token_id: int) -> np.ndarray:
        """Return the ids of all longer tokens that start with the bytes of `token_id`."""
        prefix = self.token_bytes[token_id] if 0 <= token_id < len(self) else None
        if not prefix:
            return np.empty(0, dtype=np.int64)
        tokens, ids = self._sorted_tokens
        first = bisect_right(tokens, prefix)
        end = bisect_left(tokens, True, first, key=lambda token: not token.startswith(prefix))
        return ids[first:end]

    @cached_property
    def ids_by_bytes(self) -> dict[bytes, int]:
        """The id for each token's bytes. Where ids share them, the one that the encoder emits."""
        table = {data: token_id for token_id, data in enumerate(self.token_bytes) if data}
        tokens = enumerate(self.token_bytes)
        duplicates = [(index, data) for index, data in tokens if data and table[data] != index]
        texts = [_decode_prefix(data) for _, data in duplicates]
        emitted = self.backend.encode_continuations(texts)
        for (token_id, data), ids in zip(duplicates, emitted, strict=True):
            if ids == [token_id]:
                table[data] = token_id
        return table

    @cached_property
    def max_token_length(self) -> int:
        """The length of the longest text token, in characters of its token string."""
        return max(len(self.spellings[token_id] or "") for token_id in self.ids_by_bytes.values())

    @cached_property
    def _sorted_tokens(self) -> tuple[list[bytes], np.ndarray]:
        tokens = {token_id: data for token_id, data in enumerate(self.token_bytes) if data}
        order = sorted(tokens, key=tokens.__getitem__)
        return [tokens[token_id] for token_id in order], np.array(order, dtype=np.int64)

    @cached_property
    def _max_token_bytes(self) -> int:
        return max(map(len, self.ids_by_bytes), default=0)

    def _encode_bytes(self, data: bytes, candidate_ids: list[int]) -> list[int]:
        """Return ids for `data`: `candidate_ids` while they match it, else the longest match."""
        ids: list[int] = []
        position = 0
        while True:
            last_start = position
            for token_id in candidate_ids:
                piece = self.token_bytes[token_id]
                if not piece or not data.startswith(piece, position):
                    break
                ids.append(token_id)
                last_start, position = position, position + len(piece)
            if position == len(data):
                return ids
            # The encoder's input ended before the invalid UTF-8, so its last token may be too
            # short: a space and a partial character are often one token.
            match = self._find_longest_match(data, last_start)
            if last_start < position < last_start + len(match):
                ids.pop()
                position = last_start
            elif not (match := self._find_longest_match(data, position)):
                return ids
            ids.append(self.ids_by_bytes[match])
            position += len(match)
            suffix = _decode_prefix(data[position:])
            candidate_ids = self.backend.encode_continuations([suffix])[0] if suffix else []

    def _find_longest_match(self, data: bytes, start: int) -> bytes:
        match = data[start : start + self._max_token_bytes]
        while match and match not in self.ids_by_bytes:
            match = match[:-1]
        return match


def _decode_prefix(data: bytes) -> str:
    """Return the longest prefix of `data` that is valid UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        return data[: error.start].decode()


_CACHE = TokenizerCache(Vocabulary)
