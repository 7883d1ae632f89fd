"""Lines that are OpenAI requests, and plain lines with OpenAI's fields."""

import json
import shutil
from contextlib import nullcontext

import pytest
from transformers import AutoTokenizer

import usd
from tests.model_factories import DEVICE, DISTIL, SMOL, make_tiny_model_for
from tests.tools.test_bulk import CASES, make_user_message, read_rows
from usd.core.seeds import derive_row_seed
from usd.tools.bulk import generate_file
from usd.tools.prompts.reader import read_lines, read_prompts

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"
CHAT = [make_user_message("Hi")]
SCHEMA = {"enum": ["yes"]}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
PARAMETERS = {
    "type": "object",
    "properties": {"a": {"const": 1}},
    "required": ["a"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}


@pytest.fixture(scope="module")
def pair():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    return usd.Pair(make_tiny_model_for(tokenizer, eos_token_id=tokenizer.eos_token_id), tokenizer)


@pytest.fixture
def generate_rows(pair, tmp_path):
    def generate(lines, **options):
        generate_file(pair, lines, tmp_path / "out.jsonl", **{"max_new_tokens": 4} | options)
        return read_rows(tmp_path / "out.jsonl")

    return generate


def make_line(url=CHAT_URL, **body):
    prompt = {} if "prompt" in body else {"messages": CHAT}
    return {"custom_id": "id", "method": "POST", "url": url, "body": prompt | body}


def get_choices(row):
    return row["response"]["choices"]


def get_texts(row):
    return [choice.get("text") or choice["message"]["content"] for choice in get_choices(row)]


def test_n_logprobs_and_penalties_are_applied(pair, generate_rows):
    options = {"temperature": 1, "presence_penalty": -2, "frequency_penalty": -2}
    [row] = generate_rows([make_line(n=2, seed=5, logprobs=True, top_logprobs=2, **options)])
    options |= {"top_k": 0, "max_new_tokens": 4, "logprobs": 2}
    expected = [
        pair.complete(CHAT, seed=derive_row_seed(5, index), **options) for index in range(2)
    ]
    assert get_texts(row) == [completion.text for completion in expected]
    assert (row["id"], row["token_ids"]) == ("id", expected[0].token_ids)
    for choice, completion in zip(get_choices(row), expected, strict=True):
        tokens = choice["logprobs"]["content"]
        logprobs = [token.logprob for token in completion.logprobs]
        assert [token["logprob"] for token in tokens] == pytest.approx(logprobs, abs=1e-4)
        assert [len(token["top_logprobs"]) for token in tokens] == [2] * 4
    assert row["response"]["usage"]["completion_tokens"] == 8


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_changes_the_output(pair, generate_rows, name):
    bias = {"500": 100, "700": 100}
    options = {"max_new_tokens": 12, "sequence_bias": {(int(k),): 100.0 for k in bias}}
    line = {"messages": CHAT, "logit_bias": bias, name: 2}
    body_row, plain_row = generate_rows([make_line(**line), line], max_new_tokens=12)
    expected = pair.complete(CHAT, **options, **{name: 2}).token_ids
    assert body_row["token_ids"] == plain_row["token_ids"] == expected
    assert expected != pair.complete(CHAT, **options).token_ids


def test_response_format_and_required_tool_calls_are_enforced(generate_rows):
    lines = [
        make_line(response_format=JSON_FORMAT),
        {"prompt": "Hi", "response_format": JSON_FORMAT},
        {"prompt": "Hi", "json_schema": SCHEMA},
        make_line(tools=[TOOL], tool_choice="required"),
    ]
    *json_rows, tool_row = generate_rows(lines, max_new_tokens=60)
    assert [row["text"] for row in json_rows] == ['"yes"'] * 3
    [choice] = get_choices(tool_row)
    [call] = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "add", "arguments": '{"a": 1}'}
    assert choice["finish_reason"] == "tool_calls"


def test_developer_messages_and_tool_arguments_are_converted(pair, generate_rows):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    [row] = generate_rows([make_line(messages=messages)], system="Unused")
    call_text = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    expected_chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": call_text},
        make_user_message("<tool_response>2</tool_response>"),
    ]
    expected = pair.complete(expected_chat, max_new_tokens=4)
    assert row["token_ids"] == expected.token_ids
    assert row["response"]["usage"]["prompt_tokens"] == expected.stats.prompt_tokens


def test_prompts_may_be_token_ids_or_lists(pair, generate_rows):
    lines = [make_line(COMPLETIONS_URL, prompt=prompt) for prompt in ([5, 6], ["Hi", [5, 6]])]
    ids_row, list_row, plain_row = generate_rows([*lines, {"prompt": [5, 6]}])
    from_text, from_ids = (
        pair.complete(prompt, max_new_tokens=4).text for prompt in ("Hi", [5, 6])
    )
    assert get_texts(ids_row) == [from_ids] == [plain_row["text"]]
    assert get_texts(list_row) == [from_text, from_ids]


def test_a_stop_string_is_removed_only_from_the_response(pair, generate_rows):
    first, second = pair.complete("Hi", max_new_tokens=2).token_ids
    stop = pair.tokenizer.decode(second)
    [row] = generate_rows([make_line(COMPLETIONS_URL, prompt="Hi", stop=stop)])
    assert get_texts(row) == [pair.tokenizer.decode(first)] and row["text"].endswith(stop)


