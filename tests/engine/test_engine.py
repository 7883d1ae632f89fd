"""Any order of submits, steps, cancellations and evictions, on an undersized KV cache."""

from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import usd
from tests.model_factories import make_byte_tokenizer, make_perturbed_copy, make_tiny_model
from usd.kv_cache.prefix_cache import NO_PARENT
from usd.worker import paged_model_runner

LETTERS, SLOT_COUNT = "abcdefghijklmnopqrstuvwxyz", 48
PREFIXES = ([], [3, 4, 5, 6, 7, 8, 9], [3, 4, 5, 6] * 5)
OPTIONS = {
    "temperature": st.sampled_from([0, 0.8]),
    "num_assistant_tokens": st.sampled_from([1, 4]),
    "repetition_penalty": st.just(1.4),
    "frequency_penalty": st.just(0.7),
    "eos_token_id": st.just(5),
    "cache_whole_segments": st.just(True),
}


@cache
def make_pair_arguments(family):
    model = make_tiny_model(family, vocabulary=len(LETTERS))
    return model, make_byte_tokenizer(LETTERS), make_perturbed_copy(model)


def make_failing_processor(length):
    return lambda ids, scores: scores if ids.shape[1] < length else 1 / 0


class EngineStateMachine(RuleBasedStateMachine):
    def __init__(self, family):
        super().__init__()
        self.pair = usd.Pair(*make_pair_arguments(family), cache_tokens=SLOT_COUNT)
        self.reference = usd.Pair(*make_pair_arguments(family)[:2])
        self.pair.clear_cache()
        workers = self.pair.get_workers()
        self.runners = [worker.runners.get_paged_runner(SLOT_COUNT) for worker in workers]
        self.pending = []

    @rule(
        prefix=st.sampled_from(PREFIXES),
        suffix=st.lists(st.integers(0, 3), min_size=1, max_size=6),
        max_new_tokens=st.integers(1, 20),
        options=st.fixed_dictionaries({"seed": st.integers(0, 2)}, optional=OPTIONS),
        should_fail=st.sampled_from([False, False, False, True]),
    )
    def submit_request(self, prefix, suffix, max_new_tokens, options, should_fail):
        prompt, options = prefix + suffix, options | {"max_new_tokens": max_new_tokens}
        self.reference.get_workers()[0].runners.get_paged_runner(None).clear()
        plain_options = options | {"method": "plain", "num_assistant_tokens": None}
        expected = self.reference.complete(prompt, **plain_options).token_ids
        if should_fail and len(expected) > 2:
            options["logits_processor"], expected = [make_failing_processor(len(prompt) + 2)], None
        request = self.pair.submit(prompt, **options)
        self.pending.append({"request": request, "expected": expected, "cancelled": False})

    @precondition(lambda self: self.pending)
    @rule(index=st.integers(0, 99), step_count=st.integers(1, 3))
    def read_stream(self, index, step_count):
        """The stream is then left unread, so the request pauses and its slots can be evicted."""
        entry = self.pending[index % len(self.pending)]
        if entry["expected"] is not None:
            list(zip(range(step_count), entry["request"], strict=False))

    @precondition(lambda self: self.pending)
    @rule(index=st.integers(0, 99))
    def cancel_request(self, index):
        entry = self.pending[index % len(self.pending)]
        if entry["expected"] is not None:
            entry["request"].cancel()
            entry["cancelled"] = True

    @precondition(lambda self: self.pending)
    @rule(index=st.integers(0, 99))
    def finish_request(self, index):
        entry = self.pending.pop(index % len(self.pending))
        if entry["expected"] is None:
            with pytest.raises(ZeroDivisionError):
                entry["request"].result()
        elif (completion := entry["request"].result()).finish_reason == "cancelled":
            assert (
                entry["cancelled"]
                and completion.token_ids == entry["expected"][: len(completion.token_ids)]
            )
        else:
            assert completion.token_ids == entry["expected"]

    @rule()
    def clear_cache(self):
        self.pair.clear_cache()

    @invariant()
    def check_slot_accounting(self):
        assert self.runners[0].prefix_cache.size <= SLOT_COUNT
        for runner in self.runners:
            prefix_cache = runner.prefix_cache
            cached_slots = list(prefix_cache.children.values())
            slots = [*prefix_cache.free_slots, *cached_slots, *runner._speculative_slots]
            assert sorted(slots) == list(range(prefix_cache.size))
            assert (
                sorted(cached_slots) == np.flatnonzero(prefix_cache.parents != NO_PARENT).tolist()
            )
            for (parent, token), slot in prefix_cache.children.items():
                assert (prefix_cache.parents[slot], prefix_cache.keys[slot]) == (parent, token)
                assert parent < 0 or prefix_cache.parents[parent] != NO_PARENT

    def teardown(self):
        while self.pending:
            self.finish_request(0)
        self.check_slot_accounting()
        assert not self.pair._engine._schedulers


@pytest.mark.parametrize("family", ["llama", pytest.param("mistral", marks=pytest.mark.slow)])
def test_every_request_equals_its_unbatched_run_and_no_slot_leaks(family, monkeypatch):
    monkeypatch.setattr(paged_model_runner, "SMALL_CHUNK", 12)
    monkeypatch.setattr(paged_model_runner, "LARGE_CHUNK", 12)
    monkeypatch.setattr("usd.kv_cache.segments.BLOCK_SIZE", 4)
    hypothesis_settings = settings(
        max_examples=25,
        stateful_step_count=30,
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: EngineStateMachine(family), settings=hypothesis_settings)
