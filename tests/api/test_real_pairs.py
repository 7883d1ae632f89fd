"""gpt2 and SmolLM2-135M, each drafting for the other, in fp32."""

import copy
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoTokenizer, LogitsProcessor

import usd
from tests.model_factories import (
    DISTIL,
    GPT2,
    SMOL,
    encode_batch,
    load_real_model,
    load_tokenizer,
    make_batch,
    make_tiny_model_for,
)
from usd.core.draft_tree import DraftSource
from usd.spec_decode.draft_model.context import DraftContext, ids_to_bytes
from vocab_maps import Vocabulary

PROMPTS = [
    "The old lighthouse keeper climbed the stairs and",
    "def fibonacci(n):\n    if n < 2:",
    "今天天气很好，我们",
    "I love it 😀😀🎉 😀",
    "Order 1234567 shipped",
    "one\r\ntwo\r\nthree\r\n",
    "<|endoftext|>",
]
COUNTING = "one two three four five " * 4 + "one"


def generate_and_compare(real_models, prompt, **options):
    model, tokenizer, drafter, draft_tokenizer = real_models
    shared = {
        "tokenizer": tokenizer,
        "max_new_tokens": 16,
        **encode_batch(tokenizer, prompt),
        **options,
    }
    draft_options = {"assistant_model": drafter, "assistant_tokenizer": draft_tokenizer}
    draft_options["num_assistant_tokens"] = shared.pop("num_assistant_tokens", None)
    actual = usd.generate(model, **shared, **draft_options)
    assert torch.equal(actual, model.generate(**shared))
    return actual[0, shared["input_ids"].shape[1] :].tolist()


def count_drafter_tokens(steps):
    return sum(DraftSource.DRAFTER in source for step in steps for source in step.sources)


@pytest.mark.slow
def test_greedy_output_equals_the_targets(real_models, steps):
    model, tokenizer, _, _ = real_models
    inputs = make_batch(*(tokenizer(prompt).input_ids for prompt in PROMPTS))
    rows = model.generate(**inputs, max_new_tokens=12)[:, -12:].tolist()
    eos = model.generation_config.eos_token_id
    expected = [row[: [*row, eos].index(eos) + 1] for row in rows]
    good_pair, random_model = usd.Pair(*real_models), make_tiny_model_for(real_models[3])
    for pair in (good_pair, usd.Pair(model, tokenizer, random_model, real_models[3])):
        steps.clear()
        for method in ("text", "intersection"):
            options = {"method": method, "max_new_tokens": 12, "num_assistant_tokens": 2}
            assert [
                completion.token_ids for completion in pair.complete_many(PROMPTS, **options)
            ] == expected
        assert (
            sum(DraftSource.DRAFTER in source for step in steps for source in step.tree.sources)
            > 100
        )
        assert (
            count_drafter_tokens(steps) > 30
            if pair is good_pair
            else count_drafter_tokens(steps) < 30
        )


@pytest.mark.slow
def test_a_seed_gives_the_same_text_with_any_drafter(real_models, steps):
    model, tokenizer, _, draft_tokenizer = real_models
    options = {"temperature": 0.8, "top_p": 0.95, "seed": 7, "max_new_tokens": 16}
    runs = [
        (usd.Pair(model, tokenizer), {"method": "plain"}),
        (usd.Pair(model, tokenizer), {}),
        (usd.Pair(*real_models), {}),
        (usd.Pair(*real_models), {"num_assistant_tokens": 1}),
        (
            usd.Pair(model, tokenizer, make_tiny_model_for(draft_tokenizer), draft_tokenizer),
            {"num_assistant_tokens": 5},
        ),
    ]
    texts = {pair.complete(PROMPTS[0], **options, **extra).text for pair, extra in runs}
    assert len(texts) == 1
    assert count_drafter_tokens(steps) >= 8


@pytest.mark.parametrize("method", ["text", "intersection"])
def test_self_drafting_preserves_the_sampling_distribution(method, steps):
    model, gpt2 = load_real_model(GPT2), load_tokenizer(GPT2)
    inputs, count = encode_batch(gpt2, "public int"), 96
    options = {"do_sample": True, "top_k": 3, "max_new_tokens": 3, "num_return_sequences": count}
    draft_options = {"assistant_model": model, "num_assistant_tokens": 1, "method": method}
    ids = usd.generate(model, **inputs, **options, **draft_options, seed=0)
    probabilities = {}
    with torch.no_grad():
        first = model(**inputs).logits[0, -1].topk(3)
        for token, p in zip(first.indices.tolist(), first.values.softmax(0), strict=True):
            second = model(**make_batch([*ids[0, :2].tolist(), token])).logits[0, -1].topk(3)
            for next_token, q in zip(
                second.indices.tolist(), second.values.softmax(0), strict=True
            ):
                probabilities[token, next_token] = float(p * q)
    counts = Counter(map(tuple, ids[:, 2:4].tolist()))
    expected = [count * p / sum(probabilities.values()) for p in probabilities.values()]
    assert chisquare([counts[key] for key in probabilities], expected).pvalue > 0.001
    assert count_drafter_tokens(steps) > count / 2


