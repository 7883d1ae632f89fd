"""`usd chat`: an interactive chat. With the prefix cache, a turn prefills only its new tokens."""

import re
import select
import sys
from collections.abc import Iterator
from contextlib import suppress

from usd.cli.display import check_output_path, print_text, stream_text, write_trace
from usd.cli.options import (
    ChatArgs,
    Draft,
    ModelArgs,
    SamplingArgs,
    ShowDrafts,
    SpeculativeArgs,
    Trace,
)

HELP = """\
/new   clears the conversation
/exit  exits, as does Ctrl-D
/help  shows this help
Ctrl-C cancels a response. Lines pasted together form one message."""
PASTE_TIMEOUT_SECONDS = 0.05  # A line that arrives sooner was pasted, not typed.
_COMMAND_PATTERN = re.compile(r"/[A-Za-z?]+")


def chat(
    model_args: ModelArgs,
    draft: Draft = None,
    *,
    sampling_args: SamplingArgs,
    speculative_args: SpeculativeArgs,
    chat_args: ChatArgs,
    show_drafts: ShowDrafts = False,
    trace: Trace = None,
) -> None:
    """Chat in the terminal. Ctrl-C cancels a response, /new clears the chat and Ctrl-D exits."""
    check_output_path(trace)
    options = sampling_args.to_options() | speculative_args.to_options() | chat_args.to_options()
    pair = model_args.load_pair(draft)
    if not pair.tokenizer.chat_template:
        raise ValueError(f"{model_args.target} has no chat template. Use `usd generate` instead.")
    history: list[dict[str, str]] = []
    traced_steps = []
    for text in read_turns():
        if (command := text.strip()) == "/exit":
            return
        if command == "/new":
            history = []
        elif _COMMAND_PATTERN.fullmatch(command):
            notice = HELP if command == "/help" else f"There is no command {command}. See /help."
            print_text(notice, stderr=True)
        elif command:
            messages = [*history, {"role": "user", "content": text}]
            try:
                chats = chat_args.build_chats([messages], pair.tokenizer)
                steps = stream_text(pair.progress(chats, **options), show_drafts)
            except KeyboardInterrupt:
                print_text("\nThe turn was cancelled.", stderr=True)
            except ValueError as error:
                print_text(f"{error} /new clears the conversation.", stderr=True)
            else:
                response = "".join(step.text for step in steps)
                history = [*messages, {"role": "assistant", "content": response}]
                traced_steps += steps if trace else []
                write_trace(trace, traced_steps, pair.tokenizer)


def read_turns() -> Iterator[str]:
    """Yield each line from a pipe, or each group of pasted lines from a terminal."""
    is_tty = sys.stdin.isatty()
    with suppress(ImportError):
        import readline  # Enables line editing in `input`.

        if is_tty:  # A bracketed paste waits for Enter, however slowly its lines arrive.
            readline.parse_and_bind("set enable-bracketed-paste on")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            lines = [input("> " if is_tty else "")]
            with suppress(EOFError):
                while is_tty and not _COMMAND_PATTERN.fullmatch(lines[0].strip()) and _has_input():
                    lines.append(input())
            yield "\n".join(lines).rstrip("\n")


def _has_input() -> bool:
    return bool(select.select([sys.stdin], [], [], PASTE_TIMEOUT_SECONDS)[0])
