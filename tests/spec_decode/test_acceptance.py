"""Lower bounds on tokens per pass. A broken drafter changes no output, so only these detect it."""

import pytest

import usd
from tests.conftest import set_latency_profiles
from tests.model_factories import DEVICE, GPT2, SMOL, load_real_model, load_tokenizer
from usd.worker.profiling.latency_profile import LatencyProfile

PROMPTS = [
    "Explain how a rainbow forms.",
    "Write a Python function that merges two sorted lists.",
    "Summarize: The town council voted on Tuesday to rebuild the footbridge over the river, which "
    "has been closed since a flood damaged its northern pier in 2019.",
]
# Shaped like those of a 1.7B target on a CPU, so that the token budget has an effect.
TARGET_PROFILE = LatencyProfile((1, 6, 12, 32), (1.0, 1.1, 1.3, 2.4))
DRAFTER_PROFILE = LatencyProfile((1, 32), (0.06, 0.12))


def mark_slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.skipif(DEVICE != "cpu", reason="the policy chooses other widths on a GPU")
@pytest.mark.parametrize(
    ("target", "drafter", "options", "tokens_per_pass"),
    [
        (SMOL, GPT2, {"temperature": 0}, 2.83),
        (SMOL, GPT2, {"temperature": 0.7}, 2.48),
        mark_slow(SMOL, GPT2, {"temperature": 0.7, "method": "intersection"}, 1.68),
        mark_slow(SMOL, None, {"temperature": 0}, 1.43),
        mark_slow(GPT2, SMOL, {"temperature": 0.7}, 2.22),
    ],
)
def test_tokens_per_pass_does_not_regress(target, drafter, options, tokens_per_pass, monkeypatch):
    set_latency_profiles(monkeypatch, TARGET_PROFILE, DRAFTER_PROFILE)
    drafter_args = (load_real_model(drafter), load_tokenizer(drafter)) if drafter else ()
    pair = usd.Pair(load_real_model(target), load_tokenizer(target), *drafter_args)
    chats = [[{"role": "user", "content": text}] if target == SMOL else text for text in PROMPTS]
    stats = [pair.complete(chat, max_new_tokens=48, seed=1, **options).stats for chat in chats]
    actual = sum(stat.tokens for stat in stats) / sum(stat.passes for stat in stats)
    assert actual >= 0.95 * tokens_per_pass
