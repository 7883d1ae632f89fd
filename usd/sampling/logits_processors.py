"""Applies transformers' logits processors to one request or to a synchronized batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from usd.core.platform import copy_to_device
from usd.core.request import Request

# These are stateless and treat each row separately. Any other needs a synchronized batch.
_ROW_INDEPENDENT_TYPES = frozenset(
    getattr(transformers, name)
    for name in (
        "EpsilonLogitsWarper",
        "EtaLogitsWarper",
        "ExponentialDecayLengthPenalty",
        "ForcedBOSTokenLogitsProcessor",
        "ForcedEOSTokenLogitsProcessor",
        "InfNanRemoveLogitsProcessor",
        "LogitNormalization",
        "MaxTimeCriteria",
        "MinLengthLogitsProcessor",
        "MinNewTokensLengthLogitsProcessor",
        "MinPLogitsWarper",
        "NoBadWordsLogitsProcessor",
        "NoRepeatNGramLogitsProcessor",
        "RepetitionPenaltyLogitsProcessor",
        "SequenceBiasLogitsProcessor",
        "StopStringCriteria",
        "SuppressTokensAtBeginLogitsProcessor",
        "SuppressTokensLogitsProcessor",
        "TemperatureLogitsWarper",
        "TopKLogitsWarper",
        "TopPLogitsWarper",
        "TypicalLogitsWarper",
    )
)


def is_row_independent(callbacks: Sequence[Any]) -> bool:
    return all(type(callback) in _ROW_INDEPENDENT_TYPES for callback in callbacks)


@dataclass(frozen=True)
class PresenceFrequencyPenalty:
    """OpenAI's two penalties, on the tokens from `start` on. A processor for one request."""

    presence: float
    frequency: float
    start: int

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        ids = input_ids[:, self.start :]
        counts = torch.zeros_like(scores).scatter_add_(1, ids, torch.ones_like(ids).to(scores))
        return scores - self.frequency * counts - self.presence * counts.clamp(max=1)


def apply_processors(requests: Sequence[Request], logits: Tensor) -> Tensor:
    """Return the processed `logits`. A processor that all requests share gets the whole batch."""
    input_ids = None
    for stage in zip(*(request.sampling.processors for request in requests), strict=True):
        if all(processor is stage[0] for processor in stage):
            input_ids = build_input_ids(requests) if input_ids is None else input_ids
            logits = stage[0](input_ids, logits)
        else:
            logits = torch.cat(list(map(_apply_to_row, stage, requests, logits.split(1))))
    return logits


def _apply_to_row(processor: Any, request: Request, logits: Tensor) -> Tensor:
    # A grammar would reject the padding after a finished sequence.
    is_skipped = request.is_finished and processor is request.sampling.grammar
    return logits if is_skipped else processor(build_input_ids([request]), logits)


def build_penalty_mask(requests: Sequence[Request], logits: Tensor) -> Tensor | None:
    """Return the repetition penalty's [requests, vocabulary] mask, or None if none has one."""
    if all(request.sampling.transform.penalty == 1 for request in requests):
        return None
    size = logits.shape[-1]
    rows = [torch.from_numpy(r.get_padded_ids()[r.sampling.penalty_start :]) for r in requests]
    ids = copy_to_device(pad_sequence(rows, batch_first=True, padding_value=size), logits.device)
    mask = torch.zeros((len(rows), size + 1), dtype=torch.bool, device=logits.device)
    return mask.scatter_(1, ids.clamp_(max=size), True)[:, :size]


def build_input_ids(requests: Sequence[Request], device: torch.device | None = None) -> Tensor:
    """Return a left-padded copy of the requests' ids, as transformers passes to its callbacks."""
    rows = [request.get_padded_ids() for request in requests]
    ids = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[len(padded) - len(row) :] = row
    return copy_to_device(ids, device or requests[0].sampling.device)