def test_run_options_are_defaults_for_a_body(pair, generate_rows):
    lines = [
        make_line(seed=1),
        make_line(seed=1, temperature=0, max_tokens=3, max_completion_tokens=2),
        make_line(seed=1, max_completion_tokens=2, max_tokens=3, system="Own"),
        make_line(seed=1, prompt="Hi", max_new_tokens=3.0),
    ]
    options = {"temperature": 2.0, "top_k": 3, "suppress_tokens": list(range(100, 49000))}
    actual = generate_rows(lines, system="Default", logprobs=1, **options)
    cases = [("Default", 4, 2.0), ("Default", 2, 0), ("Own", 2, 2.0), ("Default", 3, 2.0)]
    for row, (system, length, temperature) in zip(actual, cases, strict=True):
        chat = [{"role": "system", "content": system}, *CHAT]
        expected_options = options | {"max_new_tokens": length, "temperature": temperature}
        assert row["token_ids"] == pair.complete(chat, seed=1, **expected_options).token_ids
        assert len(get_choices(row)[0]["logprobs"]["content"][0]["top_logprobs"]) == 1


def test_choices_of_different_lines_have_different_seeds(generate_rows):
    first, second = generate_rows([make_line(n=2, temperature=1)] * 2, seed=1)
    assert len({*get_texts(first), *get_texts(second)}) == 4


def test_an_unsupported_request_fails_only_its_row(generate_rows, tmp_path):
    lines = {
        "json_schema": {"prompt": "Hi", "n": 2, "json_schema": {"type": "no such type"}},
        "temprature": make_line(temprature=1),
        "stream": make_line(stream=True),
        "n:": make_line(n=0),
        "logit_bias": make_line(logit_bias={"999999": 1}),
        "/v1/embeddings": {"url": "/v1/embeddings", "body": {"input": "Hi"}},
        "/v1/responses": make_line("/v1/responses"),
        "GET": make_line() | {"method": "GET"},
        '"messages" list': make_line(messages=["Hi"]),
        "best_of": {"prompt": "Hi", "best_of": 2},
        "num_return_sequences": {"prompt": "Hi", "num_return_sequences": 2},
        "beam": {"prompt": "Hi", "num_beams": 2},
    }
    *failed, finished = generate_rows([*lines.values(), make_line()])
    for expected, row in zip(lines, failed, strict=True):
        assert expected in row["error"]
    assert len(finished["token_ids"]) == 4
    before = (tmp_path / "out.jsonl").read_bytes()
    generate_rows([*lines.values(), make_line()])
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_columns_are_options_and_request_fields(pair, generate_rows, tmp_path):
    (path := tmp_path / "prompts.csv").write_text(
        'prompt,N,Presence Penalty,logit_bias\nHi,2.0,,"{""7"": 100}"\nHi,,-50,\n'
    )
    request_row, plain_row = generate_rows(read_lines(path))
    assert get_texts(request_row) == [pair.tokenizer.decode([7] * 4)] * 2
    assert plain_row["token_ids"] == pair.complete(CHAT, max_new_tokens=1).token_ids * 4
    assert "response" not in plain_row


def test_read_prompts_flattens_a_request_and_warns_of_its_fields(tmp_path):
    line = make_line(COMPLETIONS_URL, prompt=["a", [1, 2]], n=2)
    (path := tmp_path / "prompts.jsonl").write_text(json.dumps(line))
    with pytest.warns(UserWarning, match="'n'"):
        assert read_prompts(path) == ["a", [1, 2]]


def test_a_changed_request_field_is_rejected_on_resume(generate_rows):
    generate_rows([make_line(n=2)])
    with pytest.raises(ValueError, match="differs in its request_fields"):
        generate_rows([make_line(n=3)])


def test_rows_that_ignored_fields_are_kept_with_a_warning_on_each_resume(generate_rows):
    old_rows = generate_rows([{"id": "id", "messages": CHAT}] * 3)
    lines = [make_line(n=2), {"id": "id", "messages": CHAT, "presence_penalty": 1}]
    lines += [{"id": "id", "messages": CHAT}, make_line(n=2)]
    for _ in range(2):
        with pytest.warns(UserWarning, match="lines 1, 2 were .* n, presence_penalty, the rules"):
            *kept, new = generate_rows(lines)
        assert kept == old_rows and len(get_choices(new)) == 2


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="the rows were written on a CPU")
@pytest.mark.filterwarnings("ignore:These keys")
@pytest.mark.parametrize("case", ["format-2", "format-2-openai"])
def test_a_stored_file_in_format_2_resumes(tmp_path, case):
    pair, path = usd.load(DISTIL), shutil.copy(CASES / case / "killed.jsonl", tmp_path / "out")
    is_openai, expected = case == "format-2-openai", read_rows(CASES / case / "whole.jsonl")
    options = {} if is_openai else {"temperature": 0.8, "top_p": 0.9, "max_new_tokens": 12}
    warning = "lines 1, 2 were .* logprobs, n, presence_penalty"
    with pytest.warns(UserWarning, match=warning) if is_openai else nullcontext():
        summary = generate_file(pair, read_lines(CASES / case / "prompts.jsonl"), path, **options)
    actual = read_rows(path)
    assert summary.failed == 0 and summary.written > 0
    if is_openai:
        assert actual[:2] == expected[:2]
        assert actual[2]["text"] == pair.complete([464, 3290], max_new_tokens=4).text
        assert get_texts(actual[3]) == ["....."]
    else:
        assert actual == expected
