import json
import typing

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.server.conftest import MESSAGES, make_pair, run_server, validate_response
from usd.server.openai.protocol import ChatCompletionRequest

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"City": {"enum": ["Oslo", "Bern"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.fixture(params=["non-streaming", "streaming"])
def get_completion(request):
    """Return a function that gets a chat completion. The client reassembles a streamed one."""

    def send_chat(server, messages=MESSAGES, script=None, **fields):
        if request.param == "non-streaming":
            return validate_response(server.create_chat(messages, script, **fields))
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in server.create_chat(messages, script, **options, **fields):
            state.handle_chunk(validate_response(chunk))
        return state.current_completion_snapshot

    return send_chat


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"temperature": 0, "top_p": 0.5}, {}),
        ({"temperature": 3, "seed": 4}, {"temperature": 3, "top_k": 0, "seed": 4}),
        (
            {"top_p": 0.9, "seed": 1, "extra_body": {"top_k": 9, "min_p": 0.1}},
            {"top_p": 0.9, "top_k": 9, "min_p": 0.1, "seed": 1},
        ),
        (
            {"logit_bias": {"0": 8, "77": 9}, "presence_penalty": 1, "frequency_penalty": 0.5},
            {
                "sequence_bias": {(0,): 8.0, (77,): 9.0},
                "presence_penalty": 1,
                "frequency_penalty": 0.5,
            },
        ),
    ],
)
def test_response_matches_pair_complete(server, get_completion, fields, options):
    response = get_completion(server, max_completion_tokens=12, **fields)
    expected = server.pair.complete(MESSAGES, max_new_tokens=12, **options)
    assert response.choices[0].message.content == expected.text
    assert response.choices[0].finish_reason == "length"
    assert response.usage.prompt_tokens == expected.stats.prompt_tokens
    assert response.usage.completion_tokens == 12


def test_omitted_options_use_the_generation_config_without_an_implicit_length_limit():
    pair = make_pair(cache_tokens=320)
    pair.model.generation_config.update(do_sample=True, temperature=0.5, top_k=7)
    with run_server(pair) as server:
        response = server.create_chat(seed=3, stop=None, logit_bias={"2": -100})
    expected = pair.complete(MESSAGES, seed=3, max_new_tokens=20)
    assert response.choices[0].message.content.startswith(expected.text)
    assert response.usage.total_tokens == 320


def test_choices_differ_and_share_their_prompt(server, get_completion):
    response = get_completion(server, n=3, temperature=1, seed=5, max_tokens=6)
    expected = server.pair.complete_many(
        [MESSAGES] * 3, temperature=1, top_k=0, seed=5, max_new_tokens=6
    )
    assert [choice.message.content for choice in response.choices] == [
        completion.text for completion in expected
    ]
    assert len({completion.text for completion in expected}) == 3
    assert response.usage.total_tokens == expected[0].stats.prompt_tokens + 18


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["END", "two th"], "one "),
        ("ee", "one two thr"),
        ("three!", "one two three é"),
        ("é.", "one two three é"),
        ("é", "one two three "),
    ],
)
def test_stop_string_is_buffered_and_truncated(server, get_completion, stop, expected):
    choice = get_completion(server, script="one two three é", stop=stop, logprobs=True).choices[0]
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    token_bytes = b"".join(bytes(token.bytes) for token in choice.logprobs.content[:-1])
    assert expected.encode().startswith(token_bytes) and len(token_bytes) < len(expected.encode())


def test_logprobs_match_the_target(server, get_completion):
    tokens = (
        get_completion(server, max_tokens=5, logprobs=True, top_logprobs=2)
        .choices[0]
        .logprobs.content
    )
    expected = server.pair.complete(MESSAGES, max_new_tokens=5, logprobs=2).logprobs
    assert [token.logprob for token in tokens] == pytest.approx(
        [token.logprob for token in expected], abs=1e-4
    )
    for token in tokens:
        assert len(token.top_logprobs) == 2 and token.top_logprobs[0].token == token.token


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("prompt", ["Once", [504, 77], ["Once", "Twice"], [[504], [77, 9]]])
def test_completions_endpoint_accepts_all_prompt_forms(server, prompt):
    fields = {"model": "tiny", "prompt": prompt, "max_tokens": 4, "logprobs": 1}
    response = validate_response(server.client.completions.create(**fields))
    prompts = [prompt] if prompt in ("Once", [504, 77]) else prompt
    texts = [completion.text for completion in server.pair.complete_many(prompts, max_new_tokens=4)]
    assert [choice.text for choice in response.choices] == texts
    logprobs = response.choices[0].logprobs
    assert texts[0][logprobs.text_offset[-1] :] == logprobs.tokens[-1]
    deltas = [chunk.choices[0] for chunk in server.client.completions.create(**fields, stream=True)]
    assert "".join(delta.text for delta in deltas if delta.index == 0) == texts[0]


def test_response_format_is_enforced(server, get_completion):
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    choice = get_completion(server, response_format=response_format, temperature=1).choices[0]
    assert json.loads(choice.message.content)["city"] in ("Oslo", "Bern")
    truncated = get_completion(
        server, response_format={"type": "json_object"}, max_tokens=2
    ).choices[0]
    assert truncated.message.content.startswith("{")


