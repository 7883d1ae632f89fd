"""Alignment of two tokenizations of one text."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from vocab_maps.vocabulary import Vocabulary


@dataclass(frozen=True)
class Group:
    """The token ids of both tokenizers for `text[start:end]`."""

    start: int
    end: int
    a_ids: list[int]
    b_ids: list[int]


def align(text: str, a: Any, b: Any) -> list[Group]:
    """Return the smallest groups of tokens that cover the same characters, in order, without gaps.

    `a` and `b` are tokenizers or vocabularies. A character is never split. Dropped characters
    belong to the preceding token up to the first whitespace, and from there to the next token.
    """
    (a_ids, a_counts), (b_ids, b_counts) = _find_boundaries(text, a), _find_boundaries(text, b)
    groups = []
    for start, end in pairwise(sorted(a_counts.keys() & b_counts.keys())):
        a_slice, b_slice = (slice(counts[start], counts[end]) for counts in (a_counts, b_counts))
        groups.append(Group(start, end, a_ids=a_ids[a_slice], b_ids=b_ids[b_slice]))
    return groups


def _find_boundaries(text: str, tokenizer: Any) -> tuple[list[int], dict[int, int]]:
    """Return the token ids, and the token count before each offset that no token crosses."""
    is_vocabulary = isinstance(tokenizer, Vocabulary)
    vocabulary = tokenizer if is_vocabulary else Vocabulary.from_tokenizer(tokenizer)
    token_ids, spans = vocabulary.backend.encode_with_spans(text) if text else ([], [])
    # A token with an empty span, such as a prefix space or one of its bytes, joins the next token.
    ends = accumulate((max(end, start + 1) for start, end in spans), max)
    reversed_starts = (start for start, _ in reversed(spans))
    next_starts = list(accumulate(reversed_starts, min, initial=len(text)))[::-1]
    counts = {0: 0}
    for count, end in enumerate(ends, start=1):
        while end < next_starts[count] and not text[end].isspace():
            end += 1
        if end <= next_starts[count]:
            counts[end] = count
    return token_ids, counts | {len(text): len(token_ids)}
