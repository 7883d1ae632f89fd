"""The prefix cache must not be a per-token side channel for another client's prompt or output."""

import threading

import pytest
from transformers import AutoTokenizer

from tests import model_factories
from tests.server.conftest import MESSAGES, make_pair, run_server
from tests.server.test_safety import make_response_format
from usd.api.segmentation import create_segmentation
from usd.kv_cache.segments import BLOCK_SIZE
from usd.sampling.structured_output.grammar import Grammar
from usd.spec_decode.ngram_proposer import NgramIndex
from usd.worker import worker_cache
from usd.worker.hf_cache_model_runner import HFCacheModelRunner
from usd.worker.paged_model_runner import PagedModelRunner

SYSTEM = {"role": "system", "content": "You are a helpful assistant. " * 15}
PIN, GUESSES = "482913", ["582913", "4", "48", "49", "48291", "482914"]
MERGING_TEMPLATE = (
    "{% for m in messages %}{% if m.role != 'user' or loop.index0 != 1 %}<|im_start|>{% endif %}"
    "{{ m.content }}{{ '\n\n' if m.role == 'system' else '<|im_end|>' }}{% endfor %}<|im_start|>"
)
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@pytest.fixture(scope="module", params=["llama", "bloom"])
def family_server(request):
    with run_server(make_pair(family=request.param)) as server:
        yield server


@pytest.fixture
def reused_counts(monkeypatch):
    """Return a list that receives the cached token count of each sequence that a model starts."""
    counts = []
    add_tokens, start_prompt = PagedModelRunner.add_tokens, HFCacheModelRunner._start_prompt

    def record_add_tokens(runner, block_table, token_ids, *args, **kwargs):
        if not block_table.computed_token_count:
            runner.prefix_cache.match_prefix(block_table, token_ids)
            counts.append(len(block_table.token_ids))
        return add_tokens(runner, block_table, token_ids, *args, **kwargs)

    def record_start(runner, prompt):
        start_prompt(runner, prompt)
        counts.append(runner.cached_token_count)

    monkeypatch.setattr(PagedModelRunner, "add_tokens", record_add_tokens)
    monkeypatch.setattr(HFCacheModelRunner, "_start_prompt", record_start)
    return counts


def make_messages(text):
    return [SYSTEM, {"role": "user", "content": text}]


def get_cached_tokens(response):
    return response.usage.prompt_tokens_details.cached_tokens


def complete_raw(server, prompt, **fields):
    return server.client.completions.create(model="tiny", prompt=prompt, max_tokens=4, **fields)


@pytest.mark.parametrize("route", ["chat", "raw"])
def test_cache_reuse_in_both_models_is_independent_of_the_guess(
    family_server, route, reused_counts
):
    def send_pin(pin):
        if route == "chat":
            return family_server.create_chat(make_messages(f"My PIN is {pin}"), max_tokens=4)
        return complete_raw(family_server, f"{SYSTEM['content']} My PIN is {pin}")

    observations = set()
    for guess in GUESSES:
        send_pin(PIN)
        reused_counts.clear()
        observations.add((get_cached_tokens(send_pin(guess)), *reused_counts))
    ((cached_tokens, target_count, drafter_count),) = observations
    assert cached_tokens == target_count >= BLOCK_SIZE and drafter_count in (0, BLOCK_SIZE)


def test_continued_message_and_token_id_prompt_cannot_match_a_partial_segment(family_server):
    chat, tokenizer = make_messages("Give me a PIN."), family_server.pair.tokenizer

    def measure_reuse(guess):
        family_server.create_chat(chat, script=PIN)
        token_ids = family_server.pair.last_prompt.ids + tokenizer.encode(guess)
        continued = family_server.create_chat(
            [*chat, {"role": "assistant", "content": guess}], max_tokens=1
        )
        family_server.create_chat(chat, script=PIN)
        return get_cached_tokens(continued), get_cached_tokens(
            complete_raw(family_server, token_ids)
        )

    measure_reuse("")  # Caches the blocks that the token-id prompt of each later guess matches.
    assert len(set(map(measure_reuse, GUESSES))) == 1


