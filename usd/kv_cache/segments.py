"""Prefix caching in whole segments, for requests from clients that must not read each other.

If a cached prefix could be reused up to any token, `cached_tokens` and latency would tell a client
whether it has guessed the next token of another client's prompt. So a sequence is split into
segments, and the cache key of each segment's first token gets a *tag*: a digest of the whole
segment. A wrong guess then differs from the first token on, however much of it is right.
"""

import hashlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from usd.core.rng import TOKEN_BITS

BLOCK_SIZE = 64  # Tokens in a segment, if control tokens do not delimit messages.

# By position, and 0 at any other. A cache key is `token_id + tag`, so a tag's low bits are 0.
CacheTags = Mapping[int, int]

_private_tags = itertools.count(-1 << TOKEN_BITS, -1 << TOKEN_BITS)  # Digests are positive.


@dataclass(frozen=True)
class Segmentation:
    """The segment boundaries of one prompt and its output."""

    control_ids: frozenset[int] = frozenset()  # Each starts a segment.
    system_length: int = 0  # Some templates put the system prompt into the first user message.
    uses_blocks: bool = True
    shares_output: bool = True  # False if several choices continue the prompt's last segment.
    private_tag: int = field(default_factory=lambda: next(_private_tags))

    def tag_prompt(self, token_ids: list[int]) -> CacheTags:
        """Return the tags of a prompt. Its last segment is private, since the output extends it."""
        starts = self._find_segment_starts(token_ids)
        return _digest_segments(token_ids, starts) | {starts[-1]: self.private_tag}

    def tag_finished(self, token_ids: list[int]) -> CacheTags:
        """Return the tags under which a chat's next turn finds a prompt and its whole output."""
        return _digest_segments(token_ids, [*self._find_segment_starts(token_ids), len(token_ids)])

    def _find_segment_starts(self, token_ids: list[int]) -> list[int]:
        starts = {0, min(self.system_length, len(token_ids))}
        starts.update(index for index, token in enumerate(token_ids) if token in self.control_ids)
        if self.uses_blocks:
            starts.update(range(0, len(token_ids) + 1, BLOCK_SIZE))
        return sorted(starts)


def count_shared_positions(first: CacheTags, second: CacheTags, limit: int) -> int:
    """Return the first position at which the tags differ, or `limit` if that is smaller."""
    return min([limit, *(position for position, _ in first.items() ^ second.items())])


def _digest_segments(token_ids: list[int], boundaries: list[int]) -> dict[int, int]:
    array, tags = np.array(token_ids, dtype=np.int64), {}
    for start, end in itertools.pairwise(boundaries):
        digest = int.from_bytes(hashlib.blake2b(array[start:end].data, digest_size=8).digest())
        tags[start] = (1 + (digest >> (TOKEN_BITS + 2))) << TOKEN_BITS  # Fits an int64.
    return tags
