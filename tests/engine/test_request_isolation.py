"""One request's NaN, error, interrupt or size must not change another request's result."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import usd
from tests.api.test_submit import LETTERS, make_pair, make_random_text
from tests.model_factories import (
    DEVICE,
    make_batch,
    make_byte_tokenizer,
    make_perturbed_copy,
    make_tiny_model,
)
from usd.core.draft_tree import DraftTree
from usd.engine.signals import defer_signals
from usd.kv_cache.kv_tensors import KVCache
from usd.sampling.tree_verification import has_invalid_logits
from usd.spec_decode.ngram_proposer import NgramIndex
from usd.worker import hf_cache_model_runner, worker_cache
from usd.worker.hf_cache_model_runner import HFCacheModelRunner

NAN_LETTER = "z"
VALID_LETTERS = {"suppress_tokens": [LETTERS.index(NAN_LETTER)]}
FAMILIES = ["llama", "bloom"]  # Continuous batching, and static batching.


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A shell starts background processes with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def create_nan_pair(family, monkeypatch, backend=None):
    """Return a pair whose target computes NaN for `NAN_LETTER`, which no self-test input has."""
    if backend == "dense_mask":
        monkeypatch.setattr("usd.models.hf_compat.supports_custom_attention", lambda model: False)
    model = make_tiny_model(family, vocabulary=len(LETTERS))
    pair = usd.Pair(model, make_byte_tokenizer(LETTERS), make_perturbed_copy(model))
    pair.prepare()
    target, drafter = pair.get_workers()
    assert target.capabilities.supports_chains and backend in (
        None,
        target.capabilities.packed_forward and target.capabilities.packed_forward.backend,
    )
    model.get_input_embeddings().weight.data[LETTERS.index(NAN_LETTER)] = torch.inf
    monkeypatch.setattr(pair._proposer_factory, "get_workers", lambda *_, **__: [target, drafter])
    return pair


@pytest.mark.parametrize("backend", ["gather", "dense_mask"])
@pytest.mark.parametrize("options", [{}, VALID_LETTERS], ids=["no processor", "a processor"])
def test_nan_fails_only_the_request_that_holds_the_token(backend, options, monkeypatch):
    pair, options = create_nan_pair("gemma2", monkeypatch, backend), options | {"max_new_tokens": 6}
    prompts = ["abcdef", "hij"]
    options["eos_token_id"] = LETTERS.index(NAN_LETTER)  # So that it is no valid request's input.
    expected = [pair.complete(prompt, **options).token_ids for prompt in prompts]
    pair.clear_cache()
    invalid = pair.submit(f"abc{NAN_LETTER}d", **options)
    valid = pair.submit(prompts[1], cache_salt="other", **options)
    assert valid.result().token_ids == expected[1]
    with pytest.raises(ValueError, match="NaN"):
        invalid.result()
    assert pair.complete(prompts[0], **options).token_ids == expected[0], "it shares a prefix"


@pytest.mark.parametrize("family", ["gemma2", "bloom"])
def test_nan_in_a_rejected_draft_changes_nothing(family, monkeypatch):
    pair, options = create_nan_pair(family, monkeypatch), VALID_LETTERS | {"max_new_tokens": 8}
    expected = pair.complete("abc", method="plain", **options).text
    invalid_draft, nan_checks = DraftTree.from_chain([0, LETTERS.index(NAN_LETTER)]), []
    monkeypatch.setattr("usd.engine.step.build_draft_tree", lambda nodes: invalid_draft)
    monkeypatch.setattr(
        "usd.engine.step.has_invalid_logits",
        lambda *arguments: nan_checks.append(has_invalid_logits(*arguments)) or nan_checks[-1],
    )
    assert pair.complete("abc", num_assistant_tokens=2, **options).text == expected
    assert any(nan_checks)


def test_out_of_memory_fails_only_the_request_that_causes_it(monkeypatch):
    pair, reserve_slots = make_pair(), KVCache.reserve_slots
    expected = pair.complete("abc", max_new_tokens=20).token_ids
    target_spec = pair.get_workers()[0].capabilities.packed_forward.kv_cache_spec

    def reserve_at_most_1000_slots(kv_cache, size):
        if size > 1000 and kv_cache.spec is target_spec:
            raise torch.OutOfMemoryError("out of memory")
        reserve_slots(kv_cache, size)

    monkeypatch.setattr(KVCache, "reserve_slots", reserve_at_most_1000_slots)
    running = pair.submit("abc", max_new_tokens=20)
    pair.step()
    large, later = pair.submit(make_random_text(2000)), pair.submit("abc", max_new_tokens=20)
    assert running.result().token_ids == later.result().token_ids == expected
    with pytest.raises(torch.OutOfMemoryError):
        large.result()


def test_an_error_in_drafting_fails_only_its_request(monkeypatch):
    pair, find_matches = make_pair(), NgramIndex.find_matches
    expected = pair.complete("abc", max_new_tokens=20).token_ids
    monkeypatch.setattr(
        NgramIndex,
        "find_matches",
        lambda self, ids, depth: find_matches(self, ids, depth) if ids[0] < 9 else 1 / 0,
    )
    invalid, valid = (pair.submit(prompt, max_new_tokens=20) for prompt in ("xyz", "abc"))
    assert valid.result().token_ids == expected
    with pytest.raises(ZeroDivisionError):
        invalid.result()


def test_a_request_keeps_its_own_copy_of_the_messages():
    model, target_tokenizer = make_tiny_model(vocabulary=len(LETTERS)), make_byte_tokenizer(LETTERS)
    draft_tokenizer = make_byte_tokenizer(LETTERS)
    target_tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    draft_tokenizer.chat_template = "a" + target_tokenizer.chat_template
    pair = usd.Pair(model, target_tokenizer, make_perturbed_copy(model), draft_tokenizer)
    messages = [{"role": "user", "content": [{"type": "text", "text": "abc"}]}]
    expected = pair.complete(messages, max_new_tokens=20)
    request = pair.submit(messages, max_new_tokens=20)
    messages[0]["content"][0].clear()
    messages.append(None)
    completion = request.result()
    assert (completion.text, completion.stats.accepted) == (expected.text, expected.stats.accepted)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_short_prompt_does_not_wait_for_a_long_one(family, monkeypatch):
    monkeypatch.setattr("usd.worker.paged_model_runner.SMALL_CHUNK", 64)
    monkeypatch.setattr("usd.worker.paged_model_runner.LARGE_CHUNK", 64)
    monkeypatch.setattr(hf_cache_model_runner, "CHUNK_SIZE", 64)
    pair, options = make_pair(family, drafts=False), {"max_new_tokens": 1}
    prompt_ids = pair.encode(make_random_text(640)).ids
    expected = pair.model.generate(**make_batch(prompt_ids), **options)[0, -1:].tolist()
    long = pair.submit(prompt_ids, **options)
    pair.step()
    for seed in range(1, 20):  # The long prompt gets at least half of each chunk.
        short = [pair.submit(make_random_text(30, 100 * copy + seed), **options) for copy in (1, 2)]
        assert seed > 1 or not long.poll()
        pair.step()
        assert seed > 1 or short[0].poll()
    assert [progress.step.tokens for progress in long.poll()] == [expected]


@pytest.fixture
def small_cache(monkeypatch):
    """Prefill chunks of 32 tokens, and a KV cache that retains 256 tokens of finished sequences."""
    monkeypatch.setattr("usd.worker.paged_model_runner.SMALL_CHUNK", 32)
    monkeypatch.setattr("usd.worker.paged_model_runner.LARGE_CHUNK", 32)
    monkeypatch.setattr("usd.worker.runner_cache.MAX_RETAINED_TOKENS", 256)


def test_a_long_prefill_does_not_evict_the_one_that_shares_its_budget(small_cache):
    pair = make_pair(drafts=False)
    long, short = (pair.submit(make_random_text(n, n), max_new_tokens=1) for n in (480, 160))
    for _ in range(160 // 16):
        pair.step()
    assert short.poll() and not long.poll()


def test_two_pairs_of_one_target_do_not_evict_each_others_prefill(small_cache):
    first = make_pair(drafts=False)
    pairs = [first, usd.Pair(first.model, first.tokenizer)]
    requests = [
        pair.submit(make_random_text(320, seed), max_new_tokens=1)
        for seed, pair in enumerate(pairs)
    ]
    for pair in pairs * (320 // 32):
        pair.step()
    assert all(request.poll() for request in requests)


@pytest.mark.parametrize("cache_tokens", [None, 400])
def test_a_retried_prefill_and_a_later_one_both_finish(cache_tokens, small_cache, monkeypatch):
    pair = make_pair(drafts=False, cache_tokens=cache_tokens)
    requests = [pair.submit(make_random_text(n, n), max_new_tokens=1) for n in (320, 5)]
    with monkeypatch.context() as patch:
        patch.setattr(KVCache, "reserve_slots", lambda *_: 1 / 0)
        pair.step()
    requests.append(pair.submit(make_random_text(321), max_new_tokens=1))
    for _ in range(25):
        pair.step()
    assert all(request.poll() for request in requests)


def test_a_call_with_many_choices_on_chains_does_not_starve_a_later_call(monkeypatch):
    monkeypatch.setattr("usd.engine.engine.MAX_SCHEDULERS", 3)
    pair = make_pair("bloom", drafts=False)
    processor = pair.create_input_processor(["abc"] * 3, max_new_tokens=50)
    choices = [pair.submit_prepared(processor, *processor.create_request(n)) for n in range(3)]
    later = pair.submit("xyz", max_new_tokens=1)
    pair.step()
    assert later.poll() and [bool(choice.poll()) for choice in choices] == [True, True, False]


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA does not survive a fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_signals_are_deferred_handles_its_first_signal():
    def fork_and_wait():
        if not (process_id := os.fork()):
            try:
                signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
            finally:
                os._exit(sys.exception() is None)
        return os.waitpid(process_id, 0)[1]

    with defer_signals(), ThreadPoolExecutor(1) as threads:
        assert threads.submit(fork_and_wait).result() == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_ctrl_c_during_another_requests_sampling_does_not_affect_that_request(family):
    pair = make_pair(family)
    expected = pair.complete("abc", max_new_tokens=20).token_ids
    handler = signal.getsignal(signal.SIGINT)

    def raise_sigint(ids, scores):
        if ids.shape[1] == 8:
            signal.raise_signal(signal.SIGINT)
        return scores

    other = pair.submit("abc", max_new_tokens=20, logits_processor=[raise_sigint])
    with pytest.raises(KeyboardInterrupt):
        pair.complete("xyz", max_new_tokens=200)
    assert other.result().token_ids == expected
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_second_ctrl_c_interrupts_at_once_and_reaches_no_other_request():
    pair, calls = make_pair(), []

    def raise_sigint_twice(ids, scores):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            calls.append("returned")

    other = pair.submit("abc", logits_processor=[raise_sigint_twice])
    with pytest.raises(KeyboardInterrupt):
        pair.complete("xyz")
    assert calls == ["returned"]
    with pytest.raises(RuntimeError, match="KeyboardInterrupt interrupted"):
        other.result()


def test_a_request_in_a_static_batch_resumes_after_an_interrupted_forward_pass(monkeypatch):
    pair, calls = make_pair("lfm2", drafts=False), []
    run_forward = HFCacheModelRunner._run_forward
    expected = pair.complete("abc", max_new_tokens=20).token_ids

    def interrupt_fifth_pass(*arguments):
        logits = run_forward(*arguments)
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return logits

    monkeypatch.setattr(HFCacheModelRunner, "_run_forward", interrupt_fifth_pass)
    request = pair.submit("abc", max_new_tokens=20)
    with pytest.raises(KeyboardInterrupt):
        request.result()
    assert request.result().token_ids == expected


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA does not survive a fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_child_forked_during_another_threads_step_can_use_the_pair(family):
    pair, in_step, forked = make_pair(family), threading.Event(), threading.Event()
    expected = pair.complete("abc", max_new_tokens=8).token_ids

    def block_step(ids, scores):
        in_step.set()
        forked.wait()
        return scores

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(
        target=lambda: sender.send(pair.complete("abc", max_new_tokens=8).token_ids)
    )
    with ThreadPoolExecutor(1) as thread_pool:
        parent = thread_pool.submit(
            pair.complete, "abc", max_new_tokens=8, logits_processor=[block_step]
        )
        in_step.wait()
        child.start()
        forked.set()
        try:
            assert receiver.poll(60) and receiver.recv() == expected == parent.result().token_ids
        finally:
            child.kill()
            child.join()


def test_a_list_of_prompts_fingerprints_each_model_once(monkeypatch):
    pair, roles, get_fingerprint = make_pair(), [], worker_cache._get_fingerprint
    monkeypatch.setattr(
        worker_cache,
        "_get_fingerprint",
        lambda model, role: roles.append(role) or get_fingerprint(model, role),
    )
    pair.complete_many(["abc", "de", "f"], max_new_tokens=2)
    assert roles == ["target", "drafter"]
