import io
import json
import os
import pty
import re
import readline
import subprocess
import sys
from html.parser import HTMLParser
from importlib import metadata

import pytest
from transformers import PreTrainedTokenizerBase

import usd
from tests.model_factories import make_tiny_pair
from usd.cli.display import print_table, stream_text
from usd.cli.main import main
from usd.cli.rank import HEADERS
from usd.kv_cache.kv_tensors import KVCacheSpec
from usd.tools.trace import trace_page
from usd.worker.self_tests import forward_tests

UNTRUSTED_TEXT = "<script>x</script> [bold]b[/bold] \x1b]0;title\x07 \x1b[31m $text"


@pytest.fixture
def run_usd(monkeypatch, capsys, checkpoint_directories):
    """Return a function that runs a command on the tiny target: (exit code, stdout, stderr)."""

    def run_command(command, *arguments, stdin=b""):
        defaults = ["--target", checkpoint_directories["target"], "--max-new-tokens", "8"]
        argv = ["usd", command, *defaults, *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, argv)))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


def test_check_lists_the_fast_paths_and_why_one_is_off(run_usd, checkpoint_directories):
    _, out, _ = run_usd("check", "--draft", checkpoint_directories["good"], "--no-graphs", "--json")
    report = json.loads(out)
    assert [model["role"] for model in report["models"]] == ["target", "drafter"]
    paths = {path["name"]: path for path in report["models"][0]["fast_paths"]}
    assert paths["trees"] == {"name": "trees", "on": True, "reason": None}
    graphs = paths.get("replays") or paths["CUDA graphs"]
    assert (graphs["on"], graphs["reason"]) == (False, "they are turned off")
    assert report["versions"]["torch"] == metadata.version("torch")


def test_adapt_writes_a_loadable_drafter(run_usd, checkpoint_directories, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("One\nTwo\nThree")
    arguments = ["--prompts", file, "--output", tmp_path / "out", "--temperature", 0]
    code, out, _ = run_usd("adapt", "--draft", checkpoint_directories["random"], *arguments)
    assert code == 0 and "2 responses of 16 tokens" in out and "Tokens per pass" in out
    assert run_usd("generate", "--draft", tmp_path / "out", "Hi")[1] == run_usd("generate", "Hi")[1]


def test_help_does_not_import_torch():
    program = (
        "import atexit, sys; from usd.cli.main import main\n"
        "atexit.register(lambda: print({'torch', 'transformers'} & set(sys.modules))); main()"
    )
    process = subprocess.run(
        [sys.executable, "-c", program, "generate", "--help"], capture_output=True
    )
    assert b"--max-new-tokens" in process.stdout and process.stdout.endswith(b"set()\n")


def test_generate_streams_the_text_and_prints_statistics(run_usd, checkpoint_directories):
    pair = usd.load(checkpoint_directories["target"])
    sampling = {"temperature": 1, "seed": 5, "max_new_tokens": 8}
    drafter = checkpoint_directories["good"]
    arguments = ["--draft", drafter, "--temperature", 1, "--seed", 5, "--show-drafts"]
    code, out, err = run_usd("generate", *arguments, "Hi")
    expected = pair.complete([{"role": "user", "content": "Hi"}], **sampling)
    assert (code, out) == (0, expected.text + "\n")
    assert err.splitlines()[-1].startswith("8 tokens, ")
    assert err.endswith("tokens per target pass\n")
    raw = run_usd("generate", *arguments, "--raw", stdin=b"\xef\xbb\xbfHi\r\n")[1]
    assert raw == pair.complete("Hi", **sampling).text + "\n" != out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--draft", "/no/such/directory", "Hi"], "/no/such/directory"),
        (["--top-p", 2, "Hi"], "top_p"),
        (["--device", "abacus", "Hi"], "abacus"),
        (["--max-memory", "lots", "Hi"], "DEVICE=SIZE"),
        (["--method", "intersection", "Hi"], "needs a drafter"),
        (["--draft-dtype", "float32", "Hi"], "--draft"),
        (["word " * 3000], "context"),
        ([], "no prompt"),
        (["--chat-template-kwargs", "mood=glad", "Hi"], "JSON object"),
        (["--system", "Be brief.", "--raw", "Hi"], "--raw"),
        (["--output", "out.jsonl", "Hi"], "--prompts"),
        (["--prompts", "/no/such/file", "--output", "out.jsonl"], "/no/such/file"),
        (["--prompts", "p", "--output", "r.csv", "--draft", "/no/such/model"], "r.jsonl"),
        (["--trace", "/no/such/directory/t.html", "Hi"], "t.html"),
    ],
)
def test_invalid_input_gives_a_one_line_error(run_usd, arguments, expected):
    message, out, _ = run_usd("generate", *arguments)
    assert expected in message and "\n" not in message and not out


