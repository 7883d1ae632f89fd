"""Verifiers, which select the target's next token at a node: by exact match or by rejection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from usd.core.draft_tree import DraftTree
from usd.core.process_group import ProcessGroup
from usd.core.request import Request
from usd.core.sampling_transform import SamplingTransform
from usd.sampling import dispatch
from usd.sampling.rejection_sampler import DraftProbs, RejectionSampler
from usd.sampling.sampler import SamplingMetadata


class TargetLogits(NamedTuple):
    request: Request
    tree: DraftTree
    logits: Tensor  # [1 + nodes, vocabulary]: after the root, then after each node.
    draft_probs: DraftProbs | None = None


class SamplePosition(NamedTuple):
    row: TargetLogits
    depth: int  # In `row.tree`. 0 at the root.
    length: int  # Of the sequence up to this node.
    transform: SamplingTransform  # Not yet applied to the logits.


@dataclass(frozen=True)
class ExactMatchVerifier:
    """The token depends on the seed, the position and the logits, and never on the draft."""

    def select_tokens(
        self, positions: Sequence[SamplePosition], logits: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Return one token per position. `logits` and the penalty `mask` have a row for each."""
        rows = [
            SamplingMetadata(transform, row.request.sampling.do_sample, row.request.rng_key, length)
            for row, _, length, transform in positions
        ]
        return dispatch.select_tokens(rows, logits, mask)


Verifier = ExactMatchVerifier | RejectionSampler


def get_verifier(request: Request, process_group: ProcessGroup) -> Verifier:
    if request.speculation.method == "intersection" and request.sampling.do_sample:
        return RejectionSampler(process_group)
    return ExactMatchVerifier()
