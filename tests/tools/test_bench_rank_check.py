"""The functions `bench`, `rank` and `check`."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

import usd
from tests.model_factories import SMOL, load_tokenizer, make_perturbed_copy, make_tiny_model_for
from usd.api.loading.loader import ModelLoader
from usd.spec_decode import intersection_proposer
from usd.spec_decode.draft_model import logit_bias
from usd.tools.bench import bench
from usd.tools.check import _classify_gap, _rescore, check
from usd.tools.rank import LOOKUP_ONLY, rank
from usd.worker.paged_model_runner import PagedModelRunner
from usd.worker.self_tests.capabilities import Capabilities

PROMPTS = ["Once upon a time", "The sea was"]


@pytest.fixture
def pair():
    model = make_tiny_model_for(load_tokenizer(SMOL))
    return usd.Pair(
        model, load_tokenizer(SMOL), make_perturbed_copy(model, 0.02), load_tokenizer(SMOL)
    )


def test_bench_runs_every_mode_and_compares_their_output(pair):
    result = bench(pair, PROMPTS, max_new_tokens=12, temperature=0)
    modes = {mode.mode: mode for mode in result.results}
    assert len(modes) >= 6
    assert all(mode.greedy_agreement == 1 and not mode.failures for mode in modes.values())
    assert modes["usd-plain"].tokens_per_pass == modes["transformers-plain"].tokens_per_pass == 1
    assert modes["usd-text"].tokens_per_pass > 1.5
    rates = [modes[name].tokens_per_second for name in ("usd-text", "usd-plain")]
    assert result.gain_from_speculation == pytest.approx(rates[0] / rates[1])


def test_bench_alternates_the_order_of_its_modes(pair, monkeypatch):
    methods, complete = [], pair.complete_many

    def record_method(*prompts, **options):
        methods.append(options["method"])
        return complete(*prompts, **options)

    monkeypatch.setattr(pair, "complete_many", record_method)
    bench(pair, PROMPTS, ["usd-text", "usd-plain"], max_new_tokens=2)
    assert methods[-4:] == ["text", "plain", "plain", "text"]


def test_bench_counts_failures(pair):
    modes = ["usd-text", "transformers-assisted"]
    text, assisted = bench(pair, PROMPTS, modes, batch_size=2, max_new_tokens=3, top_k=5).results
    assert (text.failures, text.greedy_agreement) == ([], None)
    assert len(assisted.failures) == 1
    assert assisted.tokens_per_second is assisted.text_speedup is None


@pytest.mark.slow
def test_rank_simulation_equals_a_real_run_without_logit_bias(checkpoint_directories, monkeypatch):
    options = {"max_new_tokens": 24, "temperature": 0.3}
    target = usd.load(checkpoint_directories["target"])
    good, random = checkpoint_directories["good"], checkpoint_directories["random"]
    loaded, load = [], ModelLoader.load_optimized_model

    def load_and_track(*args):
        gc.collect()
        assert not any(reference() for reference in loaded), "an earlier drafter is still in memory"
        model = load(*args)
        loaded.append(weakref.ref(model))
        return model

    with monkeypatch.context() as patch:
        patch.setattr(ModelLoader, "load_optimized_model", load_and_track)
        drafts = [random, "/no/such/path", good]
        ranking = rank(target, drafts, PROMPTS, **options)
    rows = {result.name: result for result in ranking.candidates}
    assert ranking.candidates[0].name == good and good in ranking.advice
    assert "/no/such/path" in rows["/no/such/path"].error
    assert rows[LOOKUP_ONLY].memory_bytes == 0
    assert rows[good].overlap == 1
    pair = usd.load(checkpoint_directories["target"], good)
    with monkeypatch.context() as patch:
        patch.setattr(logit_bias, "BIAS_WEIGHT", 0)  # A simulation lacks the logits for it.
        runs = [pair.complete(prompt, seed=seed, **options) for seed, prompt in enumerate(PROMPTS)]
    passes = sum(run.stats.passes for run in runs)
    assert rows[good].tokens_per_pass == 48 / passes
    assert "Use no drafter" in rank(target, [random], PROMPTS, **options).advice


@pytest.mark.slow
def test_check_passes_for_a_correct_pair(pair):
    result = check(pair, PROMPTS, max_new_tokens=24, top_p=0.9, repetition_penalty=1.2)
    assert result.passed and not result.differences
    assert [test.tokens for test in result.distributions] == [48, 48]


@pytest.mark.slow
def test_check_detects_a_runner_that_commits_the_wrong_slots(pair, monkeypatch):
    pair.prepare()
    commit = PagedModelRunner.commit_tokens

    def commit_reversed(runner, block_table, token_ids):
        if step_input := runner._step_inputs.get(block_table):
            step_input.node_slots.reverse()
        commit(runner, block_table, token_ids)

    monkeypatch.setattr(PagedModelRunner, "commit_tokens", commit_reversed)
    result = check(pair, PROMPTS)
    assert not result.passed
    for mismatch in result.differences:
        assert mismatch.cause == "fault" and mismatch.logit_gap > mismatch.tolerance
    assert result.differences


@pytest.mark.slow
def test_check_detects_a_biased_verifier(pair, monkeypatch):
    monkeypatch.setattr(intersection_proposer, "sample_categorical", lambda q, *_: q.argmax(-1))
    result = check(pair, PROMPTS)
    assert [test.passed for test in result.distributions] == [True, False] and not result.passed


@pytest.mark.parametrize(
    ("logits", "options", "cause"),
    [
        ({5: 9.0, 6: 8.9995}, {"temperature": 0}, "near tie"),
        ({5: 9.0, 6: 8.9}, {"temperature": 0}, "fault"),
        ({5: 9.0, 6: 7.9999, 7: 8.0}, {"temperature": 50, "top_k": 2, "seed": 0}, "cutoff"),
        ({5: 9.0, 6: 7.0, 7: 8.0}, {"temperature": 50, "top_k": 2, "seed": 0}, "fault"),
    ],
)
def test_check_distinguishes_rounding_from_an_error(pair, logits, options, cause):
    def set_logits(ids, scores):
        scores = torch.zeros_like(scores)
        scores[:, list(logits)] = torch.tensor(list(logits.values()), device=scores.device)
        return scores

    options = options | {"logits_processor": [set_logits]}
    request, processed = next(_rescore(pair, "Hi", [5], options=options))
    assert _classify_gap(request, processed, [5, 6], dtype=pair.model.dtype)[2] == cause


@pytest.mark.parametrize(
    ("resize", "ended_field"), [(lambda ids: ids[:-2], "got"), (lambda ids: [*ids, 5], "expected")]
)
def test_check_detects_an_output_of_the_wrong_length(pair, monkeypatch, resize, ended_field):
    complete = pair.complete

    def complete_and_resize(prompt, **options):
        output = complete(prompt, **options)
        return (
            output if "method" in options else replace(output, token_ids=resize(output.token_ids))
        )

    monkeypatch.setattr(pair, "complete", complete_and_resize)
    result = check(pair, PROMPTS[:1], max_new_tokens=6)
    actual = [(mismatch.cause, getattr(mismatch, ended_field)) for mismatch in result.differences]
    assert actual == [("fault", None)] * 2
    assert not result.passed


@pytest.mark.parametrize("is_invariant", [True, False])
def test_any_seeded_mismatch_fails_a_batch_invariant_target(pair, monkeypatch, is_invariant):
    complete = pair.complete

    def complete_and_reverse(prompt, **options):
        output = complete(prompt, **options)
        return output if "method" in options else replace(output, token_ids=output.token_ids[::-1])

    monkeypatch.setattr(pair, "complete", complete_and_reverse)
    monkeypatch.setattr("usd.tools.check._classify_gap", lambda *_, **__: (0.01, 0.1, "near tie"))
    monkeypatch.setattr(Capabilities, "is_batch_invariant", is_invariant)
    result = check(pair, PROMPTS[:1], max_new_tokens=6)
    causes = {mismatch.test: mismatch.cause for mismatch in result.differences}
    assert causes == {"greedy": "near tie", "seeded": "fault" if is_invariant else "near tie"}
    assert (result.same_bits, result.passed) == (is_invariant, not is_invariant)


def test_check_applies_the_pairs_stop_conditions_to_the_reference(pair):
    token_ids = pair.complete("Hi", max_new_tokens=3).token_ids
    first, _, third = (pair.tokenizer.decode(token) for token in token_ids)
    assert check(pair, ["Hi"], max_new_tokens=6, stop_strings=["Hi" + first, third]).passed
    short_context_pair = usd.Pair(
        make_tiny_model_for(pair.tokenizer, max_position_embeddings=8), pair.tokenizer
    )
    assert check(short_context_pair, PROMPTS[:1], max_new_tokens=12).passed
