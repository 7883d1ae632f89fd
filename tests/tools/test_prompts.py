from pathlib import Path

import pytest

from usd.tools.prompts.reader import read_lines, read_prompts

CASES = Path(__file__).parent / "cases/prompt-files"
PROMPTS = ["Name a colour.", 'Why is the sky blue, really?\nSay "why".']
MESSAGES = [{"role": "user", "content": "é"}]
JSON_LINES = '{"prompt": "a\u2028b", "id": 1}\n{"messages": [{"role": "user", "content": "é"}]}\n'


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n \n" + text.replace("\n", "\n\n"),
        str.rstrip,
    ],
)
@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("p.txt", "One\n  {two} é\n", ["One", "  {two} é"]),
        ("p.jsonl", JSON_LINES, ["a\u2028b", MESSAGES]),
        ("p.txt", JSON_LINES, ["a\u2028b", MESSAGES]),
        ("p.json", JSON_LINES, ["a\u2028b", MESSAGES]),
        (
            "p.txt",
            "Be brief, prompt, and kind\n[1] Cite\n",
            ["Be brief, prompt, and kind", "[1] Cite"],
        ),
        ("p.csv", 'id, prompt\n1, a\n2, "b, c"\n', ["a", "b, c"]),
        ("p.txt", "[INST] Hi [/INST]\n", ["[INST] Hi [/INST]"]),
        ("p.txt", "id\tprompt\n1\ta, b\n", ["a, b"]),
        ("p.TSV", ' ID \t"Prompt"\t\n1\ta, b; c\t\n\t\t\n2\t5" nail\n', ["a, b; c", '5" nail']),
        ("p.csv", 'prompt\na, b; c\n"d, e"\n', ["a, b; c", "d, e"]),
        ("p.json", '{\n "prompt": "a"\n}\n', ["a"]),
    ],
)
def test_bom_line_endings_and_blank_lines_do_not_change_the_prompts(
    tmp_path, reformat, name, text, prompts
):
    (tmp_path / name).write_bytes(reformat(text).encode())
    assert read_prompts(tmp_path / name) == prompts


@pytest.mark.parametrize(
    "line", ["{", "[1]", '{"text": "a"}', '{"prompt": 1}', '{"prompt": "a", "messages": []}']
)
def test_an_invalid_line_is_reported_by_number(tmp_path, line):
    path = tmp_path / "p.jsonl"
    path.write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    assert [record.error is None for record in read_lines(path)] == [True, False]
    with pytest.raises(ValueError, match="line 3"):
        read_prompts(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\ncaf\xe9\n", "line 2: not UTF-8"),
        ("a".encode("utf-16"), "UTF-8"),
        (b"\n", "no prompts"),
    ],
)
def test_an_unreadable_file_raises_with_the_reason(tmp_path, data, message):
    (tmp_path / "p.txt").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "p.txt")


@pytest.mark.filterwarnings("ignore:These keys")
@pytest.mark.parametrize("path", sorted(CASES.glob("[!r]*")), ids=lambda path: path.name)
def test_each_file_format_gives_the_same_prompts(path):
    records, expected = read_lines(path), PROMPTS
    if path.name == "openai-batch.jsonl":
        expected = [
            [{"role": "user", "content": [{"type": "text", "text": text}]}] for text in PROMPTS
        ]
        assert [record.options for record in records] == [{"max_new_tokens": 4}] * 2
    assert [record.prompt for record in records] == expected
    assert [record.number for record in records] == [1, 2]
    ids = ["None"] * 2 if path.name == "strings.json" else ["1", "2"]
    assert [str(record.id) for record in records] == ids


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", (CASES / "refuse-utf16-without-bom.txt").read_text(), "NUL"),
        ("p.txt", (CASES / "array.json").read_text(), "contains JSON"),
        ("p.txt", (CASES / "strings.json").read_text(), "contains JSON"),
        ("p.txt", '[{"role": "user"}]\n' * 2, "contains JSON"),
        ("p.csv", "id,question\n1,Why?\n", "no column named .*id,question"),
        ("p.csv", "prompt,prompt\na,b\n", "two columns"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,"c\n3,d\n', "line 4: .* quote"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,c, d\n', "row 2: 3 cells under 2 columns"),
        ("p.csv", "id,prompt\n1,\n", "row 1: expected"),
        ("p.csv", "id,prompt\n", "no prompts"),
        ("p.json", '["a",\n"b",]', "line 2"),
        ("p.json", '{\n"prompts": ["a"]}', "array of prompts"),
        ("p.json", "[]", "no prompts"),
        ("p.json", "[" * 100_000, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_file_is_rejected(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)


def test_csv_cells_become_options(tmp_path):
    long_prompt = "a" * 200_000
    (tmp_path / "p.csv").write_text(
        f'id,prompt,Max Tokens,temperature,stop\n007,12,4.0,0.5,"[""a""]"\n,{long_prompt},,,1\n'
    )
    first, second = read_lines(tmp_path / "p.csv")
    assert (first.id, first.prompt) == ("007", "12")
    assert repr(first.options) == repr({"max_new_tokens": 4, "temperature": 0.5, "stop": ["a"]})
    assert (second.id, second.prompt, second.options) == (None, long_prompt, {"stop": "1"})


def test_a_completion_request_is_raw(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"url": "/v1/completions", "body": {"prompt": "a"}}')
    assert read_lines(tmp_path / "p.jsonl")[0].options == {"raw": True}


@pytest.mark.parametrize(
    ("read", "keys"), [(read_lines, "'task'"), (read_prompts, "'seed', 'task'")]
)
def test_unused_keys_are_reported_once(tmp_path, read, keys):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a", "id": 1, "task": "b", "seed": 1}\n' * 3)
    with pytest.warns(UserWarning) as caught:
        read(tmp_path / "p.jsonl")
    assert [str(warning.message).split(": ")[1] for warning in caught] == [f"{keys}."]
