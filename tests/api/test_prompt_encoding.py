"""The token ids that a pair's target receives, and the text that its output decodes to."""

import copy
import random
from functools import cache

import pytest
from transformers import AutoTokenizer, WatermarkingConfig, pipeline

import usd
from tests.model_factories import (
    DEVICE,
    GPT2,
    SMOL,
    Streamer,
    load_tokenizer,
    make_batch,
    make_byte_tokenizer,
    make_perturbed_copy,
    make_tiny_model,
    make_tiny_model_for,
    make_tiny_pair,
)
from usd.spec_decode.draft_model.context import DraftContext

TOOLS = [{"type": "function", "function": {"name": "weather_at", "parameters": {}}}]
TEMPLATE = (
    "{{ bos_token }}{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
PARTS_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
)
CHAT = [{"role": "user", "content": "Name rivers."}]
PREFILLED_CHAT = [*CHAT, {"role": "assistant", "content": '{"rivers": ["'}]


@pytest.fixture(scope="module")
def pair():
    tokenizer = AutoTokenizer.from_pretrained(SMOL, add_bos_token=True)
    tokenizer.add_tokens(["<think>", "</think>", "[TOOL_CALLS]"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return usd.Pair(
        make_tiny_model_for(tokenizer),
        tokenizer,
        make_tiny_model_for(load_tokenizer(GPT2), seed=1),
        load_tokenizer(GPT2),
    )


def get_target_prompt(pair, prompt, **options):
    """Return the decoded token ids that the target receives for `prompt`."""
    recorded = []
    spy = [lambda ids, scores: recorded.append(ids[0].tolist()) or scores]
    pair.complete(prompt, logits_processor=spy, max_new_tokens=1, **options)
    return pair.tokenizer.decode(recorded[0])


def complete_with_text(pair, text, prompt="Hi", **options):
    ids = iter(pair.tokenizer(text, add_special_tokens=False).input_ids)
    forcing_options = {"eos_token_id": 9, "prefix_allowed_tokens_fn": lambda *_: [next(ids, 9)]}
    return pair.complete(prompt, **forcing_options, **options)


def test_special_tokens_are_decoded_except_bos_eos_and_padding(pair):
    text = "<think>plan</think><|im_start|>Answer[TOOL_CALLS]<|im_end|>"
    assert complete_with_text(pair, text).text == "<think>plan</think>Answer[TOOL_CALLS]"
    assert complete_with_text(pair, text, skip_special_tokens=True).text == "planAnswer"


def test_cancelling_within_a_character_yields_a_replacement_character(pair):
    partial_id = pair.tokenizer.convert_tokens_to_ids("Ã")  # The first byte of two.
    handle = pair.submit("Hi", prefix_allowed_tokens_fn=lambda *_: [partial_id], method="plain")
    assert next(iter(handle)).text == ""
    handle.cancel()
    assert handle.result().text == "\ufffd" == "".join(output.text for output in handle)


def test_a_last_assistant_message_is_continued(pair):
    start = '<|im_start|>user: Name rivers.<|im_end|>assistant: {"rivers": ["'
    assert get_target_prompt(pair, PREFILLED_CHAT) == start
    assert (
        get_target_prompt(pair, PREFILLED_CHAT, continue_final_message=False)
        == start + "<|im_end|>assistant:"
    )
    tool_call = {"role": "assistant", "content": "", "tool_calls": TOOLS}
    assert get_target_prompt(pair, [*CHAT, tool_call]).endswith("<|im_end|>assistant:")


def test_a_continued_message_keeps_the_space_before_its_next_word():
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small", chat_template=TEMPLATE)
    pair = usd.Pair(make_tiny_model_for(tokenizer), tokenizer)
    assert [complete_with_text(pair, "Nile", chat).text for chat in (CHAT, PREFILLED_CHAT)] == [
        "Nile",
        " Nile",
    ]


def test_tools_and_template_kwargs_reach_the_template(pair):
    text = get_target_prompt(
        pair, CHAT, tools=TOOLS, chat_template_kwargs={"enable_thinking": True}
    )
    assert "weather_at" in text and text.endswith("<think>")
    with pytest.warns(UserWarning, match="ignores tools"):
        make_tiny_pair().complete(CHAT, tools=TOOLS, max_new_tokens=1)


@pytest.mark.parametrize("template", [None, TEMPLATE, "Q: {{ messages[-1].content }}"])
def test_the_draft_prompt_contains_the_tools(pair, template, monkeypatch):
    draft_tokenizer, recorded, advance = (
        copy.copy(pair.draft_tokenizer),
        [],
        DraftContext.advance_window,
    )
    draft_tokenizer.chat_template = template
    monkeypatch.setattr(
        DraftContext, "advance_window", lambda *a: recorded.append(advance(*a)) or recorded[-1]
    )
    new_pair = usd.Pair(pair.model, pair.tokenizer, pair.draft_model, draft_tokenizer)
    new_pair.complete(CHAT, tools=TOOLS, max_new_tokens=4, num_assistant_tokens=1)
    assert "weather_at" in draft_tokenizer.decode(recorded[0][1])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "user: Name rivers.<|im_end|>"),  # It would print the list.
        (load_tokenizer(SMOL).chat_template, "user\nName rivers.<|im_end|>"),  # It would raise.
        (PARTS_TEMPLATE, "[Name ][rivers.]"),
    ],
    ids=["prints", "raises", "supported"],
)
def test_content_may_be_text_parts(pair, template, expected, monkeypatch):
    monkeypatch.setattr(pair.tokenizer, "chat_template", template)
    parts = [{"type": "text", "text": text} for text in ("Name ", "rivers.")]
    assert expected in get_target_prompt(pair, [{"role": "user", "content": parts}])


