"""A cache with one value per distinct tokenizer. A hit does not read the tokenizer's tables."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from vocab_maps import hf_tokenizers, sentencepiece_backend
from vocab_maps.backend import TokenizerBackend, UnsupportedTokenizerError

CACHE_SIZE = 8
_SPECIAL_TOKEN_ATTRIBUTES = ("all_special_tokens", "eos_token", "bos_token")

type _Entry[Value] = tuple[object, TokenizerBackend, Value]  # The first item is the fingerprint.


class TokenizerCache[Value]:
    """Retains a value while its tokenizer is alive, and the last `CACHE_SIZE` values after that."""

    def __init__(self, build: Callable[[TokenizerBackend], Value]) -> None:
        self._build = build
        self._lock = threading.Lock()
        self._entries: WeakKeyDictionary[Any, _Entry[Value]] = WeakKeyDictionary()
        self._recent_entries: deque[_Entry[Value]] = deque(maxlen=CACHE_SIZE)

    def get(self, tokenizer: Any) -> Value:
        with self._lock:
            try:
                entry = self._entries.get(tokenizer)
            except TypeError:  # Not a tokenizer, such as a model name: `_create_backend` raises.
                entry = None
            if entry is None or entry[0] != _get_fingerprint(tokenizer) or not entry[1].is_valid():
                backend, value = self._find_or_build(_create_backend(tokenizer))
                entry = self._entries[tokenizer] = (_get_fingerprint(tokenizer), backend, value)
                self._recent_entries.append(entry)
            return entry[2]

    def _find_or_build(self, backend: TokenizerBackend) -> tuple[TokenizerBackend, Value]:
        for _, cached_backend, value in [*self._entries.values(), *self._recent_entries]:
            if cached_backend.is_valid() and backend.is_equivalent(cached_backend):
                return cached_backend, value
        return backend, self._build(backend)


def _create_backend(tokenizer: Any) -> TokenizerBackend:
    if (rust_tokenizer := hf_tokenizers.get_rust_tokenizer(tokenizer)) is not None:
        return hf_tokenizers.create_backend(tokenizer, rust_tokenizer)
    if sentencepiece_backend.get_processor(tokenizer) is not None:
        return sentencepiece_backend.create_backend(tokenizer)
    if sentencepiece_backend.is_byte_tokenizer(tokenizer):
        return sentencepiece_backend.create_byte_backend(tokenizer)
    raise UnsupportedTokenizerError(
        f"{type(tokenizer).__name__} has no tokenizers backend, no SentencePiece model and no "
        "token for each byte"
    )


def _get_fingerprint(tokenizer: Any) -> object:
    """Return a cheap summary that changes when the caller modifies `tokenizer`."""
    special_tokens = [getattr(tokenizer, name, None) for name in _SPECIAL_TOKEN_ATTRIBUTES]
    if (rust_tokenizer := hf_tokenizers.get_rust_tokenizer(tokenizer)) is not None:
        return special_tokens, hf_tokenizers.get_fingerprint(tokenizer, rust_tokenizer)
    return special_tokens, sentencepiece_backend.get_fingerprint(tokenizer)
