"""The token budget and the speculation policy, under fake latency profiles."""

import json
from dataclasses import replace
from statistics import mean
from unittest import mock

import pytest
import torch

import usd
from tests.model_factories import make_batch, make_perturbed_copy, make_tiny_model
from usd.core.draft_tree import DraftTree
from usd.core.request import Request
from usd.core.request_state import RequestState
from usd.engine.static_batch import StaticBatch
from usd.engine.static_scheduler import StaticBatchScheduler
from usd.engine.token_budget import allocate_by_probability
from usd.spec_decode.cost_model import StepCostModel
from usd.spec_decode.draft_model.acceptance_estimator import AcceptanceEstimator, estimate_probs
from usd.spec_decode.draft_model.context import DraftContext
from usd.spec_decode.policy import SpeculationPolicy, update_utility_stats
from usd.spec_decode.proposer import DraftBuilder, VerificationResult
from usd.worker.layer_replacement import CompilationConfig
from usd.worker.profiling import latency_profile
from usd.worker.profiling.latency_profile import LatencyProfile
from usd.worker.profiling.profiler import LatencyProfiler
from usd.worker.worker_cache import get_worker

CPU = LatencyProfile((1, 8, 32), (1.0, 1.2, 2.8))
GPU = LatencyProfile((1, 128), (1.0, 1.3))
ARITHMETIC_BOUND = LatencyProfile((1, 2), (1.0, 2.0))


def make_draft_profile(seconds):
    return LatencyProfile((1, 128), (seconds, 1.3 * seconds))


@pytest.fixture
def run_generation(monkeypatch, steps):
    """A function that returns the steps under two profiles, and in how many the drafter ran."""

    def generate(target_profile, draft_profile, perturbation=0.05, batch_size=1, **options):
        profiles = {"target": target_profile, "drafter": draft_profile}
        calls, advance_window = [], DraftContext.advance_window
        with monkeypatch.context() as patch:
            patch.setattr(LatencyProfiler, "get_profile", lambda self, *_: profiles[self.role])
            patch.setattr(
                DraftContext,
                "advance_window",
                lambda *args: calls.append(1) or advance_window(*args),
            )
            model = make_tiny_model(vocabulary=2000, spread=0.5)
            prompts = [[5, index + 6] for index in range(batch_size)]
            steps.clear()
            defaults = {
                "max_new_tokens": 100,
                "assistant_model": make_perturbed_copy(model, perturbation),
            }
            usd.generate(model, **make_batch(*prompts), **defaults | options)
        return list(steps), len(calls)

    return generate


def test_trees_are_larger_where_width_is_free(run_generation):
    sizes = [
        mean(len(step.tree) for step in run_generation(t, make_draft_profile(0.02))[0])
        for t in (CPU, GPU)
    ]
    assert 2 < sizes[0] < 16 and sizes[1] > 2 * sizes[0]


def test_trees_are_shallower_where_depth_costs(run_generation):
    depths = [
        mean(step.tree.depth for step in run_generation(GPU, make_draft_profile(c))[0])
        for c in (0.01, 0.3)
    ]
    assert depths[0] > depths[1] + 1 > 1.5


def test_a_long_context_gets_smaller_trees():
    profile, counts = replace(CPU, attention_time_ratio=1e-3), []
    for length in (10, 8000):
        cost_model = StepCostModel(
            profile, [Request(0, [1] * length, [1] * length, 0, 1000)], 0, 255
        )
        counts += allocate_by_probability([[0.8**depth for depth in range(1, 9)]], [0], cost_model)
    assert counts[0] > counts[1]


def test_a_batch_gets_smaller_trees(run_generation):
    sizes = [
        mean(
            len(step.tree)
            for step in run_generation(CPU, make_draft_profile(0.02), batch_size=n)[0]
        )
        for n in (1, 16)
    ]
    assert sizes[1] < sizes[0] / 2


@pytest.mark.parametrize("method", ["text", "intersection"])
def test_a_drafter_that_costs_more_than_the_target_never_runs(run_generation, method):
    assert run_generation(CPU, make_draft_profile(1.2), perturbation=0, method=method)[1] == 0


def test_nothing_is_drafted_where_a_node_costs_a_pass(run_generation):
    outputs, draft_count = run_generation(
        ARITHMETIC_BOUND, make_draft_profile(0.01), perturbation=0
    )
    assert draft_count == 0 and not any(step.tree for step in outputs)


@pytest.mark.parametrize("method", ["text", "intersection"])
def test_an_inaccurate_drafter_backs_off_exponentially(run_generation, method):
    short_run_count, long_run_count = (
        run_generation(
            CPU, make_draft_profile(0.1), perturbation=9, method=method, max_new_tokens=n
        )[1]
        for n in (60, 400)
    )
    assert short_run_count < long_run_count < short_run_count + 20 < 50


def test_the_backoff_ends_when_the_gain_exceeds_the_cost():
    request = Request(0, [1], [1], 0, 1000)

    def count_drafted_steps(gain):
        count = 0
        for step in range(200):
            cost_model = StepCostModel(CPU, [request], 0, 255)
            policy = SpeculationPolicy(make_draft_profile(0.1), cost_model)
            policy.select_drafts({DraftBuilder(request, 8): 1})
            is_drafted = bool(policy.drafts)
            tree = DraftTree.from_chain([2] * 3 * is_drafted)
            output_ids = [2] * is_drafted * int(gain + step % 2 / 2) + [3]
            result = VerificationResult(request, tree, output_ids, None, gain=len(output_ids))
            update_utility_stats([result], cost_model)
            cost_model.update_throughput({request: (len(tree), len(output_ids))})
            count += is_drafted
        return count

    assert count_drafted_steps(0) < 40
    count_drafted_steps(1.5)
    assert count_drafted_steps(1.5) == 200


