"""Which CUDA graphs are captured, and when."""

import pytest

import usd
from tests import model_factories
from tests.simulated import cuda
from tests.simulated.models import SMALL, TOKENIZER, make_pairs, move_to_device, record_warnings
from usd.kv_cache import prefix_cache
from usd.tools.feature_report import get_model_reports
from usd.worker.graphs import cuda_graph_runner
from usd.worker.profiling import latency_profile

OPTIONS = {"max_new_tokens": 6, "num_assistant_tokens": 2}


def get_disabled_reason(pair, name):
    return {path.name: path.reason for path in get_model_reports(pair)[0].fast_paths}[name]


@pytest.mark.slow
@pytest.mark.kinds("triton")
def test_prepared_pair_captures_nothing_when_its_cache_grows_or_is_cleared(gpu, monkeypatch):
    monkeypatch.setattr(prefix_cache, "SLOT_ALIGNMENT", 8)
    monkeypatch.setattr(cuda_graph_runner, "CAPTURE_SIZES", cuda_graph_runner.CAPTURE_SIZES[:4])
    host_pair, pair = make_pairs()
    pair.prepare()
    assert cuda.State.capture_count == 2 * len(cuda_graph_runner.CAPTURE_SIZES)
    runner, sizes = pair.get_workers()[0].runners.get_paged_runner(None), []
    for prompts in (["abc"], ["defgh", "ij"], ["k"]):
        replay_count, completions = cuda.State.replay_count, pair.complete_many(prompts, **OPTIONS)
        expected = [completion.text for completion in host_pair.complete_many(prompts, **OPTIONS)]
        assert [completion.text for completion in completions] == expected
        assert cuda.State.replay_count > replay_count
        sizes.append(runner.kv_cache.size)
        if len(prompts) > 1:
            pair.clear_cache()
    assert sizes[0] < sizes[1] > sizes[2]
    assert cuda.State.capture_count == 2 * len(cuda_graph_runner.CAPTURE_SIZES)


@pytest.mark.kinds("cuda")
def test_kv_cache_is_not_reallocated_for_graphs_without_triton(gpu, monkeypatch):
    monkeypatch.setattr(prefix_cache, "SLOT_ALIGNMENT", 8)
    _, pair = make_pairs()
    runner, sizes, capture_counts = pair.get_workers()[0].runners.get_paged_runner(None), [], []
    for prompt in ("abcde", "fghij", "klmno", "pqrst"):
        pair.complete(prompt, method="plain", max_new_tokens=6)
        sizes.append(runner.prefix_cache.size)
        capture_counts.append(cuda.State.capture_count)
    assert sizes[0] < sizes[-1] and capture_counts == [2] * 4


@pytest.mark.kinds("cuda")
def test_evicting_graphs_keeps_the_others_valid(gpu, monkeypatch):
    monkeypatch.setattr(cuda_graph_runner, "MAX_GRAPHS", 2)
    monkeypatch.setattr(cuda_graph_runner, "MIN_RESERVED_SLOTS", 8)
    monkeypatch.setattr(prefix_cache, "SLOT_ALIGNMENT", 8)
    host_pair, pair = make_pairs()
    with record_warnings() as messages:
        for length in (1, 3, 20, 7, 40, 2):
            prompt = "abcdefghij"[length % 7] * length
            assert (
                pair.complete(prompt, **OPTIONS).text == host_pair.complete(prompt, **OPTIONS).text
            )
    assert not messages and cuda.State.capture_count > 12
    assert len(pair.get_workers()[0].runners.get_paged_runner(None).kv_cache.graphs) == 2


@pytest.mark.kinds("cuda")
def test_model_with_host_sync_is_never_captured(gpu):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = model_factories.make_tiny_model(**SMALL, rope_parameters=rope)
    with record_warnings() as messages:
        pair = usd.Pair(move_to_device(model), TOKENIZER)
        texts = [pair.complete("a", max_new_tokens=6).text for _ in range(2)]
    assert texts == [usd.Pair(model, TOKENIZER).complete("a", max_new_tokens=6).text] * 2
    assert len(messages) == 1 and "synchronizes" in get_disabled_reason(pair, "CUDA graphs")
    assert cuda.State.capture_count == 0


@pytest.mark.kinds("cuda")
def test_host_sync_in_large_passes_keeps_the_graphs_of_small_ones(gpu, monkeypatch):
    host_pair, pair = make_pairs()
    mlp_class = type(pair.model.model.layers[0].mlp)

    def forward(self, states, original_forward=mlp_class.forward):
        if states.shape[1] > 4:
            states.sum().item()
        return original_forward(self, states)

    monkeypatch.setattr(mlp_class, "forward", forward)
    with record_warnings() as messages:
        expected = host_pair.complete("abcdefgh", method="plain", max_new_tokens=4)
        completion = pair.complete("abcdefgh", method="plain", max_new_tokens=4)
    assert completion.text == expected.text and not messages
    assert pair.get_workers()[0].runners.cuda_graphs.capture_sizes == (1, 2, 4)
    assert (cuda.State.capture_count, cuda.State.failed_capture_count) == (1, 0)


@pytest.mark.kinds("cuda")
def test_graphs_can_be_disabled(gpu):
    host_pair, pair = make_pairs(graphs=False)
    assert pair.complete("abc", **OPTIONS).text == host_pair.complete("abc", **OPTIONS).text
    assert (cuda.State.capture_count, get_disabled_reason(pair, "CUDA graphs")) == (
        0,
        "they are turned off",
    )


@pytest.mark.measured_costs
@pytest.mark.kinds("cuda")
def test_profiling_excludes_capture_time(gpu, monkeypatch):
    capture_counts = []

    def profile_latency(run_forward, max_token_count, broadcast):
        initial_count = cuda.State.capture_count
        for size in latency_profile.TOKEN_COUNTS:
            run_forward(size)
        capture_counts.append(cuda.State.capture_count - initial_count)
        return {1: 1.0, 2: 2.0}

    monkeypatch.setattr(latency_profile, "profile_forward_latency", profile_latency)
    make_pairs()[1].get_workers()[0].profiler.get_profile(True, refresh=True)
    assert capture_counts == [0]
    pass_count = len(cuda_graph_runner.CAPTURE_SIZES) + len(latency_profile.TOKEN_COUNTS)
    assert cuda.State.replay_count >= pass_count
