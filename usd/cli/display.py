"""Terminal output. Markup and escape sequences in text from a model or a user stay literal."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich.progress
from rich.console import Console
from rich.segment import SegmentLines
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from usd.api.output_processor import Progress

UNLIMITED_WIDTH = 10_000
SOURCE_STYLES = {"drafter": "green", "lookup": "cyan", "target": "yellow"}
# Control characters except tab and newline, and bidirectional formatting characters.
_CONTROL_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def escape_controls(text: str) -> str:
    return _CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def to_literal(text: str, style: str = "") -> Text:
    return Text(escape_controls(text), style)


def print_text(text: str, style: str = "", stderr: bool = False) -> None:
    """Print `text` literally, on rank 0 only."""
    if is_main_process():
        Console(stderr=stderr, soft_wrap=True).print(to_literal(text, style))


def print_status(activity: str) -> None:
    """Print `activity` if stderr is a terminal. A spinner's thread would disturb the profiler."""
    if sys.stderr.isatty():
        print_text(f"{activity} ...", style="dim", stderr=True)


def print_json(result: Any) -> None:
    print(json.dumps(asdict(result), indent=2))


def build_table(headers: Sequence[str], rows: Iterable[Sequence[str]], **options: Any) -> Table:
    """Return a borderless table with `options` for each column. Column 0 is left-justified."""
    table = Table(*(Column(header, **options) for header in headers), box=None, pad_edge=False)
    table.columns[0].justify = "left"
    for row in rows:
        table.add_row(*map(to_literal, row))
    return table


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` with no cell wrapped or truncated. Column 0 contains names."""
    console = Console(width=UNLIMITED_WIDTH)
    max_width = Console().width if sys.stdout.isatty() else UNLIMITED_WIDTH
    wrapped_headers = [header.replace(" ", "\n") for header in headers]
    for candidate_headers in (headers, wrapped_headers):
        table = build_table(candidate_headers, rows, justify="right")
        if console.measure(table).maximum <= max_width:
            return console.print(table)
    # Still too wide: print each name on a line of its own, above its values.
    value_rows = [["", *row[1:]] for row in rows]
    table = build_table(["", *wrapped_headers[1:]], value_rows, justify="right")
    lines = console.render_lines(table, pad=False, new_lines=True)
    console.print(SegmentLines(lines[: -len(rows)]))
    for row, line in zip(rows, lines[-len(rows) :], strict=True):
        console.print(to_literal(row[0]), SegmentLines([line]))


def format_number(value: float | None, template: str, unit: float = 1) -> str:
    return "-" if value is None else template.format(value / unit)


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback. The bar redraws only when called, so it disturbs no timing."""
    console = Console(stderr=True)
    is_hidden = not (console.is_terminal and is_main_process())
    with rich.progress.Progress(
        console=console, transient=True, auto_refresh=False, disable=is_hidden
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda count, total: bar.update(task, completed=count, total=total, refresh=True)


def stream_text(outputs: Iterable["Progress"], show_drafts: bool) -> list["Progress"]:
    """Stream the text of `outputs` (verbatim to a pipe), print statistics, and return `outputs`."""
    from usd.tools.trace import get_source_name

    console, steps = Console(soft_wrap=True, quiet=not is_main_process()), []
    for progress in outputs:
        steps.append(progress)
        if console.is_terminal:
            for text, source in progress.pieces:
                style = SOURCE_STYLES[get_source_name(source)] if show_drafts else ""
                console.print(to_literal(text, style), end="")
        elif is_main_process():
            print(progress.text, end="", flush=True)
    console.print()
    if show_drafts and console.is_terminal:
        console.print("  ".join(f"[{style}]■ {name}[/]" for name, style in SOURCE_STYLES.items()))
    if completion := steps[-1].completion:
        stats = completion.stats
        speed = f"{stats.tokens} tokens, {stats.tokens_per_second:.1f} tokens/s"
        print_text(f"{speed}, {stats.tokens_per_pass:.2f} tokens per target pass", stderr=True)
    return steps


def check_output_path(path: Path | None) -> None:
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"Cannot write {path}: it is a directory, or its parent does not exist.")


def write_trace(path: Path | None, steps: Sequence["Progress"], tokenizer: Any) -> None:
    from usd.tools.trace import trace_page

    if path is not None and is_main_process():
        path.write_text(trace_page(steps, tokenizer), encoding="utf-8")
