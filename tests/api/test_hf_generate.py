"""`usd.generate` against `model.generate`, option by option."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessor,
    StoppingCriteria,
    pipeline,
)

import usd
from tests.model_factories import (
    DEVICE,
    VOCAB_SIZE,
    Streamer,
    make_batch,
    make_perturbed_copy,
    make_tiny_model,
    make_tiny_pair,
)
from usd.models.signatures import get_cache_keyword

PROMPTS = ([5, 9, 33, 7, 5, 9, 21], [40, 2, 17], [8])
EOS_IDS = [15, 23]  # Rows reach one of these at different times.


@cache
def get_models(family="llama"):
    model = make_tiny_model(family)
    return model, make_perturbed_copy(model)


def generate_both(inputs, family="llama", **options):
    model, drafter = get_models(family)
    options = {"max_new_tokens": 24, **inputs, **options}
    return usd.generate(model, assistant_model=drafter, **options), model.generate(**options)


TOKEN_IDS = st.integers(2, VOCAB_SIZE - 1)
OPTIONS = {
    "eos_token_id": st.lists(TOKEN_IDS, min_size=1, max_size=4),
    "min_new_tokens": st.just(1),
    "repetition_penalty": st.sampled_from([0.7, 1.5]),
    "no_repeat_ngram_size": st.integers(1, 3),
    "bad_words_ids": st.lists(st.lists(TOKEN_IDS, min_size=1, max_size=2), min_size=1, max_size=3),
    "suppress_tokens": st.lists(TOKEN_IDS, min_size=1, max_size=9),
    "begin_suppress_tokens": st.lists(TOKEN_IDS, min_size=1, max_size=30),
    "sequence_bias": TOKEN_IDS.map(lambda token: [[[token], 3.0]]),
    "forced_eos_token_id": st.just(1),
    "encoder_repetition_penalty": st.just(1.5),
    "cache_implementation": st.sampled_from(["dynamic", "static"]),
    "use_cache": st.booleans(),
}
SAMPLING = {
    "temperature": st.sampled_from([0.3, 1.0, 1.5]),
    "top_k": st.sampled_from([0, 1, 5]),
    "top_p": st.sampled_from([0.5, 0.9]),
    "min_p": st.just(0.1),
    "typical_p": st.just(0.8),
    "num_return_sequences": st.integers(1, 2),
}


@settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    family=st.sampled_from(["llama", "mistral", "bloom"]),
    prompts=st.lists(st.lists(TOKEN_IDS, min_size=1, max_size=12), min_size=1, max_size=4),
    length=st.integers(1, 20),
    options=st.fixed_dictionaries({}, optional=OPTIONS),
    sampling=st.fixed_dictionaries({}, optional=SAMPLING),
)
def test_any_options_and_batch_give_plain_output(family, prompts, length, options, sampling):
    model, drafter = get_models(family)
    options |= make_batch(*prompts) | {"max_new_tokens": length}
    assert torch.equal(*generate_both({}, family, **options))
    options |= sampling | {"do_sample": True, "seed": 1}
    plain = usd.generate(model, **options, method="plain")
    assert torch.equal(usd.generate(model, **options, assistant_model=drafter), plain)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": None, "max_length": 15},
        {"min_new_tokens": 9, "eos_token_id": list(range(2, 30))},
        {"guidance_scale": 1.5},
        {"exponential_decay_length_penalty": (3, 1.5), "eos_token_id": 3},
        {"max_new_tokens": None, "generation_config": GenerationConfig(max_new_tokens=5)},
    ],
)
def test_options(options):
    assert torch.equal(*generate_both(make_batch(PROMPTS[0]), **options))


def test_inputs_that_are_not_left_padded_ids():
    assert torch.equal(*generate_both(make_batch(*PROMPTS, side="right")))
    embedded = get_models()[0].get_input_embeddings()(make_batch(PROMPTS[0])["input_ids"])
    assert torch.equal(*generate_both({"inputs_embeds": embedded}))
    assert torch.equal(*generate_both({}))
    position_ids = 3 * torch.arange(len(PROMPTS[0]), device=DEVICE)[None]
    assert torch.equal(*generate_both(make_batch(PROMPTS[0]), position_ids=position_ids))


def test_rows_accept_drafts_and_finish_independently(steps):
    actual, expected = generate_both(make_batch(*PROMPTS), eos_token_id=EOS_IDS)
    assert torch.equal(actual, expected)
    lengths = [[len(step.tokens) for step in steps if step.row == row] for row in range(3)]
    assert len({tuple(counts[:4]) for counts in lengths}) > 1
    assert len(set(map(sum, lengths))) > 1


def test_a_row_equals_its_unbatched_run():
    model, drafter = get_models()
    options = {"assistant_model": drafter, "do_sample": True, "max_new_tokens": 16}
    batched = usd.generate(model, **make_batch(*PROMPTS), seed=[4, 5, 6], **options)[:, -16:]
    for prompt, seed, row in zip(PROMPTS, [4, 5, 6], batched, strict=True):
        assert torch.equal(
            usd.generate(model, **make_batch(prompt), seed=seed, **options)[0, -16:], row
        )
    copies = usd.generate(
        model, **make_batch(PROMPTS[0]), seed=4, num_return_sequences=3, **options
    )
    assert torch.equal(copies[0, -16:], batched[0])
    assert len({tuple(row) for row in copies.tolist()}) == 3


def test_without_a_seed_torch_draws_one():
    def sample_with_seed(seed):
        torch.manual_seed(seed)
        return usd.generate(
            get_models()[0], **make_batch([5]), do_sample=True, max_new_tokens=12
        ).tolist()

    assert sample_with_seed(1) == sample_with_seed(1) != sample_with_seed(2)


@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2", "t5"])
def test_scores_and_logits_are_those_of_plain_decoding(family):
    flags = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    inputs = make_batch(*PROMPTS, side="right" if family == "t5" else "left")
    actual, expected = generate_both(
        inputs, family, repetition_penalty=1.3, eos_token_id=EOS_IDS, **flags
    )
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    assert torch.equal(actual.sequences, expected.sequences)
    for name in ("scores", "logits"):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-3, rtol=1e-3)


def test_sampled_scores_are_warped_as_transformers_warps_them():
    flags = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 1}
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.05}
    actual, expected = generate_both(
        make_batch(*PROMPTS), repetition_penalty=1.3, **sampling, **flags
    )
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2"])
@pytest.mark.parametrize("cache_origin", ["returned", "given"])
def test_a_cache_is_reusable_in_the_next_turn(family, cache_origin):
    model, drafter = get_models(family)
    keyword, inputs = get_cache_keyword(model), make_batch(*PROMPTS)
    options = {"max_new_tokens": 12, "assistant_model": drafter}
    if cache_origin == "given":
        cache = DynamicCache(config=model.config)
        first = usd.generate(model, **inputs, **options, **{keyword: cache})
    else:
        output = usd.generate(model, **inputs, **options, return_dict_in_generate=True)
        first, cache = output.sequences, output[keyword]
    assert cache.get_seq_length() == first.shape[1] - 1
    ids = torch.cat([first, first[:, -3:]], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 15), value=1)
    turn = {"input_ids": ids, "attention_mask": mask}
    expected = model.generate(**turn, max_new_tokens=12)
    hf_output = model.generate(**turn, max_new_tokens=12, **{keyword: copy.deepcopy(cache)})
    assert torch.equal(hf_output, expected)
    assert torch.equal(usd.generate(model, **turn, **options, **{keyword: cache}), expected)
    assert cache.get_seq_length() == expected.shape[1] - 1


@pytest.mark.parametrize("family", ["llama", "bloom", "lfm2"])
def test_a_cache_may_be_passed_with_only_the_new_ids(family):
    model, drafter = get_models(family)
    keyword, full_inputs = get_cache_keyword(model), make_batch(PROMPTS[0] * 3)
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(full_inputs["input_ids"][:, :6], **{keyword: cache})
    turn = full_inputs | {"input_ids": full_inputs["input_ids"][:, 6:], "max_new_tokens": 12}
    actual = usd.generate(model, **turn, assistant_model=drafter, **{keyword: cache})
    assert torch.equal(actual, model.generate(**full_inputs, max_new_tokens=12)[:, 6:])
    with pytest.raises(ValueError, match="none of the 21 ids is new"):
        usd.generate(model, **full_inputs, max_new_tokens=2, **{keyword: cache})


class StatefulProcessor(LogitsProcessor):
    """Bans each row's generated tokens, which it knows only from its earlier calls."""

    def __init__(self):
        self.calls = []

    def __call__(self, input_ids, scores):
        self.calls.append(input_ids.tolist())
        for call in self.calls[1:]:
            scores[range(len(call)), [row[-1] for row in call]] = -torch.inf
        return scores


