"""The sampling options that usd can apply to all nodes of a tree at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

# In the order in which transformers applies them, with the attribute that holds each one's value.
_WARPERS = {
    RepetitionPenaltyLogitsProcessor: "penalty",
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}


@dataclass(frozen=True)
class SamplingTransform:
    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def split_processors(cls, processors: Sequence[Any]) -> tuple[list[Any], Self]:
        """Return `processors` without the suffix that a transform replaces, and that transform."""
        remaining, values = list(processors), {}
        for warper_class, name in reversed(_WARPERS.items()):
            if remaining and type(remaining[-1]) is warper_class and _has_defaults(remaining[-1]):
                values[name] = getattr(remaining.pop(), name)
        return remaining, cls(**values)

    def __call__(self, logits: Tensor, penalty_mask: Tensor | None = None) -> Tensor:
        """Transform float32 `logits` [n, vocabulary], penalizing the tokens in `penalty_mask`."""
        return self.apply_top_p_min_p(self.apply_through_top_k(logits, penalty_mask))

    def apply_penalty(self, logits: Tensor, penalty_mask: Tensor | None) -> Tensor:
        if penalty_mask is None:
            return logits
        penalized = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
        return torch.where(penalty_mask, penalized, logits)

    def apply_through_top_k(self, logits: Tensor, penalty_mask: Tensor | None) -> Tensor:
        logits = self.apply_penalty(logits, penalty_mask)
        if self.temperature != 1:
            logits = logits / self.temperature
        return TopKLogitsWarper(self.top_k)(None, logits) if self.top_k else logits

    def apply_top_p_min_p(self, logits: Tensor) -> Tensor:
        """`logits` may omit tokens at -inf: the result is the same, and the sort is shorter."""
        if self.top_p < 1:
            logits = _apply_top_p(logits, self.top_p)
        return MinPLogitsWarper(self.min_p)(None, logits) if self.min_p else logits


def _apply_top_p(logits: Tensor, top_p: float) -> Tensor:
    """Filter as `TopPLogitsWarper` does. It leaves ties unspecified; this drops the lower ids."""
    ascending = logits.sort(-1).values
    drop_count = (ascending.softmax(-1).cumsum(-1)[:, :-1] <= 1 - top_p).sum(-1, keepdim=True)
    cutoff = ascending.gather(-1, drop_count)
    below, tied = logits < cutoff, logits == cutoff
    dropped_ties = tied & (tied.cumsum(-1) <= drop_count - below.sum(-1, keepdim=True))
    return logits.masked_fill(below | dropped_ties, -math.inf)


def _has_defaults(processor: Any) -> bool:
    return (
        getattr(processor, "filter_value", -math.inf) == -math.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
    )
