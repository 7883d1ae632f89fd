"""A trie that merges all proposals, in target tokens, with their acceptance probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from usd.core.draft_tree import ROOT, DraftSource, DraftTree


@dataclass(eq=False, slots=True)
class CandidateNode:
    token: int
    parent: "CandidateNode | None"
    source: DraftSource = DraftSource.TARGET
    acceptance_prob: float = 0.0  # Of the whole path from the root.
    children: dict[int, "CandidateNode"] = field(default_factory=dict)

    def get_or_add_child(self, token: int) -> "CandidateNode":
        if token not in self.children:
            self.children[token] = CandidateNode(token, self)
        return self.children[token]

    def get_path(self) -> list[int]:
        return [*self.parent.get_path(), self.token] if self.parent else []

    def scale_probs(self, factor: float) -> None:
        self.acceptance_prob *= factor
        for child in self.children.values():
            child.scale_probs(factor)


class CandidateTree:
    def __init__(self) -> None:
        self._root = CandidateNode(-1, None, acceptance_prob=1.0)

    def add_path(self, path: Sequence[int], start: int, prob: float) -> None:
        """Add `prob`, which may be negative, to the drafter's nodes for `path[start:]`."""
        node = self._root
        for depth, token in enumerate(path):
            node = node.get_or_add_child(token)
            if depth >= start:
                node.acceptance_prob += prob
                node.source = DraftSource.DRAFTER

    def merge_chain(self, tokens: list[int], probs: list[float], source: DraftSource) -> None:
        """Merge a linear proposal. Each of `probs` is conditional on the tokens before it."""
        node = self._root
        for token, prob in zip(tokens, probs, strict=True):
            drafted = any(DraftSource.DRAFTER in child.source for child in node.children.values())
            child = node.get_or_add_child(token)
            prior = min(0.999, max(0.0, child.acceptance_prob / node.acceptance_prob))
            posterior = _combine_probs(prior, prob) if drafted and prob < 1 else max(prior, prob)
            for sibling in node.children.values():
                if sibling is not child:
                    sibling.scale_probs((1 - posterior) / (1 - prior))
            joint_prob = node.acceptance_prob * posterior
            if child.acceptance_prob > 0:
                child.scale_probs(joint_prob / child.acceptance_prob)
            child.acceptance_prob = joint_prob
            child.source |= source
            node = child

    def rank_nodes(self, depth: int) -> list[CandidateNode]:
        """Return the nodes down to `depth`, most probable first, and none before its parent."""
        nodes: list[CandidateNode] = []
        level = [self._root]
        for _ in range(depth):
            parents, level = level, []
            for parent in parents:
                for child in parent.children.values():
                    child.acceptance_prob = min(child.acceptance_prob, parent.acceptance_prob)
                    if child.acceptance_prob > 0:
                        level.append(child)
            if not level:
                break
            nodes += level
        return sorted(nodes, key=lambda node: -node.acceptance_prob)


def _combine_probs(draft_prob: float, chain_prob: float) -> float:
    """Sum the log-odds, with weights below 1 because both estimates depend on the same context."""
    draft_prob, chain_prob = max(draft_prob, 0.01), min(chain_prob, 0.999)
    odds = 2 * (draft_prob / (1 - draft_prob)) ** 0.75 * (chain_prob / (1 - chain_prob)) ** 0.5
    return min(odds / (1 + odds), 0.995)


def find_best_chain(nodes: Sequence[CandidateNode], deepest: bool) -> list[CandidateNode]:
    """Return the path in ranked `nodes` with the most expected tokens, optionally a deepest one."""
    chains: dict[CandidateNode | None, list[CandidateNode]] = {}
    for node in nodes:
        chains[node] = [*chains.get(node.parent, []), node]

    def score_chain(chain: list[CandidateNode]) -> tuple[int, float]:
        return deepest * len(chain), sum(node.acceptance_prob for node in chain)

    return max(chains.values(), key=score_chain, default=[])


def build_draft_tree(nodes: Sequence[CandidateNode]) -> DraftTree:
    indices: dict[CandidateNode | None, int] = {node: index for index, node in enumerate(nodes)}
    tokens, sources = tuple(node.token for node in nodes), tuple(node.source for node in nodes)
    return DraftTree(tokens, tuple(indices.get(node.parent, ROOT) for node in nodes), sources)
