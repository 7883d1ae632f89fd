"""Two-stage top-k over a vocabulary's scores.

Split the scores into strided groups. The k largest lie in the k groups with the largest maxima,
and on a CPU a max reduction is many times as fast as `torch.topk`.
"""

import numpy as np
import torch
from torch import Tensor

GROUP_SIZE = 32


def topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(k)`, except for the order of equal scores."""
    vocab_size = scores.shape[-1]
    group_count = vocab_size // GROUP_SIZE
    if not scores.is_cpu or group_count < 8 * k:
        return scores.topk(k)
    tail_start = group_count * GROUP_SIZE
    maxima = scores[..., :tail_start].unflatten(-1, (GROUP_SIZE, group_count)).amax(-2)
    group_ids = maxima.topk(k).indices[..., None] + torch.arange(0, tail_start, group_count)
    tail_ids = torch.arange(tail_start, vocab_size).expand(*scores.shape[:-1], -1)
    candidate_ids = torch.cat([group_ids.flatten(-2), tail_ids], -1)
    values, indices = scores.gather(-1, candidate_ids).topk(k)
    return values, candidate_ids.gather(-1, indices)


def find_topk_candidates(scores: np.ndarray, k: int) -> np.ndarray:
    """Return ascending ids that cover every NaN, the top `k`, and all that round to one of them."""
    group_count = len(scores) // GROUP_SIZE
    if not 0 < k <= group_count:
        return np.arange(len(scores))
    maxima = scores[: group_count * GROUP_SIZE].reshape(GROUP_SIZE, group_count).max(0)
    threshold = float(np.partition(maxima, -k)[-k])
    return np.flatnonzero(~(scores < threshold - 1e-5 * abs(threshold) - 1e-30))
