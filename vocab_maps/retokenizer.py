"""Incremental encoding of a growing text, at a cost per edit that is independent of its length."""

import codecs
from collections.abc import Iterator

from vocab_maps import window as reencoding
from vocab_maps.backend import SENTINEL
from vocab_maps.vocabulary import Vocabulary
from vocab_maps.window import FULL_TEXT, ReencodeWindow, find_windows

_MIN_GROWTH_BYTES = 12  # Between two searches for a smaller window, since each costs an encode.
_MAX_SEARCH_BYTES = 4096
_MIN_REPEAT_BYTES = 256


class Retokenizer:
    """A text that grows and shrinks by bytes, with the ids that encoding all of it would give.

    `ids` is modified in place: copy it to keep it. Invalid UTF-8 is decoded as U+FFFD.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.ids: list[int] = []
        self._text = bytearray()
        self._window = self._window_before_repeat = FULL_TEXT
        self._next_search_size = _MIN_GROWTH_BYTES

    @property
    def size(self) -> int:
        """The length of the text in bytes, including `pending`."""
        return len(self._text)

    @property
    def pending(self) -> bytes:
        """The bytes of an incomplete last character, which `ids` doesn't cover yet."""
        suffix = bytes(self._text[-3:])
        return suffix[codecs.utf_8_decode(suffix, "replace", False)[1] :]

    def append(self, data: bytes) -> int:
        """Append `data`, which may split a character. Return how many leading ids are unchanged."""
        return self._replace_suffix(len(self._text), data)

    def rollback(self, size: int) -> int:
        """Keep the first `size` bytes. Return how many leading ids are unchanged."""
        if not 0 <= size <= self.size:
            raise ValueError(f"Can't roll back to size={size}: the text has {self.size} bytes.")
        return self._replace_suffix(size, b"")

    def _replace_suffix(self, edit_start: int, data: bytes) -> int:
        for window in self._iterate_windows(edit_start):
            new_ids = window.encode(self.vocabulary, self._text[window.start : edit_start] + data)
            if new_ids is not None:
                break
        assert new_ids is not None  # The last window is the full text.
        common_count = reencoding.count_common_prefix(self.ids[window.token_start :], new_ids)
        self.ids[window.token_start :] = new_ids
        self._text[edit_start:] = data
        if window is not self._window:
            self._window, self._window_before_repeat, self._next_search_size = window, FULL_TEXT, 0
        if len(self._text) >= self._next_search_size:
            self._shrink_window()
        return window.token_start + common_count

    def _iterate_windows(self, edit_start: int) -> Iterator[ReencodeWindow]:
        """Yield the candidate windows for an edit from byte `edit_start` on, cheapest first."""
        if self._window.min_size <= edit_start:
            yield self._window
        earlier = self._window_before_repeat
        if earlier is not FULL_TEXT and earlier.min_size <= edit_start:
            yield earlier
        yield from find_windows(self.vocabulary, self._text, self.ids, edit_start)
        yield FULL_TEXT

    def _shrink_window(self) -> None:
        size = len(self._text)
        min_start = max(self._window.start, size - _MAX_SEARCH_BYTES)
        windows = find_windows(self.vocabulary, self._text, self.ids, size, min_start=min_start)
        if window := next(windows, None) or self._freeze_repeat():
            self._window = window
        # An interval proportional to the window's width amortizes the cost of failed searches.
        width = min(size - self._window.start, _MAX_SEARCH_BYTES)
        self._next_search_size = size + max(_MIN_GROWTH_BYTES, width // 4)

    def _freeze_repeat(self) -> ReencodeWindow | None:
        """Return a window that freezes the current ids, if a Unigram text ends in a long repeat.

        Unigram may put a repeat's remainder at its very start, so each append could change all of
        its ids. The frozen ids decode to the same text, and are re-encoded when the repeat ends.
        """
        if self.vocabulary.family != "Unigram":
            return None
        size = len(self._text) - len(self.pending)
        suffix = self._text[max(size - _MIN_REPEAT_BYTES, self._window.start) : size]
        if len(suffix) < _MIN_REPEAT_BYTES or not reencoding.is_periodic(suffix):
            return None
        if self._window.alphabet is None:
            self._window_before_repeat = self._window
        sentinel_ids = self.vocabulary.encode(SENTINEL)
        return ReencodeWindow(
            start=size,
            token_start=len(self.ids),
            skip_count=len(sentinel_ids),
            overlap_ids=sentinel_ids,
            min_size=len(self._text),
            prefix=SENTINEL,
            alphabet=frozenset(reencoding.decode_utf8(suffix)),
        )
