"""Token id sequences, as both model runners take and compare them."""

from collections.abc import Mapping, Sequence

TokenIdsByRow = Mapping[int, list[int]]  # The key is the row's index in its batch.


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the number of equal leading ids. Sequences usually diverge near their ends."""
    length, step = min(len(first), len(second)), 1
    while first[:length] != second[:length]:
        length, step = max(0, length - step), step * 4
    limit = min(len(first), len(second))
    while length < limit and first[length] == second[length]:
        length += 1
    return length
