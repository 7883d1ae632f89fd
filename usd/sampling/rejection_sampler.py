"""Speculative sampling, for drafts that were sampled from a known distribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from usd.core.platform import copy_to_device
from usd.core.process_group import ProcessGroup
from usd.core.request import Request
from usd.core.rng import derive_key, sample_gumbel, sample_uniform
from usd.sampling.sampler import INVALID_TOKEN, slice_equal_runs

if TYPE_CHECKING:
    from usd.sampling.verifiers import SamplePosition

DRAFT_STREAM, ACCEPT_STREAM, RESIDUAL_STREAM = range(3)


class DraftProbs(NamedTuple):
    token_ids: Tensor  # [draft length]: a sampled chain.
    probs: Tensor  # [at least draft length, vocabulary]: what it was sampled from.


@dataclass(frozen=True)
class RejectionSampler:
    """Accepts a token sampled from q with probability min(1, p/q), else samples max(0, p - q)."""

    process_group: ProcessGroup  # Only rank 0 has q, so it broadcasts its tokens.

    def select_tokens(
        self, positions: Sequence["SamplePosition"], logits: Tensor, mask: Tensor | None
    ) -> Tensor:
        transforms = [position.transform for position in positions]
        scores = [
            transforms[run.start](logits[run].float(), None if mask is None else mask[run])
            for run in slice_equal_runs(transforms)
        ]
        p = torch.cat(scores).softmax(-1)
        q = torch.zeros_like(p)  # Past a chain's end it stays 0, so the residual is p itself.
        draft_ids, counters = torch.zeros((len(p), 1), dtype=torch.long, device=p.device), []
        for index, (row, depth, length, _) in enumerate(positions):
            counters.append((derive_step_key(row.request, length - depth), depth))
            if (draft := row.draft_probs) and depth < len(draft.token_ids):
                draft_ids[index], q[index] = draft.token_ids[depth], draft.probs[depth]
        keys, depths = copy_to_device(counters, p.device).T[..., None]
        p_draft, q_draft = p.gather(1, draft_ids), q.gather(1, draft_ids)
        accept_counters = get_stream_counter(depths, ACCEPT_STREAM)
        threshold = sample_uniform(keys, accept_counters, torch.zeros_like(depths))
        is_accepted = (q_draft > 0) & (threshold * q_draft < p_draft)
        residual = (p - q).clamp_(min=0)
        residual = torch.where(residual.sum(-1, keepdim=True) > 0, residual, p)  # Rounding only.
        resampled = sample_categorical(residual, keys, get_stream_counter(depths, RESIDUAL_STREAM))
        ids = torch.where(is_accepted[:, 0], draft_ids[:, 0], resampled)
        return self.process_group.broadcast_tensor(ids.masked_fill_(p[:, 0].isnan(), INVALID_TOKEN))


def derive_step_key(request: Request, length: int) -> int:
    """Return the key of the step at `length`. Reusing an earlier step's noise would add bias."""
    return derive_key(request.rng_key, length)


def get_stream_counter(depth: Tensor, stream: int) -> Tensor:
    return depth * 3 + stream


def sample_categorical(weights: Tensor, keys: Tensor, counters: Tensor) -> Tensor:
    """Return one index per row, with a probability proportional to `weights`."""
    ids = torch.arange(weights.shape[-1], device=weights.device)
    if weights.is_cpu:
        ids = ((weights > 0).any(0) | (ids == 0)).nonzero()[:, 0]
    return ids[(weights[:, ids].log() + sample_gumbel(keys, counters, ids)).argmax(-1)]