class CallCountCriterion(StoppingCriteria):
    def __init__(self):
        self.calls = 0

    def __call__(self, input_ids, scores, **_):
        self.calls += 1
        return self.calls >= 7 + 3 * torch.arange(len(input_ids), device=input_ids.device)


@pytest.mark.parametrize("eos", [None, EOS_IDS])
def test_stateful_callbacks_receive_the_same_calls_as_in_transformers(eos, steps):
    model, drafter = get_models()
    options = make_batch(*PROMPTS) | {"max_new_tokens": 30, "eos_token_id": eos}
    results = []
    for generate in (model.generate, lambda **k: usd.generate(model, assistant_model=drafter, **k)):
        processor, criterion = StatefulProcessor(), CallCountCriterion()
        ids = generate(**options, logits_processor=[processor], stopping_criteria=[criterion])
        results.append((ids.tolist(), processor.calls, criterion.calls))
    assert results[0] == results[1]
    assert any(step.accepted for step in steps)


def test_each_row_obeys_its_own_allowed_tokens():
    def get_allowed_ids(row, ids):
        return list(range(10 * row + 2, 10 * row + 12))

    actual, expected = generate_both(make_batch(*PROMPTS), prefix_allowed_tokens_fn=get_allowed_ids)
    assert torch.equal(actual, expected)
    assert all(set(actual[row, 7:].tolist()) <= set(get_allowed_ids(row, None)) for row in range(3))


