"""A request's sequence in draft tokens, limited to a sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from usd.core.draft_tree import MAX_DEPTH
from usd.core.request import Request
from vocab_maps import Retokenizer, Translator, Vocabulary

MAX_WINDOW = 2048  # Earlier tokens rarely change a draft, and attention to them costs time.


@dataclass(frozen=True)
class DraftPrefix:
    """What replaces the target's first `start` tokens in the drafter's input."""

    start: int = 0
    ids: list[int] = field(default_factory=list)  # Such as a BOS or a decoder start token.
    text: str = ""  # Such as the chat in the drafter's template.


def get_window_size(max_model_len: int, cache_tokens: int | None) -> int:
    """Return the drafter's maximum context length, which reserves positions for its drafts."""
    capacity = min(max_model_len, cache_tokens or max_model_len)
    return max(2, min(capacity - min(MAX_DEPTH, capacity // 8), MAX_WINDOW))


class DraftContext:
    """For one request. Without a `translator` the vocabularies are equal, and ids are unchanged."""

    def __init__(
        self, translator: Translator | None, prefix: DraftPrefix, id_count: int, window_size: int
    ) -> None:
        self._translator, self._prefix = translator, prefix
        self._id_count, self._window_size = id_count, window_size
        self._retokenizer: Retokenizer | None = None
        self._consumed: int | None = None  # The target's length at the last `advance_window`.

    def count_pending_tokens(self, request: Request) -> int:
        """Return about how many tokens the drafter must prefill before it can draft."""
        consumed = -len(request.metadata.source_ids) if self._consumed is None else self._consumed
        return min(self._window_size, len(request.token_ids) - consumed)

    def advance_window(self, request: Request) -> tuple[int, list[int]]:
        """Return the number of draft tokens dropped from the window, and the window's ids."""
        prefix_ids, draft_ids = self._prefix.ids, self._translate_ids(request.token_ids)
        self._consumed = len(request.token_ids)
        # Each move of the window needs a full prefill, so it moves by half its size.
        stride = max(1, (self._window_size - len(prefix_ids)) // 2)
        excess = len(prefix_ids) + len(draft_ids) - self._window_size
        offset = max(0, -(-excess // stride) * stride)
        window = prefix_ids + draft_ids[offset:]
        if window and not 0 <= min(window) <= max(window) < self._id_count:
            window = [token if 0 <= token < self._id_count else 0 for token in window]
        return offset, window or [0]

    def _translate_ids(self, target_ids: list[int]) -> list[int]:
        if self._translator is None:
            return target_ids[self._prefix.start :]
        if (retokenizer := self._retokenizer) is None:
            retokenizer = self._retokenizer = Retokenizer(self._translator.draft)
            retokenizer.append(self._prefix.text.encode(errors="replace"))
        new_ids = target_ids[self._prefix.start if self._consumed is None else self._consumed :]
        retokenizer.append(ids_to_bytes(self._translator.target.token_bytes, new_ids))
        if not retokenizer.pending:
            return split_trailing_newlines(self._translator.draft, retokenizer.ids)
        partial_character = self._translator.draft.encode_continuations([retokenizer.pending])[0]
        return retokenizer.ids + partial_character


def split_trailing_newlines(vocabulary: Vocabulary, ids: list[int]) -> list[int]:
    """Return `ids`, with their trailing newlines tokenized as if a word followed.

    gpt2 encodes a blank line as one token, but as two before a word. So after that one token it
    predicts anything but a word.
    """
    suffix = ids_to_bytes(vocabulary.token_bytes, ids[-1:])
    if len(suffix) < 2 or not (suffix.isspace() and suffix.endswith(b"\n")):
        return ids
    *newline_ids, word_id = vocabulary.encode_continuations([suffix + b"a"])[0]
    return ids[:-1] + newline_ids if vocabulary.token_bytes[word_id] == b"a" else ids


def ids_to_bytes(token_bytes: list[bytes | None], ids: Sequence[int]) -> bytes:
    """Return the bytes of `ids`. Control tokens, padding rows and negative ids have none."""
    return b"".join([token_bytes[token] or b"" for token in ids if 0 <= token < len(token_bytes)])