def test_the_draft_context_is_the_targets_text_with_one_bos(monkeypatch):
    draft_tokenizer = AutoTokenizer.from_pretrained(GPT2, add_bos_token=True)
    tokenizer, windows, advance = load_tokenizer(SMOL), [], DraftContext.advance_window

    def record_window(self, request):
        windows.append((list(request.token_ids), advance(self, request)[1]))
        return advance(self, request)

    monkeypatch.setattr(DraftContext, "advance_window", record_window)
    generate_and_compare(
        (load_real_model(SMOL), tokenizer, load_real_model(GPT2), draft_tokenizer),
        "a , b . do n't",
        num_assistant_tokens=2,
    )
    assert len(windows) > 3
    for target_ids, draft_ids in windows:
        text = ids_to_bytes(Vocabulary.from_tokenizer(tokenizer).token_bytes, target_ids).decode()
        assert draft_ids == draft_tokenizer(text).input_ids
        assert draft_ids.count(draft_tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("method", ["text", "intersection"])
@pytest.mark.parametrize("resized", ["drafter", "target"])
@pytest.mark.slow
def test_padding_rows_never_reach_the_other_model(resized, method, steps):
    models = {"target": load_real_model(GPT2), "drafter": load_real_model(DISTIL)}
    models[resized] = larger = copy.deepcopy(models[resized])
    larger.resize_token_embeddings(50304, mean_resizing=False)
    head_weight = larger.get_output_embeddings().weight.data
    head_weight[50257:] = head_weight[load_tokenizer(GPT2)(" two").input_ids[0]] * 0.99
    options = encode_batch(load_tokenizer(GPT2), COUNTING) | {"max_new_tokens": 12}
    expected = models["target"].generate(**options)
    draft_options = {
        "assistant_model": models["drafter"],
        "num_assistant_tokens": 3,
        "method": method,
    }
    assert torch.equal(usd.generate(models["target"], **options, **draft_options), expected)
    assert (50257 in expected) == (resized == "target")
    assert resized == "target" or max(token for s in steps for token in s.tree.tokens) < 50257
    assert any(step.accepted for step in steps)


def test_an_eos_inside_a_draft_finishes_the_request(real_models, steps):
    tokenizer = real_models[1]
    ids = generate_and_compare(
        real_models, COUNTING, eos_token_id=tokenizer(" four").input_ids, num_assistant_tokens=8
    )
    assert tokenizer.decode(ids) == " two three four"
    assert steps[-1].tree.depth == 8


def test_a_stop_string_inside_a_draft_finishes_the_request(real_models, steps):
    options = {"stop_strings": "ee fo", "num_assistant_tokens": 16, "max_new_tokens": 30}
    assert (
        real_models[1].decode(generate_and_compare(real_models, COUNTING, **options))
        == " two three four"
    )
    assert steps[-1].tree.depth == 16


@pytest.mark.slow
def test_a_repetition_penalty_counts_accepted_drafts(real_models):
    assert generate_and_compare(
        real_models, COUNTING, repetition_penalty=1.5
    ) != generate_and_compare(real_models, COUNTING)


def test_a_stateful_processor_is_called_once_for_each_token_in_order(real_models):
    _, tokenizer, _, _ = real_models
    digits = [tokenizer(digit).input_ids[0] for digit in "0123456789"]

    class DigitsAfterColon(LogitsProcessor):
        def __init__(self):
            self.lengths, self.saw_colon = [], False

        def __call__(self, input_ids, scores):
            self.lengths.append(input_ids.shape[1])
            self.saw_colon |= tokenizer.decode(input_ids[0, -1]) == ":"
            allowed = torch.full_like(scores, -torch.inf)
            allowed[:, digits] = 0
            return scores + allowed if self.saw_colon else scores

    processor, prompt = DigitsAfterColon(), "my name is: Al\n" * 3 + "my"
    completion = usd.Pair(*real_models).complete(
        prompt, logits_processor=[processor], max_new_tokens=10
    )
    start = len(tokenizer(prompt).input_ids)
    assert processor.lengths == list(range(start, start + 10))
    assert (
        completion.text.startswith(" name is:")
        and completion.text.removeprefix(" name is:").isdigit()
    )


@pytest.mark.parametrize("length", [1020, 1100])
@pytest.mark.slow
def test_a_sequence_longer_than_the_drafters_context_uses_a_sliding_window(length, steps):
    tokenizer = load_tokenizer(SMOL)
    story = "".join(f"On day {day} the boat came in, and we sold the fish. " for day in range(90))
    prompt = tokenizer.decode(tokenizer(story).input_ids[:length])
    generate_and_compare(
        (load_real_model(SMOL), tokenizer, load_real_model(GPT2), load_tokenizer(GPT2)),
        prompt,
        max_new_tokens=24,
    )
    assert count_drafter_tokens(steps[-3:])


def test_the_drafter_completes_a_token_that_the_target_stopped_inside(steps):
    """SmolLM2 tokenizes a year digit by digit, and gpt2 as one token."""
    pair = usd.Pair(
        load_real_model(SMOL), load_tokenizer(SMOL), load_real_model(GPT2), load_tokenizer(GPT2)
    )
    completion = pair.complete("The Second World War ended in the year 1", max_new_tokens=4)
    assert completion.text.startswith("945")
    assert steps[1].sources[:2] == [DraftSource.DRAFTER] * 2
