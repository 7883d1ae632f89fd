"""Prompts in a CSV or TSV file, under a header that names the columns."""

import csv
import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from usd.tools.prompts.records import KEYS, PROMPT_KEYS, PromptRecord, normalize_key, parse_cells
from usd.tools.prompts.text import MAX_FILE_BYTES

_DELIMITERS = ",;\t"
_MAX_HEADER_LENGTH = 10_000  # Characters.


def is_header(line: str) -> bool:
    """Return whether `line` has two known keys. "Be brief, prompt, and kind" has only one."""
    return any(len(keys & KEYS) > 1 for keys in _parse_header(line).values())


def parse_table(path: Path, text: str) -> list[PromptRecord]:
    """Records are numbered by row after the header, so newlines in a cell shift no number."""
    first_line = next(line for line in text.split("\n") if line.strip(_DELIMITERS + ' "'))
    if not (keys_by_delimiter := _parse_header(first_line)):
        raise ValueError(
            f'{path} has no column named "prompt" or "messages" in its first row, which is '
            f"{first_line[:80]!r}. Add such a header, or name it .txt if each line is a prompt."
        )
    delimiter = max(keys_by_delimiter, key=first_line.count)
    if delimiter not in first_line:  # There is one column, so rows are not split.
        delimiter = "\0"
    previous_limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        rows = list(_read_rows(path, text, delimiter, skip_space=f"{delimiter} " in first_line))
    finally:
        csv.field_size_limit(previous_limit)
    non_empty = [(index, row) for index, row in enumerate(rows) if "".join(row).strip()]
    (header_index, header), *body = non_empty
    for name in header:
        if normalize_key(name) in KEYS and header.count(name) > 1:
            raise ValueError(f"{path} has two columns named {name!r}.")
    return [_parse_row(index - header_index, header, row) for index, row in body]


def _parse_header(line: str) -> dict[str, set[str]]:
    """Return the keys in `line` for each delimiter that yields a prompt column."""
    rows = {d: next(csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=d)) for d in _DELIMITERS}
    keys = {d: {normalize_key(name.strip(' "')) for name in row} for d, row in rows.items()}
    return {delimiter: names for delimiter, names in keys.items() if names & PROMPT_KEYS}


def _read_rows(path: Path, text: str, delimiter: str, skip_space: bool) -> Iterator[list[str]]:
    source, start_line = io.StringIO(text), 1
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=skip_space, strict=True)
    try:
        for row in reader:
            yield row
            start_line = reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"{path}, line {start_line}: a quoted cell does not end with a closing quote. "
            "Put the whole cell in quotes, and double each quote inside it."
        ) from None


def _parse_row(number: int, header: list[str], row: list[str]) -> PromptRecord:
    names = [name.strip(' "') or f"column {index}" for index, name in enumerate(header, start=1)]
    record = parse_cells(number, dict(zip(names, row, strict=False)))
    if "".join(row[len(header) :]).strip():
        error = f"{len(row)} cells under {len(header)} columns. Put the prompt in quotes."
        return replace(record, prompt=None, error=error)
    return record
