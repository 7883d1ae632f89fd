"""The `usd` command. Subcommands import torch lazily, so that `--help` is fast."""

import os
import sys
import warnings
from typing import Any

import typer

from usd.cli.adapt import adapt
from usd.cli.bench import bench
from usd.cli.chat import chat
from usd.cli.check import check
from usd.cli.display import escape_controls, is_main_process
from usd.cli.generate import generate
from usd.cli.options import expand_option_groups
from usd.cli.rank import rank
from usd.cli.serve import serve
from usd.cli.vocab import vocab

app = typer.Typer(
    help="Speculative decoding across tokenizers: the target model's output at lower latency.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, chat, serve, adapt, rank, bench, check, vocab):
    app.command()(expand_option_groups(command))


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not (sys.stderr.isatty() and is_main_process()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.showwarning = _show_warning
    try:
        app(prog_name="usd")
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        rank = "" if is_main_process() else f" (rank {os.environ['RANK']})"
        sys.exit(f"usd{rank}: {escape_controls(str(error))}")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if is_main_process():
        print(f"usd: warning: {escape_controls(str(message))}", file=sys.stderr)
