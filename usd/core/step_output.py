"""One request's output from one engine step."""

from dataclasses import dataclass
from typing import Literal

from usd.core.draft_tree import DraftSource, DraftTree

FinishReason = Literal["eos", "length", "stop", "timeout", "cancelled"]


@dataclass(frozen=True)
class TokenLogprobs:
    """Natural logarithms of the target's probabilities, before any logits processing."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # (token id, log-probability), most probable first.


@dataclass(frozen=True)
class StepOutput:
    row: int  # The prompt's index in the caller's list.
    tree: DraftTree
    tokens: list[int]
    logprobs: list[TokenLogprobs] | None = None  # One per token, if requested.

    @property
    def accepted(self) -> list[int]:
        """The nodes of `tree` that match `tokens`."""
        return self.tree.match_path(self.tokens)

    @property
    def sources(self) -> list[DraftSource]:
        """The proposers of each of `tokens`."""
        drafted = [self.tree.sources[node] for node in self.accepted]
        return drafted + [DraftSource.TARGET] * (len(self.tokens) - len(drafted))
