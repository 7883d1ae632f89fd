"""The library-independent interface to a tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Family = Literal["byte-level BPE", "SentencePiece BPE", "Unigram", "WordPiece", "bytes"]
Span = tuple[int, int]  # A token's start and end offsets, in characters.

ALL_BYTES = frozenset(range(256))
# A private-use character, which no token merges with. As a prefix it absorbs the leading space
# that the tokenizer adds, so the text after it is encoded as a continuation.
SENTINEL = "\U000f0000"


class UnsupportedTokenizerError(ValueError):
    """The bytes of a tokenizer's tokens cannot be determined."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Unsupported tokenizer: {reason}.")


@dataclass(frozen=True)
class TokenizerBackend:
    """A tokenizer's tables, with encoders that hold no reference to the caller's object."""

    family: Family
    space_sign: str
    spellings: list[str | None] = field(repr=False)  # Token strings; None for an unused id.
    token_bytes: list[bytes | None] = field(repr=False)
    eos_id: int | None
    bos_id: int | None
    max_added_token_bytes: int  # Added tokens are matched before any other tokenization.
    added_token_first_bytes: frozenset[int]
    settings: object  # Everything besides the model that determines the encoding.
    serialize_model: Callable[[], bytes] = field(compare=False)
    encode: Callable[[str], list[int]] = field(compare=False)
    encode_with_spans: Callable[[str], tuple[list[int], list[Span]]] = field(compare=False)
    # Adds no leading space. The ids are only candidates: `Vocabulary` verifies their bytes.
    encode_continuations: Callable[[list[str]], list[list[int]]] = field(compare=False)
    # False once the caller has retrained a model that the encoders share with the tokenizer.
    is_valid: Callable[[], bool] = field(compare=False, default=lambda: True)

    def is_equivalent(self, other: "TokenizerBackend") -> bool:
        # Merges and scores are slow to serialize, so they are compared last.
        return self == other and self.serialize_model() == other.serialize_model()


def get_special_id(tokenizer: Any, role: str) -> int | None:
    """Return the id of `role` ("eos" or "bos") in a transformers or SentencePiece tokenizer."""
    if hasattr(tokenizer, f"{role}_id"):
        token_id = getattr(tokenizer, f"{role}_id")()
        return token_id if token_id >= 0 else None
    return getattr(tokenizer, f"{role}_token_id", None)


def get_control_ids(tokenizer: Any, added_tokens: dict[int, Any]) -> set[int]:
    """Return the ids without text. Neither `special` flags nor `all_special_ids` list them all."""
    flagged_ids = {token_id for token_id, token in added_tokens.items() if token.special}
    return flagged_ids | (set(getattr(tokenizer, "all_special_ids", ())) - {None})
