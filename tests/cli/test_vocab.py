import json
import subprocess
import sys

import pytest
import typer
from rich.cells import cell_len
from transformers import ByT5Tokenizer, GPT2Config, PreTrainedTokenizerFast
from typer.testing import CliRunner

from tests.vocab_maps import tokenizer_factories
from usd.cli.vocab import vocab

app = typer.Typer()
app.command()(vocab)


@pytest.fixture(scope="module")
def tokenizer_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    for name in ("byte-level", "unigram"):
        wrapper = PreTrainedTokenizerFast(
            tokenizer_object=tokenizer_factories.tokenizer(name), eos_token="</s>"
        )
        wrapper.save_pretrained(root / name)
    ByT5Tokenizer().save_pretrained(root / "byt5")
    GPT2Config().save_pretrained(root / "config-only")
    return root


@pytest.fixture
def run_vocab(tokenizer_root, tmp_path):
    def invoke_command(*options, text=None, target="byte-level", draft="unigram", env=None):
        if text is not None:
            (tmp_path / "sample.txt").write_bytes(text)
            options += ("--text", str(tmp_path / "sample.txt"))
        arguments = [str(tokenizer_root / target), str(tokenizer_root / draft), *options]
        env = {"COLUMNS": "60", "FORCE_COLOR": None, **(env or {})}
        return CliRunner().invoke(app, arguments, env=env, catch_exceptions=False).stdout

    return invoke_command


def get_aligned_spans(output):
    return [
        tuple("".join(token["text"] for token in span[side]) for side in ("target", "draft"))
        for span in json.loads(output)["alignment"]
    ]


def test_hub_names_are_resolved():
    output = (
        CliRunner()
        .invoke(app, [tokenizer_factories.HUB["gpt2"], tokenizer_factories.HUB["t5"]])
        .stdout
    )
    for expected in ("byte-level BPE", "Unigram", "Ġ", "▁", "18,866 of 31,997 (59.0%)"):
        assert expected in output
    assert "Most frequent unmapped draft tokens" in output


def test_identical_tokenizers_are_reported(run_vocab):
    output = run_vocab(draft="byte-level")
    assert "identical" in output
    assert "unmapped" not in output


def test_unmapped_tokens_are_counted_in_the_text(run_vocab):
    target = json.loads(run_vocab("--json", text=b"{ cat{ cat{ cat}"))["target"]
    actual = [(entry["token"]["text"], entry["count"]) for entry in target["commonest_unmapped"]]
    assert actual == [("{", 3), ("}", 1)]
    assert target["text_overlap"] == {"shared": 3, "total": 7}


def test_alignment_handles_prefix_spaces_and_unknown_tokens(run_vocab):
    assert get_aligned_spans(run_vocab("--json", text=b"the{{ cat")) == [
        ("the", " the"),
        ("{{", "<unk>"),
        (" cat", " cat"),
    ]


def test_alignment_without_offsets(run_vocab):
    output = run_vocab("--json", text=b"the cat</s>", draft="byt5")
    assert get_aligned_spans(output) == [("the", "the"), (" cat", " cat"), ("</s>", "</s>")]


def test_the_two_lines_stay_aligned_and_fit_the_terminal(run_vocab):
    lines = run_vocab(text="the 你好世界 cat sat on a café mat ".encode() * 5).splitlines()
    target_lines, draft_lines = (
        [line for line in lines if line.startswith(label)] for label in ("target ", "draft ")
    )
    assert len(target_lines) > 1
    for line_pair in zip(target_lines, draft_lines, strict=True):
        widths = [[cell_len(cell) for cell in line.split("|")] for line in line_pair]
        assert widths[0] == widths[1]
        assert cell_len(line_pair[0]) <= 60


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_control_characters_are_escaped_and_piped_output_has_no_colour(run_vocab, options):
    output = run_vocab(*options, text="\x1b[2J\x07\x9b\u202e[red]a[/b]\r".encode(), draft="byt5")
    assert all(line.isprintable() for line in output.split("\n"))


def test_markup_in_a_token_is_printed_literally(run_vocab, tokenizer_root):
    tokenizer = ByT5Tokenizer()
    tokenizer.add_tokens(["[red]:smile:[/b]"])
    tokenizer.save_pretrained(tokenizer_root / "markup")
    assert run_vocab(text=b"[red]:smile:[/b]", draft="markup").count("[red]:smile:[/b]") == 2


def test_bom_and_crlf_are_normalized(run_vocab):
    assert run_vocab(text=b"\xef\xbb\xbfthe cat\r\nsat") == run_vocab(text=b"the cat\nsat")


def test_empty_file_has_zero_overlap(run_vocab):
    assert "0 of 0" in run_vocab(text=b"")


def test_decode_error_names_the_file_and_line(run_vocab):
    with pytest.raises(ValueError, match=r"sample\.txt, line 1: not UTF-8"):
        run_vocab(text="café!".encode("cp1252"))


def test_error_names_a_directory_without_tokenizer_files(run_vocab):
    with pytest.raises(ValueError, match="config-only"):
        run_vocab(draft="config-only")


def test_importing_the_command_loads_no_model_library():
    code = "import sys, usd.cli.vocab; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
