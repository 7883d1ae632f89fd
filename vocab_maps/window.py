"""The search for a suffix of a text that can be re-encoded without the text before it.

Encoded alone, a suffix yields a few wrong tokens and then synchronizes with the full encoding. If
the first synchronized tokens are unchanged after an edit, the edit did not propagate past them, and
the tokens after them are correct for the full text too. This needs no offsets, and no knowledge of
how the tokenizer adds its leading space. A *run* is a sequence of spaces, digits or one letter.
"""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from vocab_maps.backend import SENTINEL
from vocab_maps.vocabulary import Vocabulary

_RUN_BYTES = 64  # The minimum overlap for a window that contains only a run.
_DIGIT_RUN_BYTES = 256
_LONG_WORD_BYTES = 128
_WORD_START = re.compile(rb" \S")


@dataclass(frozen=True, slots=True)
class ReencodeWindow:
    start: int  # The window is the text from this byte on.
    token_start: int  # From this index on, the text's ids are the window's after `skip_count`.
    skip_count: int
    overlap_ids: list[int]  # The window's first ids, which an edit must leave unchanged.
    min_size: int  # The window is valid while this many bytes of the text are retained.
    prefix: str = ""
    # Inside a run, any other character can change the tokens at the run's start.
    alphabet: frozenset[str] | None = None

    def encode(self, vocabulary: Vocabulary, data: bytearray) -> list[int] | None:
        """Return the ids from `token_start` on, or None if `data` invalidates the window."""
        suffix = decode_utf8(data)
        if self.alphabet is not None and not self.alphabet.issuperset(suffix):
            return None
        ids = vocabulary.encode(self.prefix + suffix)
        return ids[self.skip_count :] if ids[: len(self.overlap_ids)] == self.overlap_ids else None


FULL_TEXT = ReencodeWindow(start=0, token_start=0, skip_count=0, overlap_ids=[], min_size=0)


def decode_utf8(data: bytes | bytearray) -> str:
    """Return `data` with invalid bytes as U+FFFD, and without an incomplete last character."""
    return codecs.utf_8_decode(data, "replace", False)[0]


