"""The interfaces of an engine step: a scheduler chooses what runs, and its executor runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from usd.core.draft_tree import DraftTree
from usd.core.request import Request
from usd.engine.token_budget import NodeProbs
from usd.sampling.tree_verification import ScoreHistory
from usd.sampling.verifiers import TargetLogits
from usd.spec_decode.cost_model import StepCostModel
from usd.spec_decode.proposer import Proposer
from usd.worker.model_worker import ModelWorker


@dataclass(frozen=True)
class SpecDecodeModels:
    target: ModelWorker
    proposers: Sequence[Proposer]  # In execution order: the cheapest first.


class Executor(Protocol):
    def execute_model(self, trees: dict[Request, DraftTree]) -> list[list[TargetLogits]]:
        """Return the logits of `trees`, in groups whose rows must accept equally many tokens."""

    def commit_tokens(self, token_counts: dict[Request, int]) -> dict[Request, int]:
        """End the step. Return each request's gain: by how many tokens its batch advanced."""


class Scheduler(Protocol):
    models: SpecDecodeModels
    executor: Executor
    requests: list[Request]  # The engine removes those that it releases.
    supports_trees: bool  # If False, drafts must be linear.
    score_history: ScoreHistory

    def merge(self, other: "Scheduler") -> bool:
        """Add the requests of `other` and return True, if they can share forward passes."""

    def schedule(self) -> dict[Request, int] | None:
        """Begin a step. Return each decoding request's draft depth limit, or None to skip it."""

    def create_cost_model(self, requests: Sequence[Request]) -> StepCostModel: ...

    def allocate_draft_tokens(
        self, requests: list[Request], probs: NodeProbs, min_counts: list[int], costs: StepCostModel
    ) -> list[int]:
        """Return the number of draft tokens to verify for each of `requests`."""

    def recover(self, error: BaseException) -> None:
        """After `error` aborted a step, fail the request that caused it, or retry to find it."""

    def close(self) -> None:
        """Clean up after all requests have finished."""
