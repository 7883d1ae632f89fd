"""Whole continuations of three tokens on a tiny vocabulary, against their exact probabilities."""

from collections import Counter
from itertools import product

import pytest
import torch
from scipy.stats import chisquare, kstest
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import usd
from tests.model_factories import (
    make_batch,
    make_byte_tokenizer,
    make_perturbed_copy,
    make_tiny_model,
)
from usd.core.rng import derive_key, sample_gumbel, sample_uniform
from usd.spec_decode import intersection_proposer

VOCAB_SIZE, PROMPT, SAMPLE_COUNT = 6, [1, 4, 2], 2000
WARPERS = (TemperatureLogitsWarper(1.5), TopKLogitsWarper(4), TopPLogitsWarper(0.9))


@torch.no_grad()
def compute_exact_probs(model):
    sequences = list(product(range(VOCAB_SIZE), repeat=3))
    # The first new token is never drafted, so it is forced, and the next three are counted.
    ids = torch.tensor([[*PROMPT, 3, *sequence] for sequence in sequences], device=model.device)
    logits = model(ids).logits[:, -4:-1].flatten(0, 1)
    for warper in WARPERS:
        logits = warper(None, logits)
    probs = logits.double().softmax(-1).gather(1, ids[:, -3:].reshape(-1, 1)).view(-1, 3).prod(1)
    pairs = zip(sequences, probs.tolist(), strict=True)
    return {sequence: prob for sequence, prob in pairs if prob}


def compute_p_value(model, **draft_options):
    ids = usd.generate(
        model,
        torch.tensor([PROMPT], device=model.device),
        **draft_options,
        do_sample=True,
        temperature=1.5,
        top_k=4,
        top_p=0.9,
        begin_suppress_tokens=[0, 1, 2, 4, 5],
        max_new_tokens=5,
        num_return_sequences=SAMPLE_COUNT,
        seed=0,
    )
    counts, probs = Counter(map(tuple, ids[:, -4:-1].tolist())), compute_exact_probs(model)
    assert counts.keys() <= probs.keys()
    frequent = [sequence for sequence, prob in probs.items() if prob * SAMPLE_COUNT >= 5]
    observed = [counts[sequence] for sequence in frequent]
    expected = [probs[sequence] * SAMPLE_COUNT for sequence in frequent]
    assert len(frequent) > 15
    return chisquare(
        [*observed, SAMPLE_COUNT + 1 - sum(observed)], [*expected, SAMPLE_COUNT + 1 - sum(expected)]
    ).pvalue


@pytest.fixture(scope="module")
def model():
    return make_tiny_model(vocabulary=VOCAB_SIZE, hidden_size=16, num_hidden_layers=1)


@pytest.mark.parametrize("method", ["text", "intersection"])
def test_samples_have_the_targets_distribution(model, method, steps):
    draft_options = {"assistant_model": make_perturbed_copy(model, 0.5), "num_assistant_tokens": 3}
    assert compute_p_value(model, method=method, **draft_options) > 0.001
    accepted = sum(len(step.accepted) for step in steps)
    assert SAMPLE_COUNT / 2 < accepted < 0.8 * sum(len(step.tree) for step in steps)


@pytest.mark.slow
def test_intersection_is_exact_where_vocabularies_overlap_in_part(model, steps):
    drafter = make_tiny_model(vocabulary=VOCAB_SIZE, hidden_size=16, num_hidden_layers=1, seed=1)
    tokenizers = {
        "tokenizer": make_byte_tokenizer("abcdef"),
        "assistant_tokenizer": make_byte_tokenizer("xdcbyf"),
    }
    draft_options = {"assistant_model": drafter, "num_assistant_tokens": 3, **tokenizers}
    assert compute_p_value(model, method="intersection", **draft_options) > 0.001
    assert {token for step in steps for token in step.tree.tokens} == {1, 2, 3, 5}


@pytest.mark.slow
def test_the_chi_square_test_fails_when_a_greedy_draft_is_verified_as_if_sampled(
    model, monkeypatch
):
    monkeypatch.setattr(intersection_proposer, "sample_categorical", lambda q, *_: q.argmax(-1))
    draft_options = {"assistant_model": make_perturbed_copy(model, 0.5), "num_assistant_tokens": 3}
    assert compute_p_value(model, method="intersection", **draft_options) < 1e-9


def test_intersection_drafts_nothing_where_no_mapped_mass_is_left(model, steps):
    tokenizers = {
        "tokenizer": make_byte_tokenizer("abcdef"),
        "assistant_tokenizer": make_byte_tokenizer("uvwxyz"),
    }
    options = {"method": "intersection", "num_assistant_tokens": 3, "max_new_tokens": 6}
    usd.generate(
        model, **make_batch(PROMPT), assistant_model=model, do_sample=True, **tokenizers, **options
    )
    assert [(len(step.tree), len(step.tokens)) for step in steps] == [(0, 1)] * 6


@pytest.mark.parametrize("counter_index", range(3))
def test_noise_is_gumbel_along_each_of_its_counters(counter_index):
    counters = [torch.tensor(derive_key(1)), torch.tensor(5), torch.tensor(7)]
    counters[counter_index] = (
        torch.arange(20000)
        if counter_index
        else torch.tensor([derive_key(n) for n in range(20000)])
    )
    noise = sample_gumbel(*counters)
    assert kstest(noise, "gumbel_r").pvalue > 0.001
    assert abs(torch.corrcoef(torch.stack([noise[1:], noise[:-1]]))[0, 1]) < 0.03


def test_noise_resolves_the_tail_that_selects_rare_tokens():
    values = sample_uniform(torch.tensor(3), torch.arange(40)[:, None], torch.arange(100_000))
    smallest = values.flatten().topk(20, largest=False).values.double() * 2**24
    assert (smallest != smallest.round()).all()  # Finer than a float32 uniform's grid.
    assert values.min() > 0 and values.max() < 1