def test_only_select_drafts_changes_the_request_and_the_step_cost():
    request = Request(0, [1], [1], 0, 1000)
    cost_model = StepCostModel(CPU, [request], 0, 255)
    policy = SpeculationPolicy(make_draft_profile(0.1), cost_model)
    assert request.state == RequestState() and cost_model.draft_cost == 0
    policy.select_drafts({DraftBuilder(request, 8): 1})
    assert request.state.draft_utility.step_cost == cost_model.draft_cost > 0


def test_a_static_batch_gets_as_many_nodes_as_its_shortest_row_can_use():
    requests = [Request(index, [1], [1], 0, 1000) for index in range(2)]
    requests[1].token_ids += [2, 3]
    high_probs, low_probs = [0.9, 0.8, 0.7], [0.001]
    scheduler = StaticBatchScheduler(StaticBatch(None, requests, None, 1))
    cost_model = StepCostModel(GPU, requests, 0, 255)
    assert scheduler.allocate_draft_tokens(
        requests, [high_probs, low_probs], [0, 0], cost_model
    ) == [3, 3]
    assert scheduler.allocate_draft_tokens(
        requests, [low_probs, high_probs], [0, 0], cost_model
    ) == [0, 0]


def test_nodes_go_to_the_requests_that_can_use_them():
    requests = [Request(index, [1], [1], 0, 1000) for index in range(3)]
    probs = [[0.9, 0.8, 0.7], [0.001, 0.001], [0.001, 0.001]]
    for max_nodes, expected in [(255, [3, 0, 1]), (3, [2, 0, 1])]:
        cost_model = StepCostModel(GPU, requests, prefill_tokens=0, max_nodes=max_nodes)
        assert allocate_by_probability(probs, [0, 0, 1], cost_model) == expected


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_the_noise_weight_is_fitted(weight):
    estimator, generator = AcceptanceEstimator(), torch.Generator().manual_seed(0)
    for _ in range(400):
        logits = (2 * torch.randn(10, generator=generator)).log_softmax(0)
        noise, unknown_noise = -torch.empty(2, 10).exponential_(generator=generator).log()
        label = int((logits + weight * noise + unknown_noise).argmax())
        estimator.update(logits.numpy(), noise.numpy(), label)
    weights = torch.tensor(estimator.weights, dtype=torch.float32)[None]
    candidates = torch.tensor([[[-1.0, -1.0]]]), torch.tensor([[[1.0, 0.0]]])
    noisy_prob, base_prob = estimate_probs(weights, *candidates).flatten()
    assert float((noisy_prob / base_prob).log()) == pytest.approx(weight, abs=0.25)


@pytest.mark.measured_costs
@pytest.mark.parametrize(
    "invalid_content", ["", "[1]", '{"1": 1}', '{"1": -1, "4": 2}', '{"1": NaN, "4": 1}']
)
def test_latency_is_profiled_once_and_again_if_its_file_is_invalid(
    invalid_content, tmp_path, monkeypatch
):
    monkeypatch.setenv("USD_CACHE_DIR", str(tmp_path))
    calls, profile_latency = [], latency_profile.profile_forward_latency
    monkeypatch.setattr(
        latency_profile,
        "profile_forward_latency",
        lambda *args, **kwargs: calls.append(1) or profile_latency(*args, **kwargs),
    )
    profiles = [
        get_worker(make_tiny_model(), "target", CompilationConfig()).profiler.get_profile(True)
        for _ in range(2)
    ]
    assert profiles[0] == profiles[1] and len(calls) == 1
    (path,) = tmp_path.iterdir()
    path.write_text(invalid_content)
    profile = get_worker(make_tiny_model(), "target", CompilationConfig()).profiler.get_profile(
        True
    )
    assert len(calls) == 2 and tuple(json.loads(path.read_text()).values()) == profile.seconds


def test_one_outlier_does_not_change_the_profile():
    clock, calls = [0.0], []

    def run_pass(size):
        calls.append(size)
        outlier_factor = {(1, 3): 0.5, (12, 4): 3.0}.get((size, calls.count(size)), 1)
        clock[0] += outlier_factor * max(0.01, size / 1000)

    with mock.patch.object(latency_profile.time, "perf_counter", lambda: clock[0]):
        profile = latency_profile.profile_forward_latency(run_pass, 32, lambda seconds: seconds)
    assert profile == pytest.approx({1: 0.01, 6: 0.01, 12: 0.012, 16: 0.016, 32: 0.032})


@pytest.mark.measured_costs
@pytest.mark.parametrize("family", ["llama", "t5", "lfm2"])
def test_an_unwritable_cache_directory_does_not_change_the_output(family, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("USD_CACHE_DIR", str(tmp_path / "file" / "directory"))
    model, inputs = make_tiny_model(family), make_batch([5, 6]) | {"max_new_tokens": 8}
    assert torch.equal(
        usd.generate(model, **inputs, assistant_model=model), model.generate(**inputs)
    )
