"""The PyTorch reference of tree attention, against SDPA in float64."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from usd.kernels.tree_attention import (
    SequenceRange,
    build_tree_mask,
    compute_positions,
    grouped_sdpa,
    merge_ranges,
)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 1e-2)]
)
@pytest.mark.parametrize("kv_head_count", [2, 6])
@pytest.mark.parametrize("token_count", [1, 130])
def test_grouped_sdpa_matches_float64(dtype, tolerance, kv_head_count, token_count):
    torch.manual_seed(0)
    query = torch.randn(1, token_count, 6, 16, dtype=dtype).transpose(1, 2)
    key, value = torch.randn(2, 1, kv_head_count, 768, 16, dtype=dtype)[..., :520, :]
    mask = (torch.rand(1, 1, token_count, 520) < 0.5).to(dtype) * torch.finfo(dtype).min
    output = grouped_sdpa(query, key, value, mask, 0.3)
    fp64_inputs = (tensor.double() for tensor in (query, key, value, mask))
    expected = scaled_dot_product_attention(*fp64_inputs, scale=0.3, enable_gqa=True).transpose(
        1, 2
    )
    assert output.dtype == dtype
    torch.testing.assert_close(output.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (None, [[2, 3, 4], [2, 3, 4, 5], [2, 3, 4, 6], [2, 3, 4, 6, 7]]),
        (3, [[2, 3, 4], [3, 4, 5], [3, 4, 6], [4, 6, 7]]),
        (1, [[4], [5], [6], [7]]),
    ],
)
def test_a_node_attends_to_its_prefix_and_ancestors_within_the_window(window, expected):
    """The prefix has KV indices 2 to 4. Nodes 5 and 6 are its children, and 7 is a child of 6."""
    metadata = torch.tensor([[2, 5, 0, 4, 4], [2, 5, 1, 5, 5], [2, 5, 1, 6, 6], [2, 5, 2, 6, 7]])
    mask = build_tree_mask(metadata, SequenceRange(0, 4, 2, 8), window, torch.float32)[0, 0]
    assert [(2 + (row == 0).nonzero()[:, 0]).tolist() for row in mask] == expected
    assert compute_positions(metadata).tolist() == [2, 3, 3, 4]


def test_ranges_are_merged_within_both_limits():
    ranges = [SequenceRange(0, 2, 0, 10), SequenceRange(2, 4, 10, 20), SequenceRange(4, 6, 20, 30)]
    assert merge_ranges(ranges, 180, 30) == [SequenceRange(0, 6, 0, 30)]
    expected = [SequenceRange(0, 4, 0, 20), ranges[2]]
    assert merge_ranges(ranges, 179, 30) == merge_ranges(ranges, 180, 29) == expected
    assert merge_ranges(ranges, 1, 1) == ranges