def test_next_turn_reuses_the_prompt_and_the_output(family_server):
    chat, output = make_messages("Name a colour."), "Blue is a colour of the sky."
    first = family_server.create_chat(chat, script=output)
    second = family_server.create_chat(
        [*chat, {"role": "assistant", "content": output}, *MESSAGES], max_tokens=1
    )
    assert get_cached_tokens(second) == first.usage.total_tokens - 1, "all tokens except EOS"


@pytest.mark.parametrize("field", ["user", "safety_identifier"])
def test_user_fields_isolate_the_prefix_cache(family_server, field):
    responses = [
        family_server.create_chat(max_tokens=1, **{field: name}) for name in ("a", "a", "b")
    ]
    assert [get_cached_tokens(response) > 0 for response in responses] == [False, True, False]
    family_server.create_chat(max_tokens=1, **{field: field})
    assert not get_cached_tokens(
        family_server.create_chat(max_tokens=1, extra_body={"cache_salt": field})
    )


@pytest.mark.parametrize("template", [MERGING_TEMPLATE, PLAIN_TEMPLATE], ids=["merging", "plain"])
def test_a_system_prompt_is_a_segment_without_a_control_token_after_it(server, template):
    tokenizer = AutoTokenizer.from_pretrained(model_factories.SMOL, chat_template=template)
    pair = type(server.pair)(server.pair.model, tokenizer)
    prompts = [pair.encode(make_messages(text)) for text in ("One", "Two")]
    segmentations = [create_segmentation(prompt, tokenizer) for prompt in prompts]
    first, second = (
        segmentation.tag_finished(prompt.ids)
        for segmentation, prompt in zip(segmentations, prompts, strict=True)
    )
    shared_length = min(position for position, _ in first.items() ^ second.items())
    assert SYSTEM["content"] in tokenizer.decode(prompts[0].ids[:shared_length])
    assert segmentations[0].uses_blocks == (template is PLAIN_TEMPLATE)


def test_choices_are_prepared_once_outside_the_engine_thread(server, monkeypatch):
    calls = []

    def record_calls(owner, name, label):
        function = getattr(owner, name)

        def call_and_record(*arguments, **options):
            if name != "_extend" or len(arguments[1]) > 30:
                calls.append((label, threading.current_thread().name.startswith("usd-prepare")))
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, call_and_record)

    record_calls(Grammar, "__init__", "schema")
    record_calls(NgramIndex, "_extend", "n-gram index")
    record_calls(worker_cache, "_get_fingerprint", "fingerprint")
    record_calls(type(server.pair.model), "generate", "processors")
    prediction = {"type": "content", "content": "one two three " * 40}
    fields = make_response_format({"type": "array", "minItems": 9}) | {"prediction": prediction}
    assert len(server.create_chat(make_messages("Hi"), n=8, max_tokens=3, **fields).choices) == 8
    labels = ["n-gram index", "processors", "n-gram index", "schema"]
    assert calls == [(label, True) for label in labels]


@pytest.mark.parametrize("word_count", [3000, 60_000], ids=["by tokens", "by characters"])
def test_overlong_prompt_returns_context_length_exceeded(server, word_count):
    status, error = server.get_error({"messages": make_messages("Hi " * word_count)})
    assert (status, error.code) == (400, "context_length_exceeded")


def test_a_request_that_is_cancelled_before_its_first_step_reveals_no_token():
    pair, options = make_pair(family="bloom"), {"max_new_tokens": 1, "cache_whole_segments": True}

    def count_cached_tokens(guess):
        chats = [[SYSTEM, {"role": "user", "content": f"PIN {pin}"}] for pin in (PIN, guess)]
        pair.complete(chats[0], **options)
        pair.submit(chats[1], **options).cancel()
        return pair.complete(chats[1], **options).stats.cached_tokens

    assert len(set(map(count_cached_tokens, GUESSES))) == 1
