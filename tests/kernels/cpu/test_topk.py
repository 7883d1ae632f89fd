"""Two-stage top-k against a full top-k."""

import pytest
import torch

from usd.core.sampling_transform import SamplingTransform
from usd.kernels.cpu.topk import topk
from usd.sampling.sampler import INVALID_TOKEN, sample_tokens


@pytest.mark.parametrize("vocab_size", [40, 5120, 50257])
def test_topk_matches_torch(vocab_size):
    scores = torch.randn(2, 3, vocab_size, generator=torch.Generator().manual_seed(vocab_size))
    scores[0, 0, -1], scores[0, 1, 30:] = 9, -torch.inf
    assert all(map(torch.equal, topk(scores, 20), scores.topk(20)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "transform",
    [
        SamplingTransform(1, 0.7, 50),
        SamplingTransform(1.3, 3.0, 5, 0.8, 0.1),
        SamplingTransform(1, 1.1, 1),
    ],
)
def test_a_single_row_is_sampled_as_in_a_batch(transform, dtype):
    generator, counters = torch.Generator().manual_seed(0), torch.arange(40)
    logits = torch.randn(40, 5003, generator=generator).to(
        dtype
    )  # In bf16, the k-th score has ties.
    seen = torch.rand(40, 5003, generator=generator) < 0.2
    logits[0, 77], logits[3, -1] = torch.nan, torch.inf
    logits[1] = logits[2, 3:] = -torch.inf
    rows = zip(logits.split(1), seen.split(1), counters.split(1), strict=True)
    unbatched = torch.cat(
        [sample_tokens(row, transform, mask, key, key) for row, mask, key in rows]
    )
    assert torch.equal(unbatched, sample_tokens(logits, transform, seen, counters, counters))
    assert (unbatched == INVALID_TOKEN).nonzero().flatten().tolist() == [0, 1, 3]
