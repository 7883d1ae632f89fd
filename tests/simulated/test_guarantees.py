"""On a device, a pair generates the same tokens as on the host."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import usd
from tests import model_factories
from tests.sampling import test_distribution
from tests.simulated import cuda
from tests.simulated.device import DEVICE, State
from tests.simulated.models import (
    SAMPLING,
    SMALL,
    TOKENIZER,
    make_pairs,
    move_to_device,
    record_warnings,
)
from usd.sampling import tree_verification
from usd.worker.graphs import cuda_graph_runner

PROMPTS = ["abcabdabc", "Hello", "x1y2x1y2x1y"]
DRAFT_OPTIONS = {"max_new_tokens": 8, "num_assistant_tokens": 2}
MIXED_OPTIONS = [
    {},
    SAMPLING,
    {"repetition_penalty": 1.5},
    {"temperature": 1.4, "top_k": 5, "min_p": 0.05, "seed": 2},
    SAMPLING | {"method": "intersection"},
    {"presence_penalty": 0.7, "logprobs": 2},
]


def assert_same_tokens(results, expected):
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_greedy_and_seeded_outputs_equal_the_hosts(gpu, family, monkeypatch):
    layer_count = 1 if family == "llama" else 2  # Gemma has a sliding and a full layer.
    host_pair, pair = make_pairs(family, config=SMALL | {"num_hidden_layers": layer_count})
    expected = [
        host_pair.complete_many(PROMPTS, **DRAFT_OPTIONS, **options) for options in ({}, SAMPLING)
    ]
    # Verification must stay on the device, without the per-node fallback on the host.
    monkeypatch.setattr(tree_verification, "_select_tokens", None)
    with record_warnings() as messages:
        for options, expected_completions in zip(({}, SAMPLING), expected, strict=True):
            assert_same_tokens(
                completions := pair.complete_many(PROMPTS, **DRAFT_OPTIONS, **options),
                expected_completions,
            )
    assert not messages and any(completion.stats.accepted for completion in completions)
    backend = pair.get_workers()[0].capabilities.packed_forward.backend
    assert backend == ("triton" if gpu == "triton" else "gather")
    assert bool(cuda.State.replay_count) == (gpu != "apple")


@pytest.mark.kinds("cuda")
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bloom", "lfm2", "t5"])
def test_other_families_equal_generate(gpu, family):
    model = model_factories.make_tiny_model(family)
    inputs = model_factories.make_batch([5, 9, 33, 7, 5, 9], [40, 2, 17])
    on_device = {name: tensor.to(DEVICE) for name, tensor in inputs.items()}
    token_ids = usd.generate(
        move_to_device(model),
        **on_device,
        assistant_model=move_to_device(model_factories.make_perturbed_copy(model)),
        **DRAFT_OPTIONS,
    )
    assert token_ids.tolist() == model.generate(**inputs, max_new_tokens=8).tolist()


def test_mixed_requests_share_passes(gpu):
    host_pair, pair = make_pairs()
    jobs = list(
        zip(PROMPTS * 2, [DRAFT_OPTIONS | options for options in MIXED_OPTIONS], strict=True)
    )
    requests = [pair.submit(prompt, **options) for prompt, options in jobs]
    completions = [request.result() for request in requests]
    expected = [host_pair.complete(prompt, **options) for prompt, options in jobs]
    assert_same_tokens(completions, expected)
    second_best_ids = [logprobs.top[1][0] for logprobs in completions[-1].logprobs]
    assert second_best_ids == [logprobs.top[1][0] for logprobs in expected[-1].logprobs]


@pytest.mark.parametrize("role", ["target", "drafter"])
@pytest.mark.parametrize("method", ["text", "intersection"])
def test_a_drafter_on_another_device(gpu, role, method):
    host_pair, pair = make_pairs(on_device=[role])
    options = DRAFT_OPTIONS | SAMPLING | {"method": method}
    assert_same_tokens(
        [pair.complete(PROMPTS[0], **options)], [host_pair.complete(PROMPTS[0], **options)]
    )


def test_evictions_from_a_small_prefix_cache(gpu):
    host_pair, pair = make_pairs(cache_tokens=32)
    prompts = [*PROMPTS, "Quite+other", PROMPTS[0]]
    completions = pair.complete_many(prompts, **DRAFT_OPTIONS)
    assert_same_tokens(completions, host_pair.complete_many(prompts, **DRAFT_OPTIONS))
    assert pair.get_workers()[0].runners.get_paged_runner(32).kv_cache.size == 32


def test_threads_capture_and_replay_for_two_pairs_at_once(gpu):
    (host_pair, first), (_, second) = make_pairs(), make_pairs()
    jobs = [(pair, prompt) for prompt in PROMPTS[:2] for pair in (first, second)]
    with ThreadPoolExecutor(len(jobs)) as executor:
        completions = list(
            executor.map(lambda job: job[0].complete(job[1], **DRAFT_OPTIONS, **SAMPLING), jobs)
        )
    assert_same_tokens(
        completions, [host_pair.complete(prompt, **DRAFT_OPTIONS, **SAMPLING) for _, prompt in jobs]
    )
    graph_runners = [
        worker.runners.cuda_graphs for worker in (*first.get_workers(), *second.get_workers())
    ]
    assert [graphs and graphs.disabled_reason for graphs in graph_runners] == [None] * 4


@pytest.mark.slow
@pytest.mark.kinds("cuda")
@pytest.mark.parametrize("method", ["text", "intersection"])
def test_samples_have_the_targets_distribution(gpu, method, monkeypatch):
    """The Triton sampler equals the reference sampler, so it needs no such test of its own."""
    monkeypatch.setattr(test_distribution, "SAMPLE_COUNT", 600)
    model = model_factories.make_tiny_model(
        vocabulary=test_distribution.VOCAB_SIZE, hidden_size=16, num_hidden_layers=1
    )
    draft_options = {
        "assistant_model": move_to_device(model_factories.make_perturbed_copy(model, 0.5)),
        "num_assistant_tokens": 3,
    }
    assert (
        test_distribution.compute_p_value(move_to_device(model), method=method, **draft_options)
        > 0.001
    )
    assert cuda.State.replay_count


@pytest.mark.kinds(pytest.param("triton", marks=pytest.mark.slow), "cuda")
@pytest.mark.parametrize("entry_point", ["pair", "generate"])
def test_engine_step_has_at_most_two_host_syncs_with_stop_strings(gpu, entry_point, steps):
    _, pair = make_pairs()
    inputs = {
        name: token_ids.to(DEVICE)
        for name, token_ids in model_factories.make_batch([5, 9, 33], [7, 5, 9]).items()
    }

    def count_syncs_and_steps(length):
        options = {"max_new_tokens": length, "stop_strings": ["QQQ"], "do_sample": True, **SAMPLING}
        initial_count = State.sync_count
        steps.clear()
        if entry_point == "pair":
            requests = [
                pair.submit(PROMPTS[0], **options),
                pair.submit(PROMPTS[1], **options | {"top_k": 3}),
                pair.submit(PROMPTS[2], max_new_tokens=length),
            ]
            step_count = max(request.result().stats.passes for request in requests)
        else:
            draft_options = {"assistant_model": pair.draft_model, "tokenizer": TOKENIZER}
            usd.generate(pair.model, **inputs, **draft_options, **options)
            step_count = max(sum(step.row == row for step in steps) for row in (0, 1))
        assert any(step.accepted for step in steps)
        return torch.tensor([State.sync_count - initial_count, step_count])

    pair.prepare()
    for length in (4, 12) if gpu == "cuda" else (4,):  # Self-tests and captures.
        count_syncs_and_steps(length)
    sync_count, step_count = count_syncs_and_steps(12) - count_syncs_and_steps(4)
    assert 0 < step_count <= sync_count <= 2 * step_count


@pytest.mark.kinds("apple")
def test_load_uses_the_accelerator_that_torch_reports(gpu, checkpoint_directories):
    pair, options = (
        usd.load(checkpoint_directories["target"], checkpoint_directories["random"]),
        DRAFT_OPTIONS | SAMPLING,
    )
    assert pair.model.device == pair.draft_model.device == DEVICE
    host_pair = usd.load(checkpoint_directories["target"], device="cpu")
    assert_same_tokens([pair.complete("Hi", **options)], [host_pair.complete("Hi", **options)])


@pytest.mark.slow
@pytest.mark.kinds("cuda")
def test_gpu_benchmark_script_completes(gpu, checkpoint_directories, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward, **_: forward)  # No backend for `sim`.
    monkeypatch.setattr(cuda_graph_runner, "CAPTURE_SIZES", cuda_graph_runner.CAPTURE_SIZES[:4])
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples/benchmarks/gpu.py"))
    assert not script["main"](checkpoint_directories["target"], checkpoint_directories["random"])
    output = capsys.readouterr().out
    assert "CUDA graphs: on" in output and "A drafter on the CPU passes the check: True" in output
    assert "failed" not in output
