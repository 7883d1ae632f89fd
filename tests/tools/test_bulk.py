import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, StoppingCriteriaList, StopStringCriteria

import usd
from tests.model_factories import DEVICE, DISTIL, SMOL, make_tiny_model_for
from usd.tools.bulk import generate_file
from usd.tools.prompts.reader import PromptRecord, read_lines

CASES = Path(__file__).parent / "cases"
RECORDS = [PromptRecord(2 * index + 1, "Say " + "more " * (index % 4)) for index in range(7)]
OPTIONS = {"temperature": 1.0, "max_new_tokens": 5}


@pytest.fixture
def pair(checkpoint_directories):
    return usd.load(checkpoint_directories["target"], checkpoint_directories["good"])


def read_rows(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["line"])


def test_a_file_truncated_at_any_offset_resumes_to_the_same_rows(pair, tmp_path):
    complete, truncated = tmp_path / "complete.jsonl", tmp_path / "truncated.jsonl"
    generate_file(pair, RECORDS, complete, batch_size=4, **OPTIONS)
    data = complete.read_bytes()
    row_size = data.index(b"\n") + 1
    for length in (row_size, row_size + 3, len(data) // 2, len(data) - 1, len(data)):
        truncated.write_bytes(data[:length])
        summary = generate_file(pair, RECORDS, truncated, batch_size=3, **OPTIONS)
        assert read_rows(truncated) == read_rows(complete)
        assert summary.already_done == data[:length].count(b"}}") == 7 - summary.written
    expected = [(record.number, record.prompt) for record in RECORDS]
    assert [(row["line"], row["prompt"]) for row in read_rows(complete)] == expected
    assert len({row["text"] for row in read_rows(complete)}) == 7


def test_a_row_truncated_after_braces_in_its_prompt_is_rewritten(pair, tmp_path):
    path, lines = tmp_path / "out.jsonl", [PromptRecord(1, "Fill in {{name}} here")]
    generate_file(pair, lines, path, seed=1, **OPTIONS)
    complete = path.read_bytes()
    path.write_bytes(complete[: complete.index(b"}}") + 2])
    generate_file(pair, lines, path, seed=1, **OPTIONS)
    assert path.read_bytes() == complete


def test_rows_contain_logprobs_and_apply_penalties(pair, tmp_path):
    options = {"max_new_tokens": 5, "logprobs": 2, "presence_penalty": -9, "frequency_penalty": -1}
    generate_file(pair, RECORDS[:1], tmp_path / "out", raw=True, **options)
    [row], completion = read_rows(tmp_path / "out"), pair.complete(RECORDS[0].prompt, **options)
    assert row["token_ids"] == completion.token_ids and len(set(completion.token_ids)) < 5
    for actual, expected in zip(row["logprobs"], completion.logprobs, strict=True):
        assert actual["token_id"] == expected.token_id
        assert actual["logprob"] == pytest.approx(expected.logprob)
        assert [token for token, _ in actual["top"]] == [token for token, _ in expected.top]
    for name in ("logprobs", "presence_penalty", "frequency_penalty"):
        with pytest.raises(ValueError, match=name):
            generate_file(pair, RECORDS, tmp_path / "out", raw=True, **options | {name: 1})


def test_resuming_requires_the_same_schema_property_order(pair, tmp_path):
    def generate_json(lines, names):
        properties = {name: {"type": "boolean"} for name in names}
        schema = {"type": "object", "properties": properties, "required": sorted(names)}
        schema["additionalProperties"] = False
        return generate_file(pair, lines, tmp_path / "out", json_schema=schema, max_new_tokens=40)

    generate_json(RECORDS[:1], "ab")
    assert generate_json(RECORDS[:2], "ab").already_done == 1
    keys = [list(json.loads(row["text"])) for row in read_rows(tmp_path / "out")]
    assert keys == [["a", "b"]] * 2
    with pytest.raises(ValueError, match="json_schema"):
        generate_json(RECORDS[:3], "ba")


def test_an_invalid_prompt_fails_only_its_row(pair, tmp_path):
    lines = [
        PromptRecord(1, "word " * 3000),
        PromptRecord(2, "Hi"),
        PromptRecord(3, None, "broken"),
        PromptRecord(4, [{"content": "Hi"}]),
    ]
    summary = generate_file(pair, lines, tmp_path / "out.jsonl", **OPTIONS)
    too_long, valid, invalid, chat = read_rows(tmp_path / "out.jsonl")
    assert (
        "context" in too_long["error"] and invalid["error"] == "broken" and "role" in chat["error"]
    )
    assert len(valid["token_ids"]) == 5 and summary.failed == 3


@pytest.mark.parametrize(
    ("lines", "overrides", "message"),
    [
        (RECORDS, {"temperature": 0.5}, "temperature=1.0"),
        (RECORDS, {"seed": 2}, "seed=1"),
        (RECORDS, {"raw": True}, "raw"),
        (RECORDS, {"method": "intersection"}, "draft"),
        (RECORDS, {"system": "Be brief."}, "system"),
        ([PromptRecord(1, "Say ", id=7), *RECORDS[1:]], {}, "differs in its id"),
        (
            [PromptRecord(1, "Say ", options={"seed": 3}), *RECORDS[1:]],
            {},
            "differs in its options",
        ),
        (RECORDS[1:], {}, "Line 1 of the prompts differs"),
        ([PromptRecord(1, "Other"), *RECORDS[1:]], {}, "Line 1 of the prompts differs"),
    ],
)
def test_the_output_of_a_different_run_is_rejected_unchanged(
    pair, tmp_path, lines, overrides, message
):
    path = tmp_path / "out.jsonl"
    generate_file(pair, RECORDS[:2], path, seed=1, **OPTIONS)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        generate_file(pair, lines, path, **OPTIONS | overrides)
    assert path.read_bytes() == before


@pytest.mark.parametrize("content", ["my notes", '{"prompt": "a"}\n', '{"line": 1, "mine": 2}'])
def test_an_unrelated_file_is_rejected_unchanged(pair, tmp_path, content):
    (tmp_path / "out").write_text(content)
    with pytest.raises(ValueError, match="not a result row"):
        generate_file(pair, RECORDS, tmp_path / "out", **OPTIONS)
    assert (tmp_path / "out").read_text() == content


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_two_runs_do_not_write_to_one_file(pair, tmp_path, link):
    path, other, rejections = tmp_path / "out", tmp_path / ("other" if link else "out"), []
    path.touch()
    if link:
        link(path, other)

    def start_second_run(*_):
        with pytest.raises(ValueError, match="Another run"):
            generate_file(pair, RECORDS, other, **OPTIONS)
        rejections.append(True)

    generate_file(pair, RECORDS[:1], path, report=start_second_run, **OPTIONS)
    assert rejections and generate_file(pair, RECORDS[:2], other, **OPTIONS).already_done == 1


def make_user_message(text):
    return {"role": "user", "content": text}


def test_a_list_of_prompts_gives_the_same_text_as_complete_many(pair, tmp_path):
    generate_file(
        pair, ["Hi", [make_user_message("Ho")], [5, 6]], str(tmp_path / "out"), seed=4, **OPTIONS
    )
    expected = pair.complete_many(
        [[make_user_message("Hi")], [make_user_message("Ho")], [5, 6]], seed=4, **OPTIONS
    )
    assert [row["text"] for row in read_rows(tmp_path / "out")] == [
        output.text for output in expected
    ]
    for invalid in ("prompts.txt", {"prompt": "Hi"}, tmp_path):
        with pytest.raises(TypeError, match="list of prompts"):
            generate_file(pair, invalid, tmp_path / "never")
    assert not (tmp_path / "never").exists()


def test_per_line_options_override_the_runs(pair, tmp_path):
    pair.tokenizer.chat_template = "{{ tools }}{{ mood }}" + pair.tokenizer.chat_template
    run_options = OPTIONS | {"chat_template_kwargs": {"mood": "glad"}}
    chat = [{"role": "system", "content": "Run's"}, make_user_message("Hi")]
    tools = [{"name": "add"}]
    baseline = pair.complete(chat, seed=9, **run_options)
    stop = pair.tokenizer.decode(baseline.token_ids[1])
    cases = [
        ({"max_new_tokens": 2}, chat, {"max_new_tokens": 2}),
        ({"temperature": 0}, chat, {"temperature": 0}),
        ({"seed": 10}, chat, {"seed": 10}),
        ({"stop": stop}, chat, {"stop_strings": [stop]}),
        ({"tools": tools}, chat, {"tools": tools}),
        ({"system": "Own"}, [{"role": "system", "content": "Own"}, make_user_message("Hi")], {}),
    ]
    lines = [{"prompt": "Hi", "id": index, "seed": 9} | case[0] for index, case in enumerate(cases)]
    generate_file(pair, lines, tmp_path / "out", system="Run's", **run_options)
    rows = read_rows(tmp_path / "out")
    for index, (row, (_, prompt, overrides)) in enumerate(zip(rows, cases, strict=True)):
        expected = pair.complete(prompt, **run_options | {"seed": 9} | overrides).token_ids
        assert row["id"] == index and row["token_ids"] == expected != baseline.token_ids
    assert (
        generate_file(pair, lines, tmp_path / "out", system="Run's", **run_options).already_done
        == 6
    )


def test_an_invalid_option_fails_only_its_row(pair, tmp_path):
    invalid = {"temperature": "0,7", "max_new_tokens": 0, "seed": "x", "stop": 5, "tools": "add"}
    invalid |= {"system": 3, "top_p": 2}
    lines = [{"prompt": "Hi", "id": name, name: value} for name, value in invalid.items()]
    summary = generate_file(pair, [*lines, "Hi"], tmp_path / "out", **OPTIONS)
    *failed, valid = read_rows(tmp_path / "out")
    assert all(row["id"] in row["error"] for row in failed)
    assert valid["text"] and summary.failed == len(invalid)


INVALID_LINES = ["One", {"promt": "Two"}, "word " * 3000, {"prompt": "Four", "top_p": 7}, "Five"]
CORRECTED_LINES = ["One", {"prompt": "Two"}, "Three", {"prompt": "Four", "top_p": 0.7}, "Five"]
ignore_unused_keys = pytest.mark.filterwarnings("ignore:These keys")


@ignore_unused_keys
def test_a_corrected_line_gets_the_same_row_as_in_a_new_run(pair, tmp_path):
    path, link, clean = tmp_path / "out", tmp_path / "link", tmp_path / "clean"
    link.symlink_to(path)
    assert generate_file(pair, INVALID_LINES, link, seed=1, **OPTIONS).failed == 3
    path.chmod(0o640)
    before, rerun = path.read_bytes(), generate_file(pair, INVALID_LINES, link, **OPTIONS)
    assert (rerun.written, rerun.failed, path.read_bytes()) == (0, 3, before)

    def start_second_run(*_):
        with pytest.raises(ValueError, match="Another run"):
            generate_file(pair, CORRECTED_LINES, path, **OPTIONS)

    summary = generate_file(pair, CORRECTED_LINES, link, report=start_second_run, **OPTIONS)
    generate_file(pair, CORRECTED_LINES, clean, seed=1, **OPTIONS)
    assert (summary.written, summary.failed, summary.already_done) == (3, 0, 2)
    assert read_rows(path) == read_rows(clean)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert {file.name for file in tmp_path.iterdir()} == {"out", "link", "clean"}


@ignore_unused_keys
@pytest.mark.parametrize("patched_function", [(shutil, "copymode"), (os, "replace"), (os, "fsync")])
def test_removing_failed_rows_never_loses_a_finished_row(
    pair, tmp_path, monkeypatch, patched_function
):
    path, snapshots, call = tmp_path / "out", [], getattr(*patched_function)
    generate_file(pair, INVALID_LINES, path, **OPTIONS)
    finished = [row for row in read_rows(path) if "text" in row]

    def snapshot_around_call(*args):
        snapshots.append(read_rows(path))
        call(*args)
        snapshots.append(read_rows(path))

    monkeypatch.setattr(*patched_function, snapshot_around_call)
    generate_file(pair, CORRECTED_LINES, path, **OPTIONS)
    assert snapshots and all(row in snapshot for snapshot in snapshots for row in finished)


def test_a_truncated_row_is_removed_even_if_its_line_changed(pair, tmp_path):
    (tmp_path / "out").write_text('{"line": 12, "prompt": "An old pro')
    assert generate_file(pair, ["New"], tmp_path / "out", **OPTIONS).written == 1
    assert [row["prompt"] for row in read_rows(tmp_path / "out")] == ["New"]


def test_a_run_resumes_with_a_moved_model_but_not_with_changed_weights(
    checkpoint_directories, tmp_path
):
    directory, path = (
        shutil.copytree(checkpoint_directories["target"], tmp_path / "model"),
        tmp_path / "out",
    )
    generate_file(usd.load(f"{directory}/"), ["One"], path, **OPTIONS)
    (directory / "model.safetensors").touch()
    directory = directory.rename(tmp_path / "moved")
    pair = usd.load(directory)
    assert generate_file(pair, ["One", "Two"], path, **OPTIONS).already_done == 1
    before = path.read_bytes()
    make_tiny_model_for(pair.tokenizer, seed=5).save_pretrained(directory)
    with pytest.raises(ValueError, match="target that differs from this run's in its weights"):
        generate_file(usd.load(directory), ["One", "Two", "Three"], path, **OPTIONS)
    assert path.read_bytes() == before


def test_settings_include_the_drafter_only_under_intersection(pair, tmp_path):
    other = usd.Pair(
        pair.model, pair.tokenizer, make_tiny_model_for(pair.tokenizer, seed=5), pair.tokenizer
    )
    for method in ("text", "intersection"):
        generate_file(pair, ["One"], tmp_path / method, method=method, **OPTIONS)
    assert generate_file(other, ["One"], tmp_path / "text", **OPTIONS).already_done == 1
    with pytest.raises(ValueError, match=r"drafter that differs .* weights"):
        generate_file(other, ["One"], tmp_path / "intersection", method="intersection", **OPTIONS)


@pytest.mark.skipif(DEVICE != "cpu", reason="the rows were written on a CPU")
def test_a_file_in_format_1_resumes_to_the_same_rows(tmp_path):
    pair, path = usd.load(DISTIL), shutil.copy(CASES / "format-1/killed.jsonl", tmp_path / "out")
    options = {"temperature": 0.8, "top_p": 0.9, "max_new_tokens": 12}
    texts = [record.prompt for record in read_lines(CASES / "format-1/prompts.jsonl")]
    lines = [{"prompt": text, "id": 1, "temperature": 0} for text in texts]
    with pytest.raises(ValueError, match=r"top_p=0\.9"):
        generate_file(pair, lines, path, **options | {"top_p": 0.5})
    assert path.read_bytes() == (CASES / "format-1/killed.jsonl").read_bytes()
    with pytest.warns(UserWarning, match="format 1"):
        generate_file(pair, lines, path, **options)
    complete = (CASES / "format-1/whole.jsonl").read_bytes()
    assert sorted(path.read_bytes().splitlines()) == sorted(complete.splitlines())


@pytest.mark.filterwarnings("ignore:.*format 1")
def test_a_file_in_format_1_keeps_its_encoding_and_stop_behaviour(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    bos = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{bos[0]} $A", None, [bos])
    pair, path = usd.Pair(make_tiny_model_for(tokenizer), tokenizer), tmp_path / "out"
    pair.model.name_or_path = "model"
    chat = [make_user_message("Hi"), {"role": "assistant", "content": "Well"}]
    rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    first = pair.complete("Hi", max_new_tokens=1).text
    options = {"max_new_tokens": 4, "stop_strings": ["Hi" + first]}
    settings = {"format": 1, "target": "model/", "revision": None, "dtype": "float32", "raw": True}
    old_row = {"line": 1, "prompt": None, "error": "broken", "settings": settings | options}
    old_row["settings"]["seed"] = 0
    path.write_text(json.dumps(old_row) + "\n")
    generate_file(pair, ["Hi", chat, bos[0] + "Ho"], path, raw=True, **options)
    criteria = StoppingCriteriaList([StopStringCriteria(tokenizer, options["stop_strings"])])
    prompts = [tokenizer.encode("Hi"), tokenizer.encode(rendered, add_special_tokens=False)]
    for row, ids in zip(read_rows(path), [*prompts, tokenizer.encode(bos[0] + "Ho")], strict=True):
        input_ids = torch.tensor([ids], device=DEVICE)
        sequences = pair.model.generate(input_ids, max_new_tokens=4, stopping_criteria=criteria)
        assert row["token_ids"] == sequences[0, len(ids) :].tolist()
        assert row["settings"] == old_row["settings"]
    assert read_rows(path)[0]["finish_reason"] == "stop"


@pytest.mark.filterwarnings("ignore:.*format 1")
def test_special_tokens_are_skipped_only_in_format_1(pair, tmp_path):
    pair.tokenizer.add_special_tokens({"additional_special_tokens": ["<repo_name>"]})
    token = pair.tokenizer.convert_tokens_to_ids("<repo_name>")
    options = {"max_new_tokens": 2, "sequence_bias": [[[token], 1000.0]]}
    generate_file(pair, ["One"], tmp_path / "out", **options)
    (row,) = read_rows(tmp_path / "out")
    row["settings"]["format"] = 1
    (tmp_path / "out").write_text(json.dumps(row))
    generate_file(pair, ["One", "Two"], tmp_path / "out", **options)
    assert [row["text"] for row in read_rows(tmp_path / "out")] == ["<repo_name>" * 2, ""]
