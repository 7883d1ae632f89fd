"""A JSON schema as a logits processor, which also reports forced and allowed tokens."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from usd.core.platform import copy_to_device
from usd.sampling.structured_output.compiler import compile_matcher, find_exceeded_limit
from usd.sampling.structured_output.output_size import estimate_forced_bytes
from usd.sampling.structured_output.schema_validation import SchemaError, serialize_schema
from vocab_maps import Vocabulary

# The format of `json.dumps`. With flexible whitespace nothing is forced, and output may never end.
_FORMAT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_FORCED_BYTES = 16384  # Each step tokenizes all the text that is forced from there on.
MAX_REQUIRED_BYTES = 1 << 20
MAX_FAILURES = 2  # Keeps many copies that fail in one step from compiling once each.
# For those of llguidance's messages that name only its internals.
_REASONS = {
    "NoExtensionBias": "no JSON text that the vocabulary can encode satisfies it.",
    "schema too large": "it exceeds the limit of 50000 subschemas and intersections of them.",
    "symbols.len() < u16::MAX": "its grammar exceeds the limit of 65525 symbols.",
}


class Grammar:
    """For one request, whose output begins at index `start`. Each call consumes the new ids.

    The constructor compiles `schema` and computes the first mask, both without the GIL.
    """

    def __init__(
        self, schema: Mapping[str, Any], vocabulary: Vocabulary, eos_ids: frozenset[int], start: int
    ) -> None:
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise ValueError("json_schema needs llguidance: pip install llguidance") from None
        self._vocab_size = len(vocabulary)
        end_ids = tuple(sorted(token for token in eos_ids if token < self._vocab_size))
        if not end_ids:
            raise SchemaError("it needs an eos_token_id to end the text with.")
        schema_text = serialize_schema(schema)
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema_text, _FORMAT)
        except ValueError as error:  # Such as an unpaired surrogate.
            raise SchemaError(f"it is not valid JSON: {error}") from None
        if limit := find_exceeded_limit(grammar):
            raise SchemaError(f"compiling it exceeds the limit of {limit}.")
        self._compiled = _CompiledGrammar(_get_tokenizer(vocabulary, end_ids), grammar)
        self._reset(start)
        self._compute_bitmask()
        if estimate_forced_bytes(json.loads(schema_text)) > MAX_REQUIRED_BYTES:
            raise SchemaError(f"it can require more than {MAX_REQUIRED_BYTES} bytes of output.")

    def copy(self, start: int) -> "Grammar":
        """Return an independent matcher in the initial state, for output from index `start` on."""
        self._compiled.failure_count = 0
        duplicate = copy.copy(self)
        duplicate._reset(start)
        return duplicate

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._consume(ids[0, self._position :].tolist())
        bits = np.frombuffer(self._compute_bitmask(), dtype=np.uint8)
        forbidden = np.unpackbits(bits, count=scores.shape[-1], bitorder="little") == 0
        return scores.masked_fill(copy_to_device(forbidden, scores.device), -math.inf)

    def get_forced_tokens(self, ids: Sequence[int]) -> list[int]:
        """Return the tokens that must follow `ids`."""
        self._consume(ids[self._position :])
        return [] if self._exceeds_forced_limit() else self._matcher.compute_ff_tokens()

    def allows_path(self, ids: Sequence[int], path: list[int]) -> bool:
        """Return whether `path` may follow `ids`."""
        self._consume(ids[self._position :])
        return max(path) < self._vocab_size and self._matcher.validate_tokens(path) == len(path)

    def _reset(self, start: int) -> None:
        self._position = start
        self._consumed_ids: list[int] = []
        self._rebuild_matcher()

    def _rebuild_matcher(self) -> None:
        self._initial_matcher = self._compiled.initial_matcher
        self._matcher = self._initial_matcher.deep_copy()
        if self._consumed_ids:
            self._matcher.consume_tokens(self._consumed_ids)

    def _consume(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._position += len(tokens)
            self._consumed_ids += tokens
            self._matcher.consume_tokens(list(tokens))

    def _exceeds_forced_limit(self) -> bool:
        return len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES

    def _compute_bitmask(self) -> bytes:
        """Return the token mask. Raise only if an error recurs with a newly compiled lexer."""
        compiled, has_new_lexer = self._compiled, False
        while True:
            if self._exceeds_forced_limit():
                raise SchemaError(f"it forces more than {MAX_FORCED_BYTES} consecutive bytes.")
            bitmask: bytes = self._matcher.compute_bitmask()
            if not self._matcher.is_error():
                return bitmask
            if self._initial_matcher is compiled.initial_matcher:
                if has_new_lexer or compiled.failure_count >= MAX_FAILURES:
                    compiled.failure_count += 1
                    raise _get_error(self._matcher)
                compiled.recompile()
                has_new_lexer = True
            self._rebuild_matcher()


class _CompiledGrammar:
    """What the copies of a `Grammar` share.

    Despite its name, `LLMatcher.deep_copy` shares the lexer, a cache of states that fails for all
    copies once it is full. Only compiling again empties it.
    """

    def __init__(self, tokenizer: Any, grammar: str) -> None:
        self._tokenizer, self._grammar = tokenizer, grammar
        self.recompile()
        if self.initial_matcher.is_error():
            raise _get_error(self.initial_matcher)
        self.failure_count = 0  # Errors that persisted after recompilation, since the last copy.

    def recompile(self) -> None:
        self.initial_matcher = compile_matcher(self._tokenizer, self._grammar)


def _get_error(matcher: Any) -> SchemaError:
    message = matcher.get_error().splitlines()[0]
    return SchemaError(next((_REASONS[key] for key in _REASONS if key in message), message))


class _TokenTable:
    """A vocabulary in llguidance's format, where a special token's first byte is 0xFF."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, eos_ids: tuple[int, ...]) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, eos_ids[0]
        self.tokens = [
            b"\xff<%d>" % token if data is None or token in eos_ids else data
            for token, data in enumerate(vocabulary.token_bytes)
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode_continuations([text])[0]


@lru_cache(maxsize=4)
def _get_tokenizer(vocabulary: Vocabulary, eos_ids: tuple[int, ...]) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_TokenTable(vocabulary, eos_ids)), eos_token=list(eos_ids))
