"""Greedy and Gumbel-max sampling in torch: the reference implementation of the Triton sampler."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usd.core.platform import copy_to_device
from usd.core.rng import sample_gumbel
from usd.core.sampling_transform import SamplingTransform
from usd.kernels.cpu.topk import find_topk_candidates

INVALID_TOKEN = -1  # The result for scores that are not a valid distribution.


class SamplingMetadata(NamedTuple):
    transform: SamplingTransform
    do_sample: bool
    key: int  # With `position`, it determines the Gumbel noise.
    position: int


def select_tokens(rows: Sequence[SamplingMetadata], logits: Tensor, mask: Tensor | None) -> Tensor:
    """Return one token per row of `logits`. `mask` marks the repetition penalty's tokens."""
    tokens = []
    for run in slice_equal_runs([(row.transform, row.do_sample) for row in rows]):
        transform, run_mask = rows[run.start].transform, None if mask is None else mask[run]
        if rows[run.start].do_sample:
            counters = [(row.key, row.position) for row in rows[run]]
            keys, positions = copy_to_device(counters, logits.device).T
            tokens.append(sample_tokens(logits[run], transform, run_mask, keys, positions))
        else:
            maxima, ids = transform(logits[run].float(), run_mask).max(-1)  # It propagates NaN.
            tokens.append(ids.masked_fill_(maxima.isnan(), INVALID_TOKEN))
    return torch.cat(tokens)


def slice_equal_runs(values: Sequence[object]) -> Iterator[slice]:
    end = 0
    for _, run in groupby(values):
        start, end = end, end + len(list(run))
        yield slice(start, end)


def sample_tokens(
    logits: Tensor,
    transform: SamplingTransform,
    mask: Tensor | None,
    keys: Tensor,
    positions: Tensor,
) -> Tensor:
    """Return `argmax(transform(logits, mask) + Gumbel noise)` for each row of `logits`."""
    scores = transform.apply_penalty(logits.float(), mask)
    if scores.is_cpu and len(scores) == 1:  # Only the top-k candidates need filtering and noise.
        ids = torch.from_numpy(find_topk_candidates(scores.detach().numpy()[0], transform.top_k))
        scores = scores.index_select(1, ids) if transform.top_k else scores
        scores = transform.apply_through_top_k(scores, None)
        is_kept = scores.detach().numpy()[0] != -np.inf
        is_kept[0] = True  # Keeps one column even if every token is masked.
        columns = torch.from_numpy(np.flatnonzero(is_kept))
        scores, ids = scores.index_select(1, columns), ids[columns]
    else:
        scores = transform.apply_through_top_k(scores, None)
        ids = torch.arange(scores.shape[-1], device=scores.device)
    is_invalid = ~scores.amax(-1).isfinite()
    noise = sample_gumbel(keys[:, None], positions[:, None], ids)
    scores = transform.apply_top_p_min_p(scores) + noise
    return ids[scores.argmax(-1)].masked_fill_(is_invalid, INVALID_TOKEN)