def is_periodic(data: bytes | bytearray) -> bool:
    """Return whether all of `data` is one substring, repeated at least twice."""
    period = data.find(data[: len(data) // 2], 1)
    return period > 0 and data.startswith(data[period:])


def count_common_prefix(first: list[int], second: list[int]) -> int:
    for index, (first_id, second_id) in enumerate(zip(first, second, strict=False)):
        if first_id != second_id:
            return index
    return min(len(first), len(second))


def find_windows(
    vocabulary: Vocabulary, text: bytearray, ids: list[int], edit_start: int, min_start: int = 0
) -> Iterator[ReencodeWindow]:
    """Yield ever wider windows that start after `min_start`, for edits from `edit_start` on."""
    max_start = _find_partial_added_token(vocabulary, text, edit_start)
    for start in _iterate_starts(vocabulary, text, ids, max_start):
        if start <= min_start:
            return
        # A leading space can desynchronize a whole run, and the sentinel avoids that space.
        for prefix in ("", SENTINEL) if len(text) - start >= _RUN_BYTES else ("",):
            if window := _try_window(vocabulary, text, ids, edit_start, start=start, prefix=prefix):
                yield window
                break


def _try_window(
    vocabulary: Vocabulary, text: bytearray, ids: list[int], size: int, start: int, prefix: str
) -> ReencodeWindow | None:
    """Return the window from byte `start`, or None if edits from byte `size` on could cross it."""
    suffix, retained = decode_utf8(text[start:]), decode_utf8(text[start:size])
    window_ids = vocabulary.encode(prefix + suffix)
    common_count = count_common_prefix(window_ids[::-1], ids[: -len(window_ids) - 1 : -1])
    skip, token_start = len(window_ids) - common_count, len(ids) - common_count
    pieces = [vocabulary.token_bytes[token_id] for token_id in window_ids[skip:]]
    is_wide = size - start >= _RUN_BYTES
    can_split = _can_split_word(vocabulary, text, retained)
    overlap = _count_to_boundary(pieces, is_wide)
    if overlap or (can_split and (overlap := _count_word_overlap(vocabulary, pieces))):
        return ReencodeWindow(start, token_start, skip, window_ids[: skip + overlap], size, prefix)
    # If a rollback ends inside a run, the overlap after the run says nothing about its phase.
    if not is_wide or not (alphabet := frozenset(retained)).issuperset(suffix):
        return None
    if window_ids and not (can_split and _is_synchronized_run(vocabulary, pieces)):
        return None
    return ReencodeWindow(start, token_start, skip, window_ids[: skip + 1], size, prefix, alphabet)


def _find_partial_added_token(vocabulary: Vocabulary, text: bytearray, end: int) -> int:
    """Return the first offset at which text after `end` may complete an added token, or `end`."""
    backend = vocabulary.backend
    for offset in range(max(end - backend.max_added_token_bytes - 3, 0), end):
        if text[offset] in backend.added_token_first_bytes:
            return offset
    return end


def _iterate_starts(
    vocabulary: Vocabulary, text: bytearray, ids: list[int], max_start: int
) -> Iterator[int]:
    """Yield offsets at doubling distances, on token boundaries while the tokens match `text`."""
    index, boundary = len(ids), len(text)
    limit, distance = min(max_start, len(text) - 8), 8
    while limit > 0:
        while boundary > limit and index > 0:
            piece = vocabulary.token_bytes[ids[index - 1]]
            if piece is None or not text.endswith(piece, 0, boundary):
                index = 0
                break
            index, boundary = index - 1, boundary - len(piece)
        start = min(boundary, limit)
        # Move back to the first byte of a character, by at most three bytes.
        start = next((i for i in range(start, max(start - 4, 0), -1) if text[i] >> 6 != 2), start)
        yield start
        limit, distance = start - distance, distance * 2


def _count_to_boundary(pieces: list[bytes | None], is_wide: bool) -> int:
    """Return the token count that includes a boundary that no edit crosses, or 0 without one."""
    for index, piece in enumerate(pieces):
        if piece is None:
            # A control or unknown token. The window's start can itself cause an unknown token.
            if index > 0 or is_wide:
                return index + 1
        elif piece[:1] == b" " and index + 1 < len(pieces) and _is_stable(piece):
            return index + 1
    return 0


def _can_split_word(vocabulary: Vocabulary, text: bytearray, retained: str) -> bool:
    """Unigram scores whole words, so split only long ones, at least one token before the edit."""
    return vocabulary.family != "Unigram" or (
        len(text) >= _LONG_WORD_BYTES
        and not _WORD_START.search(text[-_LONG_WORD_BYTES:])
        and len(retained) >= vocabulary.max_token_length
    )


def _count_word_overlap(vocabulary: Vocabulary, pieces: list[bytes | None]) -> int:
    """Return the token count that isolates earlier text inside a word, or 0 for a possible run."""
    if vocabulary.family == "WordPiece":  # It replaces a whole word with the unknown token.
        return 0
    min_distinct = 4 if vocabulary.family == "Unigram" else 2
    seen, joined = set(), b""
    for index, piece in enumerate(pieces[:-1][:_RUN_BYTES]):
        seen.add(piece)
        joined += piece or b""
        if len(seen) >= min_distinct and len(set(decode_utf8(joined))) > 1 and _is_stable(joined):
            return index + 1
    return 0


def _is_stable(data: bytes) -> bool:
    """Return whether `data` has a letter, punctuation or a symbol. Other characters form runs."""
    return any(unicodedata.category(char)[0] in "LPS" for char in data.decode(errors="ignore"))


def _is_synchronized_run(vocabulary: Vocabulary, pieces: list[bytes | None]) -> bool:
    """Return whether the overlap `pieces` is long enough to establish the phase of a run."""
    if vocabulary.family == "WordPiece":
        return any(piece and piece[:1] == b" " for piece in pieces)
    joined = b"".join(piece or b"" for piece in pieces)
    if vocabulary.family == "Unigram" and is_periodic(joined):
        return False
    # Digit groups can match out of phase for many tokens, if few groups have their own token.
    has_digits = any(map(str.isnumeric, decode_utf8(joined)))
    return len(pieces) >= 3 and len(joined) >= (_DIGIT_RUN_BYTES if has_digits else _RUN_BYTES)
