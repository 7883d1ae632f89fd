"""`usd vocab`: compare the vocabularies of two tokenizers."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from usd.cli.display import build_table, print_json
from usd.cli.options import DraftRevision, Json, Offline, Revision, TrustRemoteCode
from usd.tools.prompts.text import escape_token, read_text

if TYPE_CHECKING:
    from usd.tools.vocab import OverlapCount, Token, VocabularyReport

_LINE_LABELS = ("target ", "draft  ")


def vocab(
    target: Annotated[str, Argument(help="The target's Hub name or directory.")],
    draft: Annotated[str, Argument(help="The drafter's Hub name or directory.")],
    text: Annotated[
        Path | None, Option("--text", metavar="FILE", help="UTF-8 text to align.")
    ] = None,
    revision: Revision = None,
    draft_revision: DraftRevision = None,
    offline: Offline = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Compare two tokenizers. No weights are downloaded."""
    content = None if text is None else read_text(text)
    from usd.tools.vocab import compare_vocabularies

    report = compare_vocabularies(
        target,
        draft,
        content,
        revision=revision,
        draft_revision=draft_revision,
        local_files_only=offline,
        trust_remote_code=trust_remote_code,
    )
    if as_json:
        return print_json(report)
    console = Console()
    console.print(_build_summary(report))
    if report.identical:
        console.print("The two vocabularies are identical.")
    for label, side in (("target", report.target), ("draft", report.draft)):
        if side.commonest_unmapped:
            basis = "by vocabulary rank" if content is None else "in the text"
            console.print(Text(f"\nMost frequent unmapped {label} tokens, {basis}", style="bold"))
            tokens = (
                _format_token(entry.token) + (f"×{entry.count}" if entry.count else "")
                for entry in side.commonest_unmapped
            )
            console.print(*tokens, sep="  ")
    if report.alignment:
        console.print(Text("\nAligned tokens (| ends both, ¦ ends one, · is a space)", "bold"))
        for target_line, draft_line in _wrap_alignment(report, console.width):
            console.print(target_line, draft_line, "", sep="\n")


def _format_token(token: "Token") -> Text:
    return Text(escape_token(token.text), "" if token.mapped else "yellow")


def _format_overlap(count: "OverlapCount | None") -> str:
    if count is None:
        return ""
    return f"{count.shared:,} of {count.total:,} ({count.shared / max(count.total, 1):.1%})"


def _build_summary(report: "VocabularyReport") -> Table:
    sides = (report.target, report.draft)
    cells_by_label = {
        "Tokenizer": [side.name for side in sides],
        "Family": [side.family for side in sides],
        "Space marker": [side.space_sign.strip() or "a plain space" for side in sides],
        "Token ids": [f"{side.size:,}" for side in sides],
        "Vocabulary overlap": [_format_overlap(side.vocabulary_overlap) for side in sides],
        "Text overlap": [_format_overlap(side.text_overlap) for side in sides],
    }
    rows = ([label, *cells] for label, cells in cells_by_label.items() if any(cells))
    return build_table(("", "Target", "Draft"), rows, overflow="fold")


def _wrap_alignment(report: "VocabularyReport", width: int) -> Iterator[list[Text]]:
    """Yield (target, draft) line pairs, wrapped at `width` between aligned spans."""
    lines: list[Text] = []
    for span in report.alignment or []:
        cells = [Text("¦").join(map(_format_token, tokens)) for tokens in (span.target, span.draft)]
        cell_width = max(cell.cell_len for cell in cells)
        if lines and lines[0].cell_len + cell_width + 1 > width:
            yield lines
            lines = []
        lines = lines or [Text.assemble((label, "dim")) for label in _LINE_LABELS]
        for line, cell in zip(lines, cells, strict=True):
            line.append(cell).append(" " * (cell_width - cell.cell_len)).append("|", "dim")
    if lines:
        yield lines