def test_unknown_option_is_rejected(run_usd):
    code, _, err = run_usd("generate", "--temprature", 1, "Hi")
    assert code == 2 and "--temprature" in err


def test_remote_code_runs_only_when_trusted(run_usd, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    message, _, _ = run_usd("generate", "--draft", tmp_path, "Hi", stdin=b"y\n")
    assert "custom code" in message and not marker.exists()


def test_chat_keeps_history_until_new(run_usd, tmp_path):
    code, out, _ = run_usd("chat", "--trace", tmp_path / "t.html", stdin=b"Hi\nHi\n\n/new\nHi\n")
    first, second, third = out.splitlines()
    assert code == 0 and first == third != second
    assert "24 tokens in" in (tmp_path / "t.html").read_text()


def test_chat_commands_are_not_sent_to_the_model(run_usd):
    code, out, err = run_usd("chat", stdin=b"/help\n/hlep\n/usr is what?\n/exit\nHi\n")
    assert code == 0 and len(out.splitlines()) == 1
    assert "/new " in err and "no command /hlep" in err


@pytest.mark.parametrize("supports_bracketed_paste", [False, True])
def test_pasted_lines_are_one_turn(supports_bracketed_paste):
    """A terminal uses bracketed paste only on request. GNU readline requests it; libedit cannot."""
    master_fd, slave_fd = pty.openpty()
    program = "import sys, usd.cli.chat as c; print(repr(next(c.read_turns())), file=sys.stderr)"
    streams = {"stdin": slave_fd, "stdout": slave_fd, "stderr": subprocess.PIPE}
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **streams) as child:
        os.close(slave_fd)
        terminal_output = b""
        while b"> " not in terminal_output:
            terminal_output += os.read(master_fd, 100)
        keys, is_requested = "a\r\tbé\r\rc\r".encode(), b"\x1b[?2004h" in terminal_output
        os.write(
            master_fd,
            b"\x1b[200~" + keys + b"\x1b[201~\r"
            if supports_bracketed_paste and is_requested
            else keys,
        )
        try:
            assert child.communicate(timeout=60)[1].decode() == "'a\\n\\tbé\\n\\nc'\n"
            assert is_requested == ("GNU" in readline.__doc__)
        finally:
            os.close(master_fd)


@pytest.mark.parametrize("command", ["generate", "bulk", "chat", "rank", "bench", "check"])
def test_every_command_applies_system_and_chat_template_kwargs(
    run_usd, checkpoint_directories, tmp_path, monkeypatch, command
):
    chats, render = [], PreTrainedTokenizerBase.apply_chat_template

    def record_and_render(self, messages, **options):
        if messages[-1]["content"] == "Hi":
            chats.append((messages[0]["content"], options.get("mood")))
        return render(self, messages, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "apply_chat_template", record_and_render)
    (tmp_path / "p.txt").write_text("Hi\n")
    file = ["--prompts", tmp_path / "p.txt"]
    arguments = {
        "bulk": ["generate", *file, "--output", tmp_path / "out"],
        "rank": ["rank", *file, "--draft", "/no/such/directory"],
        "bench": ["bench", *file, "--mode", "usd-text", "--mode", "transformers-plain"],
        "check": ["check", *file],
    }.get(command, [command])
    chat_arguments = ["--system", "Be brief.", "--chat-template-kwargs", '{"mood": "glad"}']
    assert run_usd(*arguments, *chat_arguments, stdin=b"Hi\n")[0] == 0
    assert set(chats) == {("Be brief.", "glad")}


def test_failed_row_exits_non_zero_until_it_is_fixed(run_usd, tmp_path):
    prompts, output = tmp_path / "p.csv", tmp_path / "out.jsonl"
    arguments = ["generate", "--prompts", prompts, "--output", output]
    prompts.write_text("id,prompt\na,One, two\nb,Three\n")
    assert all("1 of 2 rows failed" in run_usd(*arguments)[0] for _ in range(2))
    prompts.write_text('id,prompt\na,"One,\ntwo"\nb,Three\n')
    assert run_usd(*arguments)[0] == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(row["id"], len(row["token_ids"])) for row in rows] == [("b", 8), ("a", 8)]