def test_a_streamer_receives_the_same_calls_as_in_transformers():
    model, drafter = get_models()
    options = make_batch(*PROMPTS) | {"max_new_tokens": 20, "eos_token_id": EOS_IDS}
    usd_streamer, hf_streamer = Streamer(), Streamer()
    usd.generate(model, **options, assistant_model=drafter, streamer=usd_streamer)
    model.generate(**options, streamer=hf_streamer)
    assert (usd_streamer.puts, usd_streamer.ended) == (hf_streamer.puts, 1)


def test_the_draft_depth_follows_num_assistant_tokens(steps):
    model, drafter = get_models()
    for depth in (2, 8):
        steps.clear()
        options = {"num_assistant_tokens": depth, "max_new_tokens": 40}
        usd.generate(model, **make_batch(PROMPTS[0]), assistant_model=drafter, **options)
        assert max(step.tree.depth for step in steps) == steps[1].tree.depth == depth


def test_a_pair_works_as_a_pipelines_custom_generate(steps):
    pair = make_tiny_pair()
    pipe = pipeline("text-generation", model=pair.model, tokenizer=pair.tokenizer, device=DEVICE)
    options = {"max_new_tokens": 10, "do_sample": False}
    expected = pipe("Once upon a time", **options)
    assert (
        pipe("Once upon a time", custom_generate=pair, num_assistant_tokens=2, **options)
        == expected
    )
    assert any(step.tree for step in steps)
    stop = pair.tokenizer.decode(steps[0].tokens)
    stopped = pipe("Once upon a time", custom_generate=pair, stop_strings=stop, **options)
    assert stopped[0]["generated_text"] == "Once upon a time" + stop
    usd_streamer, hf_streamer = Streamer(), Streamer()
    pipe("Once upon a time", streamer=hf_streamer, **options)
    pipe("Once upon a time", streamer=usd_streamer, custom_generate=pair, **options)
    assert (usd_streamer.puts, usd_streamer.ended) == (hf_streamer.puts, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "contrastive"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"cache_implementation": "quantized"}, "quantized"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"synced_gpus": True}, "synced_gpus"),
        ({"token_healing": True}, "token_healing"),
        ({"temprature": 1}, "temprature"),
        ({"method": "best"}, "method"),
        ({"method": "intersection"}, "needs a drafter"),
        ({"seed": [1, 2]}, "2 seeds for 1 rows"),
        ({"seed": 1.5}, "seed"),
        ({"num_assistant_tokens": 0}, "num_assistant_tokens"),
        ({"stop_strings": "a"}, "tokenizer"),
        ({"assistant_model": make_tiny_model(vocabulary=5000)}, "vocabularies differ"),
        ({"assistant_model": make_tiny_model(), "assistant_tokenizer": "any"}, "tokenizer="),
        (make_batch([]), "empty"),
        (make_batch([5, VOCAB_SIZE]), "64"),
        (make_batch([5] * 3000), "3000 tokens"),
    ],
)
def test_unsupported_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        usd.generate(get_models()[0], **make_batch([5, 6]) | {"max_new_tokens": 3} | options)


def test_an_ignored_option_warns():
    with pytest.warns(UserWarning, match="prompt_lookup_num_tokens has no effect"):
        usd.generate(
            get_models()[0], **make_batch([5]), prompt_lookup_num_tokens=3, max_new_tokens=3
        )


@pytest.mark.parametrize("do_sample", [False, True])
def test_nan_logits_never_become_a_token(do_sample):
    model = make_tiny_model()
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        usd.generate(model, **make_batch([5]), do_sample=do_sample, max_new_tokens=3)
