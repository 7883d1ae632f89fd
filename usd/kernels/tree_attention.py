"""Tree attention metadata, and the PyTorch reference: a dense mask over gathered keys.

A forward pass lists the KV cache slots of its sequences one after another: each sequence in
position order, then the nodes of its draft tree. A *KV index* is an index into that list. A token's
row of `tree_metadata` is a compact mask: the token attends to the KV indices from START up to
PREFIX_END, and to the first DEPTH entries of PATH, which for a node are its ancestors and itself.
The remaining entries of PATH repeat the token's own KV index.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

START, PREFIX_END, DEPTH, PATH = range(4)


class SequenceRange(NamedTuple):
    """A range of query tokens, and the range of KV indices that they may attend to."""

    query_start: int
    query_end: int
    kv_start: int
    kv_end: int

    @property
    def query_slice(self) -> slice:
        return slice(self.query_start, self.query_end)

    @property
    def kv_slice(self) -> slice:
        return slice(self.kv_start, self.kv_end)


def merge_ranges(
    ranges: Sequence[SequenceRange], max_score_count: int, max_kv_length: int
) -> list[SequenceRange]:
    """Merge adjacent `ranges` within both limits, trading masked arithmetic for fewer calls."""
    merged = [ranges[0]]
    for current in ranges[1:]:
        union = merged[-1]._replace(query_end=current.query_end, kv_end=current.kv_end)
        query_length, kv_length = union.query_end - union.query_start, union.kv_end - union.kv_start
        if query_length * kv_length <= max_score_count and kv_length <= max_kv_length:
            merged[-1] = union
        else:
            merged.append(current)
    return merged


def compute_positions(tree_metadata: Tensor) -> Tensor:
    return tree_metadata[:, PREFIX_END] - tree_metadata[:, START] + tree_metadata[:, DEPTH] - 1


def build_tree_mask(
    tree_metadata: Tensor, sequence_range: SequenceRange, window: int | None, dtype: torch.dtype
) -> Tensor:
    """Return an additive [1, 1, queries, keys] mask: eager attention misreads a boolean one."""
    metadata, device = tree_metadata[sequence_range.query_slice], tree_metadata.device
    start, prefix_end, depth, path = metadata.split([1, 1, 1, metadata.shape[1] - PATH], dim=1)
    if window is not None:
        # A sliding window counts positions, as if a node's path directly followed its prefix.
        start = torch.maximum(start, prefix_end + depth - window)
        path_offsets = torch.arange(path.shape[1], device=device)
        path = torch.where(prefix_end + path_offsets >= start, path, path[:, -1:])
    kv_indices = torch.arange(sequence_range.kv_start, sequence_range.kv_end, device=device)
    is_masked = (kv_indices < start) | (kv_indices >= prefix_end)
    mask = torch.zeros(is_masked.shape, dtype=dtype, device=device)
    mask.masked_fill_(is_masked, torch.finfo(dtype).min)
    return mask.scatter_(1, path - sequence_range.kv_start, 0)[None, None]


def grouped_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return grouped-query attention as [1, tokens, heads, head_dim], from [1, heads, ...] inputs.

    Given a mask, transformers copies keys and values once for each query head of a group. Folding
    the group into the query's token axis gives the same sums without the copies.
    """
    _, head_count, token_count, head_dim = query.shape
    group_size = head_count // key.shape[1]
    mask = mask.repeat(1, 1, group_size, 1) if group_size > 1 and token_count > 1 else mask
    folded_query = query.reshape(1, -1, group_size * token_count, head_dim)
    output = scaled_dot_product_attention(folded_query, key, value, mask, scale=scale)
    return output.reshape(1, head_count, token_count, -1).transpose(1, 2).contiguous()
