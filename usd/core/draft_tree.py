"""A tree of draft tokens, whose root is the last token of a request's sequence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Self

ROOT = -1
MAX_DEPTH = 64


class DraftSource(Flag):
    """The proposers of a token. `TARGET` means that it was not a draft token."""

    TARGET = 0
    DRAFTER = auto()
    LOOKUP = auto()
    GRAMMAR = auto()


@dataclass(frozen=True)
class DraftTree:
    """Nodes are numbered so that a parent comes before its children. Siblings differ in token."""

    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    sources: tuple[DraftSource, ...] = ()

    @classmethod
    def from_chain(cls, tokens: Sequence[int], source: DraftSource = DraftSource.DRAFTER) -> Self:
        return cls(tuple(tokens), tuple(range(ROOT, len(tokens) - 1)), (source,) * len(tokens))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def paths(self) -> list[list[int]]:
        """For each node, the nodes from the root's child down to itself."""
        paths: list[list[int]] = []
        for node, parent in enumerate(self.parents):
            paths.append([node] if parent == ROOT else [*paths[parent], node])
        return paths

    @property
    def depth(self) -> int:
        return max(map(len, self.paths), default=0)

    def take_prefix(self, count: int) -> "DraftTree":
        return DraftTree(self.tokens[:count], self.parents[:count], self.sources[:count])

    def get_child(self, node: int, token: int) -> int | None:
        return self._children.get((node, token))

    def match_path(self, tokens: Iterable[int]) -> list[int]:
        """Return the nodes that match the longest prefix of `tokens`."""
        path: list[int] = []
        for token in tokens:
            if (node := self.get_child(path[-1] if path else ROOT, token)) is None:
                break
            path.append(node)
        return path

    @cached_property
    def _children(self) -> dict[tuple[int, int], int]:
        return {edge: node for node, edge in enumerate(zip(self.parents, self.tokens, strict=True))}
