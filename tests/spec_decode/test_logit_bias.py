"""The draft logit bias from the target's distributions at rejected nodes."""

from types import SimpleNamespace

import torch

from tests.conftest import TARGET_PROFILE
from usd.core.draft_tree import DraftSource, DraftTree
from usd.core.request import Request
from usd.spec_decode.cost_model import StepCostModel
from usd.spec_decode.draft_model.vocab_mapping import VocabMapping
from usd.spec_decode.draft_model_proposer import DraftModelProposer
from usd.spec_decode.proposer import VerificationResult

REQUESTS = [Request(index, [0], [0], 0, 9) for index in range(2)]


def make_logits(*tokens):
    return torch.nn.functional.one_hot(torch.tensor(tokens), 8).float().log()


def compute_bias(*results, step_indices=None):
    """Return each request's bias after `results`, by default observed one per engine step."""
    mapping = VocabMapping(None, 10, 9, torch.device("cpu"))
    proposer = DraftModelProposer(SimpleNamespace(runner=None, vocab_mapping=mapping))
    for request in REQUESTS:
        request.reset_state()
    for indices in step_indices or [[index] for index in range(len(results))]:
        observed = [VerificationResult(*results[index], gain=1) for index in indices]
        proposer.observe(observed, StepCostModel(TARGET_PROFILE, REQUESTS, 0, 8))
    return proposer._logit_bias.compute_bias(REQUESTS)


def test_only_rejected_nodes_add_bias_and_only_to_their_request():
    bias = compute_bias((REQUESTS[1], DraftTree.from_chain([1, 2]), [1, 3], make_logits(1, 3, 5)))
    assert bias.nonzero().tolist() == [[1, 5]]


def test_bias_decays():
    results = [
        (REQUESTS[0], DraftTree.from_chain([2]), [1], make_logits(1, token)) for token in (4, 5)
    ]
    bias = compute_bias(*results)[0]
    assert 0 < bias[4] < bias[5]


def test_a_step_without_the_drafter_adds_no_bias():
    assert not compute_bias(
        (REQUESTS[0], DraftTree.from_chain([2], DraftSource.LOOKUP), [1], make_logits(1, 5))
    ).any()


def test_nan_at_a_rejected_node_does_not_reach_the_drafter():
    logits = make_logits(1, 5)
    logits[1, 2] = torch.nan
    assert compute_bias((REQUESTS[0], DraftTree.from_chain([2]), [1], logits)).isfinite().all()


def test_bias_is_batch_invariant():
    nan_logits = make_logits(1, 3, 5, 6)
    nan_logits[2, 0] = torch.nan
    first = (REQUESTS[0], DraftTree.from_chain([1, 2, 4]), [1, 3], nan_logits)
    second = (REQUESTS[1], DraftTree.from_chain([2]), [1], make_logits(1, 4))
    batched = compute_bias(first, second, step_indices=[[0, 1]])
    assert batched.nonzero().tolist() == [[0, 6], [1, 4]]
    assert torch.equal(batched, compute_bias(first, second))