@pytest.mark.parametrize("fixture_name", ["server", "native_server"])
def test_tool_call_round_trip(fixture_name, get_completion, request):
    server = request.getfixturevalue(fixture_name)
    choice = get_completion(server, script=f"Let me look.\n{CALL}\n{CALL}", tools=TOOLS).choices[0]
    assert '"name": "weather"' in server.pair.tokenizer.decode(server.pair.last_prompt.ids)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me look.")
    first, second = choice.message.tool_calls
    assert (first.function.name, first.function.arguments) == ("weather", '{"city": "Oslo"}')
    assert first.id != second.id
    result = {"role": "tool", "tool_call_id": first.id, "content": "It rains."}
    messages = [*MESSAGES, choice.message, result]
    choice = get_completion(server, messages, script="Take a coat.", tools=TOOLS).choices[0]
    prompt_text = server.pair.tokenizer.decode(server.pair.last_prompt.ids)
    assert prompt_text.index(CALL) < prompt_text.index("It rains.")
    assert (choice.finish_reason, choice.message.content) == ("stop", "Take a coat.")
    single = get_completion(
        server, script=CALL * 2, tools=TOOLS, parallel_tool_calls=False
    ).choices[0]
    assert len(single.message.tool_calls) == 1 and not single.message.content


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_grammar_enforces_a_required_tool_call(server, get_completion, tool_choice):
    response = get_completion(
        server, tools=TOOLS, tool_choice=tool_choice, n=4, temperature=50, seed=1
    )
    calls = [choice.message.tool_calls[0].function for choice in response.choices]
    actual = {(call.name, json.dumps(json.loads(call.arguments))) for call in calls}
    allowed = {("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Bern"}')}
    assert actual <= allowed | ({("time", "{}")} if tool_choice == "required" else set())
    assert {choice.finish_reason for choice in response.choices} == {"tool_calls"}


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        ("So <tool_call>{oops</tool_call> then", {"tools": TOOLS}),
        ('So <tool_call>["a"]</tool_call>', {"tools": TOOLS}),
        ('So <tool_call>{"name": ', {"tools": TOOLS}),
        (CALL, {"tools": TOOLS, "tool_choice": "none"}),
    ],
)
def test_malformed_or_disabled_tool_call_is_returned_as_content(
    native_server, get_completion, script, fields
):
    choice = get_completion(native_server, script=script, **fields).choices[0]
    assert (choice.message.content, choice.message.tool_calls) == (script, None)


def test_reasoning_is_parsed_even_if_the_template_opens_the_tag(native_server, get_completion):
    thinking_fields = {"extra_body": {"chat_template_kwargs": {"think": True}}}
    for prefix, fields in (("<think>\n", {}), ("", thinking_fields)):
        message = (
            get_completion(native_server, script=f"{prefix}Hm, so.</think>\n\nYes.", **fields)
            .choices[0]
            .message
        )
        assert (message.reasoning_content, message.content) == ("Hm, so.", "Yes.")


def test_prediction_supplies_draft_tokens(server):
    text = "".join(f"    total += table[{index % 3}] * {index}\n" for index in range(14))

    def count_passes(**fields):
        before = server.get_metrics()["usd_passes_total"]
        response = server.create_chat(script=text, **fields)
        assert response.choices[0].message.content == text
        pass_count = server.get_metrics()["usd_passes_total"] - before
        return pass_count, response.usage.completion_tokens_details

    pass_count, details = count_passes(
        prediction={"type": "content", "content": text.replace("* 7", "* 8")}
    )
    assert pass_count < count_passes()[0] / 2
    assert details.accepted_prediction_tokens > 100 and details.rejected_prediction_tokens > 0


def test_models_health_and_metrics(server):
    assert [validate_response(model).id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").owned_by == "usd"
    assert server.send_request(None, "/health", "GET").getresponse().status == 200
    before, usage = server.get_metrics(), server.create_chat(max_tokens=9).usage
    increments = {name: value - before.get(name, 0) for name, value in server.get_metrics().items()}
    assert (increments["usd_tokens_total"], increments["usd_choices_total length"]) == (9, 1)
    assert increments["usd_cached_tokens_total"] == usage.prompt_tokens_details.cached_tokens
    assert (
        increments["usd_accepted_total"]
        == usage.completion_tokens_details.accepted_prediction_tokens
    )
    histograms = ("first_token_seconds", "tokens_per_pass", "acceptance")
    assert [increments[f"usd_{name}_count"] for name in histograms] == [1, 1, 1]


def test_model_without_tree_support_is_served():
    pair = make_pair(family="bloom")
    with run_server(pair) as server:
        response = server.create_chat(max_tokens=6, n=2)
    expected = pair.complete(MESSAGES, max_new_tokens=6).text
    assert [choice.message.content for choice in response.choices] == [expected] * 2


def test_each_openai_field_is_supported_or_rejected_by_name(server):
    fields = typing.get_type_hints(CompletionCreateParamsStreaming)
    unsupported = fields.keys() - ChatCompletionRequest.model_fields.keys()
    assert {"audio", "functions"} <= unsupported and not {
        "tools",
        "seed",
        "prediction",
    } & unsupported
    for name in unsupported:
        status, error = server.get_error({"messages": MESSAGES, name: "any"})
        assert (status, error.param) == (400, name) and name in error.message
