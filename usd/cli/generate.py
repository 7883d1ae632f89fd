"""`usd generate`: one prompt to stdout, or a file of prompts to a JSON Lines file."""

import io
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from usd.cli import display
from usd.cli.options import (
    ChatArgs,
    Draft,
    ModelArgs,
    Prompts,
    Raw,
    SamplingArgs,
    ShowDrafts,
    SpeculativeArgs,
    Trace,
)
from usd.tools.bulk.result_writer import check_output_suffix
from usd.tools.prompts import read_lines


def generate(
    model_args: ModelArgs,
    prompt: Annotated[str | None, Argument(help="Read from stdin if omitted or -.")] = None,
    draft: Draft = None,
    *,
    sampling_args: SamplingArgs,
    speculative_args: SpeculativeArgs,
    chat_args: ChatArgs,
    raw: Raw = False,
    show_drafts: ShowDrafts = False,
    trace: Trace = None,
    prompts: Prompts = None,
    output: Annotated[
        Path | None, Option(metavar="FILE.jsonl", help="For --prompts. Resumed if it exists.")
    ] = None,
    batch_size: Annotated[int | None, Option(min=1, help="For --prompts. Default: 32.")] = None,
    shard_prompts: Annotated[
        bool, Option("--shard-prompts", help="Under torchrun, shard the prompts, not the target.")
    ] = False,
) -> None:
    """Complete a prompt, or a file of prompts."""
    display.check_output_path(trace)
    display.check_output_path(output)
    if prompts is None and (output or batch_size or shard_prompts):
        raise ValueError("--output, --batch-size and --shard-prompts require --prompts.")
    if prompts is not None and (prompt is not None or show_drafts or trace):
        raise ValueError("--prompts is incompatible with a prompt, --show-drafts and --trace.")
    if prompts is not None and output is None:
        raise ValueError("--prompts requires --output FILE.jsonl.")
    if output is not None and display.is_main_process():
        check_output_suffix(output)
    tensor_parallel = display.is_distributed() and not shard_prompts
    if prompts is None and prompt in (None, "-"):
        prompt = _read_stdin(tensor_parallel, allow_tty=prompt == "-")
    options = sampling_args.to_options() | speculative_args.to_options() | chat_args.to_options(raw)
    load_pair = partial(model_args.load_pair, draft, tensor_parallel)
    if prompts is not None and output is not None:
        options |= {"raw": raw, "system": chat_args.system, "shard": shard_prompts}
        options |= {"batch_size": batch_size} if batch_size else {}
        return _generate_file(load_pair, prompts, output, **options)
    pair = load_pair()
    outputs = pair.progress(chat_args.build_chats([prompt], pair.tokenizer, raw), **options)
    display.write_trace(trace, display.stream_text(outputs, show_drafts), pair.tokenizer)


def _generate_file(
    load_pair: Callable[[], Any], prompts: Path, output: Path, **options: Any
) -> None:
    from usd.core.process_group import ProcessGroup
    from usd.tools.bulk import generate_file

    group = ProcessGroup.init_world()
    records = group.broadcast_object(read_lines(prompts) if group.is_main_process else [])
    pair = load_pair()
    with display.show_progress("Generating") as report:
        summary = generate_file(pair, records, output, report=report, **options)
    message = f"{summary.written} rows written to {output}, {summary.tokens} tokens"
    display.print_text(f"{message}; {summary.already_done} rows already existed", stderr=True)
    if summary.failed and group.is_main_process:
        raise ValueError(
            f'{summary.failed} of {len(records)} rows failed: see "error" in {output}. '
            f"Fix their lines in {prompts} and rerun the command to generate them."
        )


def _read_stdin(tensor_parallel: bool, allow_tty: bool) -> str:
    if tensor_parallel:
        raise ValueError("Under torchrun, pass the prompt as an argument or use --prompts.")
    if sys.stdin.isatty() and not allow_tty:
        raise ValueError("Pass a prompt as an argument or on stdin, or use --prompts.")
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError("The prompt on stdin is not UTF-8.") from None
    if not text:
        raise ValueError("Received no prompt, as an argument or on stdin.")
    return text.removesuffix("\n")