def test_existing_results_with_a_csv_suffix_are_resumed(run_usd, tmp_path):
    (prompts := tmp_path / "p.txt").write_text("One\n")
    run_usd("generate", "--prompts", prompts, "--output", tmp_path / "r.jsonl")
    output = (tmp_path / "r.jsonl").rename(tmp_path / "r.csv")
    prompts.write_text("One\nTwo\n")
    assert run_usd("generate", "--prompts", prompts, "--output", output)[0] == 0
    assert [json.loads(row)["prompt"] for row in output.read_text().splitlines()] == ["One", "Two"]


@pytest.mark.parametrize("name", ["a/b", "HuggingFaceTB/SmolLM2-135M-Instruct", "/long name" * 7])
def test_table_does_not_wrap_names_at_80_columns(monkeypatch, capsys, name):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    values = ("2.45", "112.5 ms", "1350 MB", "85%", "2.10x")
    print_table(HEADERS, [(name, *values), ("other", *values)])
    out = capsys.readouterr().out
    assert out.split(name)[1].split() == " ".join([*values, "other", *values]).split()
    assert max(map(len, re.sub(r"\x1b\[\d*m", "", out).splitlines())) <= 80


@pytest.mark.parametrize("name_repeats", [1, 3], ids=["inline", "separate line"])
def test_table_prints_markup_and_escape_sequences_literally(monkeypatch, capsys, name_repeats):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    name = "[red]a[/red] :smile: \x1b[31m" * name_repeats
    print_table(("Name", "Value"), [(name, "[b]1")])
    out = capsys.readouterr().out
    assert name.replace("\x1b", r"\x1b") in out and "[b]1" in out and "\x1b[31m" not in out


@pytest.mark.slow
def test_bench_and_rank_print_tables_and_json(run_usd, checkpoint_directories, tmp_path):
    (tmp_path / "p.txt").write_text("Hi\n")
    arguments = ["--draft", checkpoint_directories["good"], "--prompts", tmp_path / "p.txt"]
    for command, key, name in (("bench", "results", "usd-text"), ("rank", "candidates", "lookup")):
        code, out, _ = run_usd(command, *arguments)
        assert code == 0 and name in out and "\x1b" not in out
        assert name in str(json.loads(run_usd(command, *arguments, "--json")[1])[key])


def test_check_exits_non_zero_on_a_mismatch(run_usd, checkpoint_directories, monkeypatch):
    code, out, _ = run_usd("check", "--draft", checkpoint_directories["good"])
    assert code == 0 and "The distance, from 0 to 1, is" in out

    def make_wrong_window_spec(tensor_specs, windows):
        # The window is longer than the self-test's sequence, so the self-test passes.
        return KVCacheSpec(tensor_specs, (24,) * len(windows))

    monkeypatch.setattr(forward_tests, "KVCacheSpec", make_wrong_window_spec)
    code, out, _ = run_usd("check", "--draft", checkpoint_directories["good"])
    assert code == 1 and "fault: prompt" in out and "logit gap" in out


@pytest.fixture
def untrusted_steps():
    pair = make_tiny_pair()
    token_ids = pair.tokenizer(UNTRUSTED_TEXT * 2).input_ids
    remaining_ids = iter(token_ids)
    options = {
        "prefix_allowed_tokens_fn": lambda *_: [next(remaining_ids)],
        "max_new_tokens": len(token_ids),
    }
    return list(pair.progress(["Hi"], **options)), pair.tokenizer


def test_terminal_output_escapes_untrusted_text(untrusted_steps, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    stream_text(untrusted_steps[0], show_drafts=False)
    assert (
        capsys.readouterr().out
        == 2 * UNTRUSTED_TEXT.replace("\x1b", r"\x1b").replace("\x07", r"\x07") + "\n"
    )
    stream_text(untrusted_steps[0], show_drafts=True)
    coloured = capsys.readouterr().out
    assert "\x1b[36m" in coloured and "\x1b[31m" not in coloured


def test_trace_escapes_untrusted_text(untrusted_steps):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(trace_page(*untrusted_steps))
    assert "script" not in tags and UNTRUSTED_TEXT * 2 in "".join(texts)
    assert tags.count("section") == len(untrusted_steps[0])


@pytest.mark.parametrize("is_tty", [False, True])
def test_loading_status_is_printed_only_to_a_terminal(run_usd, is_tty, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: is_tty, raising=False)
    assert ("Preparing the target ..." in run_usd("generate", "Hi")[2]) == is_tty
