"""Concurrent requests on one pair: shared forward passes, prefix caching and isolation."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import usd
from tests.conftest import DRAFTER_PROFILE, set_latency_profiles
from tests.model_factories import make_byte_tokenizer, make_perturbed_copy, make_tiny_model
from usd.worker.packed_forward import PackedForward
from usd.worker.paged_model_runner import SMALL_CHUNK
from usd.worker.profiling.latency_profile import LatencyProfile

LETTERS = "abcdefghijklmnopqrstuvwxyz"


def make_pair(family="llama", drafts=True, **options):
    model = make_tiny_model(family, vocabulary=len(LETTERS), max_position_embeddings=8192)
    pair = usd.Pair(
        model,
        make_byte_tokenizer(LETTERS),
        make_perturbed_copy(model) if drafts else None,
        **options,
    )
    pair.prepare()
    return pair


def make_random_text(count, seed=0):
    return "".join(random.Random(seed).choices(LETTERS, k=count))


@pytest.fixture
def record_batches(monkeypatch):
    """Given a worker, return a function that lists the `ForwardBatch`es that it has run since."""
    recorded, forward = [], PackedForward.__call__

    def record_forward(self, kv_cache, batch):
        recorded.append((self, batch))
        return forward(self, kv_cache, batch)

    monkeypatch.setattr(PackedForward, "__call__", record_forward)

    def start_recording(worker):
        start = len(recorded)
        return lambda: [
            batch
            for owner, batch in recorded[start:]
            if owner is worker.capabilities.packed_forward
        ]

    return start_recording


def test_requests_with_their_own_options_share_passes(record_batches):
    pair = make_pair()
    options = [
        {"max_new_tokens": 30},
        {"max_new_tokens": 20, "temperature": 0.7, "seed": 1, "logprobs": 2},
        {"max_new_tokens": 25, "top_k": 3, "seed": 2, "method": "plain", "presence_penalty": 1},
        {"max_new_tokens": 9, "method": "intersection", "num_assistant_tokens": 2},
    ]
    expected = [
        pair.complete(make_random_text(5, n), **kwargs).token_ids
        for n, kwargs in enumerate(options)
    ]
    get_batches = record_batches(pair.get_workers()[0])
    handles = [pair.submit(make_random_text(5, n), **kwargs) for n, kwargs in enumerate(options)]
    completions = [handle.result() for handle in handles]
    assert [completion.token_ids for completion in completions] == expected
    assert len(get_batches()) == max(completion.stats.passes for completion in completions) == 25
    assert "".join(output.text for output in handles[0]) == completions[0].text


def test_threads_share_passes(record_batches):
    pair, barrier = make_pair(), threading.Barrier(8)
    prompts = [make_random_text(6, seed) for seed in range(8)]
    expected = [completion.text for completion in pair.complete_many(prompts, max_new_tokens=60)]

    def complete(prompt):
        handle = pair.submit(prompt, max_new_tokens=60)
        barrier.wait()
        return handle.result().text if prompt < "n" else "".join(output.text for output in handle)

    get_batches = record_batches(pair.get_workers()[0])
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(complete, prompts)) == expected
    assert len(get_batches()[0].sequence_ranges) == 8


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_another_thread_cancels_a_request_that_is_being_waited_for(family):
    pair, running, cancelled = make_pair(family), threading.Event(), threading.Event()

    def block_until_cancelled(ids, scores):
        running.set()
        cancelled.wait()
        return scores

    handle = pair.submit("abc", max_new_tokens=500, logits_processor=[block_until_cancelled])
    with ThreadPoolExecutor(1) as threads:
        future = threads.submit(handle.result)
        running.wait()
        handle.cancel()
        cancelled.set()
        completion = future.result()
    assert completion.finish_reason == "cancelled"
    assert completion.token_ids == pair.complete("abc", max_new_tokens=1).token_ids


def test_a_request_cancelled_or_dropped_before_its_first_step_never_runs(record_batches):
    pair = make_pair()
    get_batches, handle = record_batches(pair.get_workers()[0]), pair.submit("abc")
    handle.cancel()
    pair.submit("def")
    assert (handle.result().text, handle.result().stats.tokens_per_pass) == ("", 0)
    pair.complete("ghi", max_new_tokens=5)
    assert {len(batch.sequence_ranges) for batch in get_batches()} == {1}


def test_an_unconsumed_stream_is_paused(record_batches):
    pair, options = make_pair(), {"max_new_tokens": 40, "method": "plain"}
    expected = pair.complete("abc", **options).text
    stream = pair.stream("abc", **options)
    start, get_batches = next(stream), record_batches(pair.get_workers()[0])
    pair.complete("xyz", **options)
    assert [len(batch.sequence_ranges) for batch in get_batches()] == [2, 2] + [1] * 38
    assert start + "".join(stream) == expected


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_processor_error_fails_only_its_request(family):
    pair = make_pair(family)
    expected = pair.complete("abc", max_new_tokens=20).text
    failing = [lambda ids, scores: scores if ids.shape[1] < 6 else 1 / 0]
    failing_handle, healthy_handle = (
        pair.submit("xyz", logits_processor=failing),
        pair.submit("abc", max_new_tokens=20),
    )
    assert healthy_handle.result().text == expected
    for consume in (failing_handle.result, lambda: list(failing_handle)):
        with pytest.raises(ZeroDivisionError):
            consume()


def test_an_interrupted_pass_does_not_affect_other_requests(monkeypatch):
    pair, forward, remaining_passes = make_pair(), PackedForward.__call__, [6]
    expected = pair.complete("abc", max_new_tokens=40).text
    pair.clear_cache()

    def interrupt_forward(*args):
        remaining_passes[0] -= 1
        if not remaining_passes[0]:
            raise KeyboardInterrupt
        return forward(*args)

    monkeypatch.setattr(PackedForward, "__call__", interrupt_forward)
    other = pair.submit("abc", max_new_tokens=40)
    with pytest.raises(KeyboardInterrupt):
        pair.complete("xyz", max_new_tokens=40)
    assert other.result().text == expected


def test_a_reentrant_call_from_a_processor_raises():
    pair = make_pair()
    with pytest.raises(RuntimeError, match="from within"):
        pair.complete("abc", logits_processor=[lambda *_: pair.complete("x")])


def test_other_requests_decode_during_a_chunked_prefill(record_batches):
    pair = make_pair(drafts=False)
    chunk_size = pair.get_workers()[0].runners.get_paged_runner(None).chunk_size
    decoding_handle = pair.submit("abc", max_new_tokens=50, method="plain")
    get_batches = record_batches(pair.get_workers()[0])
    pair.complete(make_random_text(min(8000, 8 * chunk_size - 9)), max_new_tokens=1)
    assert all(
        len(batch.input_ids) <= chunk_size + 1 and len(batch.sequence_ranges) == 2
        for batch in get_batches()
    )
    decoding_handle.cancel()
    assert decoding_handle.result().stats.tokens == len(get_batches()) > 1


def test_a_finished_row_is_replaced(record_batches):
    pair, prompts = make_pair(drafts=False), [make_random_text(4, seed) for seed in range(12)]
    get_batches = record_batches(pair.get_workers()[0])
    completions = pair.complete_many(
        prompts, batch_size=3, eos_token_id=[1, 2, 3], method="plain", max_new_tokens=30
    )
    sizes = [len(batch.sequence_ranges) for batch in get_batches()]
    lengths = [completion.stats.tokens for completion in completions]
    assert len(set(lengths)) > 3
    assert sizes[0] == 3 and sizes == sorted(sizes, reverse=True) and sum(sizes) == sum(lengths)


def test_both_models_prefill_a_shared_prefix_once(record_batches):
    pair, system = make_pair(), make_random_text(600)
    prompts = [system + make_random_text(20, seed) for seed in range(1, 61)]
    distinct = len({prompt[:end] for prompt in prompts for end in range(1, 621)})
    drafter_batches = record_batches(pair.get_workers()[1])
    completions = pair.complete_many(prompts, max_new_tokens=3, num_assistant_tokens=1)
    assert {completion.stats.prompt_tokens for completion in completions} == {620}
    assert (
        distinct
        <= sum(620 - completion.stats.cached_tokens for completion in completions)
        <= 1.1 * distinct
    )
    assert distinct < sum(len(batch.input_ids) for batch in drafter_batches()) <= 1.1 * distinct
    pair.complete(make_random_text(700, 99), max_new_tokens=3)
    target_batches = record_batches(pair.get_workers()[0])
    assert pair.complete(system + "zz", max_new_tokens=1).stats.cached_tokens >= 600
    assert [len(batch.input_ids) for batch in target_batches()] in ([1], [2])


def test_the_hf_cache_runner_reports_cached_tokens():
    pair = make_pair("bloom")
    stats = [pair.complete(make_random_text(100) + end, max_new_tokens=2).stats for end in "ab"]
    assert [entry.cached_tokens for entry in stats] == [0, 100]


def test_one_long_prompt_costs_short_ones_no_memory():
    def count_slots(prompts, **options):
        pair = make_pair(drafts=False)
        pair.complete_many(prompts, max_new_tokens=16, **options)
        return pair.get_workers()[0].runners.get_paged_runner(None).kv_cache.size

    long, short = [make_random_text(4000)], [make_random_text(20, seed) for seed in range(1, 32)]
    max_slots = 1.3 * (count_slots(long) + count_slots(short))
    assert count_slots(long + short) <= max_slots and count_slots(short + long) <= max_slots
    assert count_slots(long + short, batch_size=1) <= max_slots, (
        "the long prompt has finished, and stays cached"
    )


def test_a_full_cache_evicts_lru_sequences_and_queues_requests():
    pair, prompts = make_pair(cache_tokens=100), [make_random_text(30, seed) for seed in range(8)]
    expected = make_pair().complete_many(prompts, max_new_tokens=50)
    completions = pair.complete_many(prompts, max_new_tokens=50)
    assert [completion.token_ids for completion in completions] == [
        completion.token_ids for completion in expected
    ]
    assert pair.get_workers()[0].runners.get_paged_runner(100).kv_cache.size == 100
    indices = [0, 1, 2, 0, 3, 0, 1]
    stats = [pair.complete(prompts[n], max_new_tokens=1).stats for n in indices]
    assert [entry.cached_tokens > 20 for entry in stats[3:]] == [True, False, True, False]


def test_a_request_larger_than_the_cache_is_rejected_on_submit():
    pair = make_pair(cache_tokens=100)
    with pytest.raises(ValueError, match="never fit in cache_tokens=100"):
        pair.submit(make_random_text(60), max_new_tokens=41)
    with pytest.raises(ValueError, match="never fit"):
        pair.progress(["a"] * 50 + [make_random_text(99)], max_new_tokens=2)
    with pytest.raises(ValueError, match="cache_tokens"):
        make_pair(cache_tokens=0)


def test_the_token_budget_goes_to_the_request_with_acceptable_drafts(monkeypatch, steps):
    set_latency_profiles(monkeypatch, LatencyProfile((1, 2), (1.0, 1.1)), DRAFTER_PROFILE)
    pair, cycle_ids = make_pair(drafts=False), [0, 1, 2, 3, 4] * 30
    get_allowed = [lambda ids: [cycle_ids[len(ids)]], lambda ids: [len(ids) % 26]]
    pair.complete_many(
        [cycle_ids[:40], [0]],
        max_new_tokens=24,
        prefix_allowed_tokens_fn=lambda row, ids: get_allowed[row](ids),
    )
    sizes = [max(len(step.tree) for step in steps if step.row == row) for row in (0, 1)]
    assert sizes[0] >= 10 and sizes[1] == 0


def test_a_callers_processor_still_gets_the_whole_batch():
    pair, shapes = make_pair(), []
    spy = [lambda ids, scores: shapes.append(tuple(ids.shape)) or scores]
    pair.complete_many(["abc", "a"], max_new_tokens=4, logits_processor=spy)
    assert shapes == [(2, 3), (2, 4), (2, 5), (2, 6)]


def test_a_request_keeps_its_autocast_state_whoever_runs_the_step():
    pair = make_pair(drafts=False)
    options = {"max_new_tokens": 2, "logprobs": 0}
    handle = pair.submit("abc", **options)
    with torch.autocast(pair.model.device.type, torch.bfloat16):
        actual = handle.result()
    pair.clear_cache()
    assert actual.logprobs == pair.complete("abc", **options).logprobs


def count_objects_after(pair, count):
    """Return the live object count after `count` requests, some cancelled or failing."""
    failing = [lambda ids, scores: 1 / 0]
    for _ in range(count // 5):
        prompts = [make_random_text(12, random.random()) for _ in range(5)]
        handles = [pair.submit(prompt, max_new_tokens=4) for prompt in prompts[:4]]
        failing_handle = pair.submit(prompts[4], max_new_tokens=4, logits_processor=failing)
        next(iter(handles[0]))
        handles[0].cancel()
        assert handles[1].result().stats.tokens == 4
        with pytest.raises(ZeroDivisionError):
            failing_handle.result()
    pair.complete("a", max_new_tokens=4)
    gc.collect()
    return len(gc.get_objects())


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_memory_is_bounded(count, monkeypatch):
    # The graph cache is then full from the start.
    monkeypatch.setattr("usd.worker.graphs.cpu_graph_runner.MAX_GRAPHS", 1)
    pair = make_pair(cache_tokens=SMALL_CHUNK)
    assert -count_objects_after(pair, 100) + count_objects_after(pair, count) < 100
    runners = [worker.runners.get_paged_runner(SMALL_CHUNK) for worker in pair.get_workers()]
    assert [runner.kv_cache.size for runner in runners] == [256, 256]
