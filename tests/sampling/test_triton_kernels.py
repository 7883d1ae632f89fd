"""The Triton kernels against their references. Without a GPU, Triton's interpreter runs them."""

import random

import pytest
import torch

from tests.model_factories import DEVICE
from usd.core.draft_tree import ROOT, DraftSource, DraftTree
from usd.core.sampling_transform import SamplingTransform
from usd.sampling import dispatch
from usd.sampling.sampler import INVALID_TOKEN, SamplingMetadata, sample_tokens, select_tokens

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy.

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else DEVICE
TRANSFORMS = [
    SamplingTransform(),
    SamplingTransform(temperature=0.7, top_k=5),
    SamplingTransform(temperature=2.0, top_p=0.4),
    SamplingTransform(min_p=0.2),
    SamplingTransform(top_k=1),
    SamplingTransform(penalty=1.7, temperature=1.3, top_k=40, top_p=0.8, min_p=0.02),
]


def run_samplers(logits, *transforms, is_greedy=lambda row: False):
    """Return the kernel's tokens and the reference's. The rows cycle through `transforms`."""
    logits = logits.to(KERNEL_DEVICE)
    metadata = [
        SamplingMetadata(
            transforms[row % len(transforms)],
            not is_greedy(row),
            row * 0x234567890ABCDE - (1 << 62),
            row * 1000,
        )
        for row in range(len(logits))
    ]
    penalty_mask = (
        logits.nan_to_num().long() % 2 == 0
        if any(transform.penalty != 1 for transform in transforms)
        else None
    )
    return [
        select(metadata, logits, penalty_mask).tolist()
        for select in (dispatch._select_with_triton, select_tokens)
    ]


def make_logits(rows, size):
    return 2 * torch.randn((rows, size), generator=torch.Generator().manual_seed(size))


@pytest.mark.parametrize("transform", TRANSFORMS, ids=str)
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(7, torch.float32), (1001, torch.float16), (1001, torch.bfloat16), (16411, torch.float32)],
)
def test_the_kernel_selects_the_same_tokens(size, dtype, transform):
    actual, expected = run_samplers(make_logits(6, size).to(dtype), transform)
    assert actual == expected


@pytest.mark.parametrize("transform", TRANSFORMS, ids=str)
def test_ties_and_rows_with_few_finite_logits(transform):
    logits = make_logits(12, 5003).round().clamp(max=3)
    logits[0] = 1
    logits[1:4, 3:] = -torch.inf
    logits[4, :-1] = -torch.inf
    actual, expected = run_samplers(logits, transform)
    assert actual == expected


@pytest.mark.parametrize("transform", [TRANSFORMS[0], TRANSFORMS[-1]], ids=str)
def test_invalid_logits_give_no_token(transform):
    logits = make_logits(4, 100)
    logits[0, 17], logits[1, 99], logits[2] = torch.nan, torch.inf, -torch.inf
    actual, expected = run_samplers(logits, transform)
    assert actual == expected and actual[:3] == [INVALID_TOKEN] * 3 and actual[3] != INVALID_TOKEN


def test_each_row_has_its_own_options_and_may_be_greedy():
    logits = make_logits(30, 9001).mul(2).round()
    logits[0, 9000], logits[5, 3], logits[10] = torch.nan, torch.inf, -torch.inf
    transforms = [*TRANSFORMS, SamplingTransform(penalty=2.0)]
    actual, expected = run_samplers(
        logits, *transforms[:2], *transforms[3:], is_greedy=lambda row: row % 6 == 0
    )
    assert actual == expected and actual[0] == INVALID_TOKEN
    actual, expected = run_samplers(
        logits, TRANSFORMS[0], transforms[-1], is_greedy=lambda row: True
    )
    assert actual == expected and (actual[5], actual[10]) == (3, 0)


def test_the_single_row_cpu_path_selects_the_same_token():
    logits = make_logits(20, 999).bfloat16()
    keys = positions = torch.arange(20)
    for transform in TRANSFORMS[:-1]:
        rows = zip(logits.split(1), keys.split(1), strict=True)
        unbatched = [int(sample_tokens(row, transform, None, key, key)) for row, key in rows]
        assert unbatched == sample_tokens(logits, transform, None, keys, positions).tolist()


@pytest.mark.parametrize(
    "traverse", [dispatch._traverse_with_triton, dispatch.traverse_trees_reference]
)
@pytest.mark.parametrize("size", [1, 7, 255])
def test_device_traversal_matches_the_host_traversal(traverse, size):
    generator, trees = random.Random(size), []
    for _ in range(12):
        free_edges, edges = [(0, ROOT), (1, ROOT)], []
        for node in range(size):
            edges.append(free_edges.pop(generator.randrange(len(free_edges))))
            free_edges += [(0, node), (1, node)]
        trees.append(DraftTree(*zip(*edges, strict=True), (DraftSource.DRAFTER,) * size))
    selected = [generator.choices([0, 1, INVALID_TOKEN], [10, 10, 1], k=1 + size) for _ in trees]
    length, expected = 1 + max(tree.depth for tree in trees), []
    for tree, tokens in zip(trees, selected, strict=True):
        node, path = ROOT, []
        while node is not None:
            path.append(tokens[node + 1])
            node = tree.get_child(node, path[-1])
        expected.append(path + [INVALID_TOKEN] * (length - len(path)))
    edges = torch.tensor([[tree.tokens, tree.parents] for tree in trees], device=KERNEL_DEVICE)
    assert (
        traverse(torch.tensor(selected, device=KERNEL_DEVICE), edges, length).tolist() == expected
    )