def test_a_prompt_has_one_bos_and_token_ids_are_unchanged(pair):
    rendered = pair.tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    assert get_target_prompt(pair, rendered) == get_target_prompt(pair, CHAT) == rendered
    assert get_target_prompt(pair, "Hi") == "<|im_start|>Hi"
    assert get_target_prompt(pair, pair.tokenizer("Hi").input_ids[1:]) == "Hi"


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([5, 10**6], {}, ValueError, "1000000"),
        ([5, -1], {}, ValueError, "-1"),
        ([5, "a"], {}, TypeError, "token ids"),
        ("Hi", {"tools": TOOLS}, ValueError, "must be a chat"),
        (CHAT, {"tools": TOOLS[0]}, TypeError, "tools must be a valid list"),
        (CHAT, {"chat_template_kwargs": "{}"}, TypeError, "must be a valid dictionary"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, ValueError, "images"),
        ([{"role": "user", "content": None}], {}, ValueError, "content"),
    ],
)
def test_an_invalid_prompt_raises(pair, prompt, options, error, message):
    with pytest.raises(error, match=message):
        pair.complete(prompt, **options)


def test_a_dict_of_prompts_is_rejected(pair):
    with pytest.raises(TypeError, match="not a dict"):
        pair.complete_many({"first": "Hi"})


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("\n\n", "\ngreen 龘</think>,\n\n"),
        ("龘", "\ngreen 龘"),
        ("ee", "\ngreen"),
        ("龘</think>", "\ngreen 龘</think>"),
    ],
)
def test_a_stop_string_matches_in_the_new_text_only(pair, stop, expected):
    completion = complete_with_text(
        pair, "\ngreen 龘</think>,\n\nblue", "red,\n", stop_strings=[stop]
    )
    assert (completion.text, completion.finish_reason) == (expected, "stop")


OPTION_VALUES = {
    "min_length": [9],
    "min_new_tokens": [3],
    "max_length": [14],
    "forced_eos_token_id": [7],
    "forced_bos_token_id": [8],
    "eos_token_id": [[3, 4, 5, 6]],
    "encoder_repetition_penalty": [0.3, 3.0],
    "encoder_no_repeat_ngram_size": [1, 2],
    "repetition_penalty": [0.5, 2.0],
    "no_repeat_ngram_size": [1, 2],
    "bad_words_ids": [[[0, 9], [11]]],
    "begin_suppress_tokens": [list(range(12))],
    "watermarking_config": [WatermarkingConfig(bias=4.0, context_width=3)],
    "guidance_scale": [2.0],
    "stop_strings": [["ab", "k"]],
    "temperature": [0.7, 1.3],
    "logits_processor": [[lambda ids, scores: scores * 1.5]],
}


@cache
def make_letters_pair(family):
    model = make_tiny_model(family, vocabulary=26)
    return usd.Pair(
        model, make_byte_tokenizer("abcdefghijklmnopqrstuvwxyz"), make_perturbed_copy(model)
    )


@pytest.mark.parametrize(
    "case", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 60))]
)
def test_batched_rows_equal_unbatched_runs_for_random_options(case):
    rng = random.Random(case)
    family = ("llama", "llama", "bloom", "t5")[case % 4]
    pair = make_letters_pair(family)
    options = {
        name: rng.choice(values) for name, values in OPTION_VALUES.items() if rng.random() < 0.3
    }
    if family == "t5":
        options.pop("guidance_scale", None)  # transformers has it for decoders only.
    options |= {} if "max_length" in options else {"max_new_tokens": 8}
    prompts = [rng.choices(range(26), k=length) for length in (1, rng.randint(2, 5), 11)]
    batched = pair.complete_many(prompts, seed=[1, 2, 3], **options)
    for seed, (prompt, completion) in enumerate(zip(prompts, batched, strict=True), start=1):
        assert completion.token_ids == pair.complete(prompt, seed=seed, **options).token_ids
        if not options.keys() & {"temperature", "stop_strings"}:
            expected = pair.model.generate(**make_batch(prompt), **options)[0].tolist()
            assert completion.token_ids == expected[1 if family == "t5" else len(prompt) :]


def test_a_wrapped_pair_streams_and_ends_its_streamer(pair):
    pipe = pipeline("text-generation", model=pair.model, tokenizer=pair.tokenizer, device=DEVICE)
    options = {"max_new_tokens": 5, "do_sample": False}
    actual, expected, failed = Streamer(), Streamer(), Streamer()
    pipe("Once", streamer=expected, **options)
    pipe("Once", streamer=actual, custom_generate=lambda *a, **k: pair(*a, **k), **options)
    assert (actual.puts, actual.ended) == (expected.puts, 1)
    with pytest.raises(ValueError, match="method"):
        pipe("Once", streamer=failed, custom_generate=pair, method="best", **options)
    assert failed.ended == 1


def test_the_package_lists_its_names():
    assert {"load", "Pair", "generate"} <= set(dir(usd))
