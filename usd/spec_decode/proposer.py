"""The proposer interface: the draft that proposers add to, and the feedback that they get."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from usd.core.draft_tree import DraftSource, DraftTree
from usd.core.request import Request
from usd.sampling.rejection_sampler import DraftProbs
from usd.spec_decode.candidate_tree import CandidateNode, CandidateTree, find_best_chain
from usd.spec_decode.cost_model import StepCostModel


class LinearProposal(NamedTuple):
    tokens: list[int]
    conditional_probs: list[float]  # That each token is accepted if those before it are.
    source: DraftSource


@dataclass(eq=False)
class DraftBuilder:
    request: Request
    max_depth: int
    chains: list[LinearProposal] = field(default_factory=list)  # The most reliable first.
    candidate_tree: CandidateTree = field(default_factory=CandidateTree)  # The drafter's paths.
    sampled_chain: DraftTree | None = None  # A sampled chain. Pruning it would bias the output.
    draft_probs: DraftProbs | None = None  # What `sampled_chain` was sampled from.

    def get_chain_prob(self, length: int) -> float:
        """Return the probability that `length` tokens of the first chain are accepted."""
        probs = self.chains[0].conditional_probs if self.chains else []
        return math.prod(probs[:length]) if length <= len(probs) else 0.0

    def rank_nodes(self, supports_trees: bool) -> list[CandidateNode]:
        """Merge `chains` into `candidate_tree`, and return its nodes by verification priority."""
        for chain in reversed(self.chains):
            self.candidate_tree.merge_chain(chain.tokens, chain.conditional_probs, chain.source)
        nodes, token_ids = self.candidate_tree.rank_nodes(self.max_depth), self.request.token_ids
        if grammar := self.request.sampling.grammar:
            nodes = [node for node in nodes if grammar.allows_path(token_ids, node.get_path())]
        has_fixed_depth = self.request.speculation.depth is not None
        if supports_trees and not has_fixed_depth:
            return nodes
        path = find_best_chain(nodes, deepest=has_fixed_depth)
        return path + [node for node in nodes if supports_trees and node not in path]

    def count_required_nodes(self, ranked: Sequence[CandidateNode]) -> int:
        """Return how many nodes must be verified, whatever they cost."""
        if self.sampled_chain is not None:
            return len(self.sampled_chain)
        return min(len(ranked), self.max_depth) if self.request.speculation.depth else 0


class VerificationResult(NamedTuple):
    request: Request
    tree: DraftTree
    output_ids: list[int]
    logits: Tensor  # [1 + nodes, vocabulary]: after the root, then after each node.
    gain: int  # How many of `output_ids` advanced the request's batch.


class Proposer(Protocol):
    """It keeps its state in `request.state`, and skips the requests of other methods."""

    def propose(self, drafts: Sequence[DraftBuilder], cost_model: StepCostModel) -> None:
        """Add proposals to `drafts`, and their cost to `cost_model.draft_cost`."""

    def observe(self, results: Sequence[VerificationResult], cost_model: StepCostModel) -> None:
        """Update the acceptance statistics from this engine step's `results`."""

    def release(self, request: Request) -> None:
        """Free the resources of a finished `request`, before its state is reset."""
