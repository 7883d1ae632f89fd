"""Reads prompt files: plain text with one prompt per line, JSON Lines, a JSON array or CSV."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from usd.core.prompt_lists import check_prompts
from usd.tools.prompts.csv_reader import is_header, parse_table
from usd.tools.prompts.records import PromptRecord, is_chat, is_token_ids, parse_json, parse_record
from usd.tools.prompts.text import read_text

ProgressCallback = Callable[[int, int], None]  # Called with the completed and the total count.


def ignore_progress(completed: int, total: int) -> None:
    pass


def read_lines(path: Path | str) -> list[PromptRecord]:
    """Return the non-empty records. An invalid record has an `error`; an invalid file raises."""
    records, _ = _read_records(Path(path))
    _warn_of_unused_keys(key for record in records for key in record.other_keys)
    return records


def read_prompts(path: Path | None) -> list[Any]:
    """Return the prompts in `path`, or the built-in ones. An invalid one raises `ValueError`."""
    records, unit = _read_records(path or Path(str(files("usd.tools.prompts") / "prompts.jsonl")))
    prompts, unused_keys = list[Any](), list[str]()
    for record in records:
        if record.error:
            raise ValueError(f"{path}, {unit} {record.number}: {record.error}")
        prompt = record.prompt  # That of an OpenAI request may be a list of prompts.
        is_single = isinstance(prompt, str) or is_chat(prompt) or is_token_ids(prompt)
        prompts += [prompt] if is_single or record.request_fields is None else prompt
        unused_keys += (*record.options, *(record.request_fields or ()), *record.other_keys)
    _warn_of_unused_keys(unused_keys)
    return prompts


def to_records(prompts: Iterable[Any]) -> list[PromptRecord]:
    """Return numbered records for `prompts`: prompts, records, or dicts with a record's keys."""
    check_prompts(prompts, " For a file, pass read_lines(path).")
    records, unused_keys = [], list[str]()
    for number, item in enumerate(prompts, start=1):
        if isinstance(item, Mapping):
            item = parse_record(number, item)
            unused_keys += item.other_keys
        records.append(item if isinstance(item, PromptRecord) else PromptRecord(number, item))
    if len({record.number for record in records}) < len(records):
        raise ValueError("Two of the prompts have the same line number.")
    _warn_of_unused_keys(unused_keys)
    return records


def to_chat(prompt: Any, tokenizer: Any, raw: bool = False, system: str | None = None) -> Any:
    """Wrap a string `prompt` in a user message, unless `raw` or `tokenizer` has no chat template.

    A chat without a system message gets `system`.
    """
    if isinstance(prompt, str) and tokenizer.chat_template and not raw:
        prompt = [{"role": "user", "content": prompt}]
    if not system or has_system_message(prompt):
        return prompt
    if isinstance(prompt, str):
        reason = "the prompt is raw" if raw else "the target has no chat template"
        raise ValueError(f"A system message needs a chat, and {reason}.")
    if not is_chat(prompt):
        raise ValueError("A system message needs a chat, and the prompt is not a list of messages.")
    return [{"role": "system", "content": system}, *prompt]


def has_system_message(prompt: Any) -> bool:
    match prompt:
        case [{"role": "system" | "developer"}, *_]:
            return True
    return False


def _read_records(path: Path) -> tuple[list[PromptRecord], str]:
    """Return the records, and the unit of their numbers: "line", "item" or "row"."""
    text, suffix = read_text(path), path.suffix.lower()
    if "\0" in text:
        raise ValueError(f"{path} contains NUL bytes: it is UTF-16 or binary. Save it as UTF-8.")
    lines = {number: line for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    first_line, unit = next(iter(lines.values()), "").strip(), "line"
    has_json_suffix = suffix in (".jsonl", ".ndjson", ".json")
    if not text.strip(',;" \t\n'):
        records = []
    elif _is_json_document(text, first_line, suffix):
        if not has_json_suffix:
            raise ValueError(f"{path} contains JSON, not one prompt per line. Name it .json.")
        records, unit = _parse_document(path, text), "item"
    elif has_json_suffix or re.match(r'\{ *"', first_line):
        records = [_parse_json_line(number, line) for number, line in lines.items()]
    elif suffix in (".csv", ".tsv") or is_header(first_line):
        records, unit = parse_table(path, text), "row"
    elif re.match(r'\[\s*\{\s*"', first_line):
        raise ValueError(f"{path} contains JSON, not one prompt per line. Name it .jsonl.")
    else:
        records = [PromptRecord(number, line) for number, line in lines.items()]
    if not records:
        raise ValueError(f"{path} contains no prompts.")
    return records, unit


def _is_json_document(text: str, first_line: str, suffix: str) -> bool:
    """Return whether `text` is meant as a single JSON value, and not as JSON Lines."""
    if first_line in ("[", "{"):
        return True
    if not first_line.startswith(("[", "{")):
        return False
    if _is_json(text):
        return first_line.startswith("[") or not _is_json(first_line)
    return suffix == ".json" and first_line.startswith("[") and not _is_json(first_line)


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError:
        return False
    return True


def _parse_document(path: Path, text: str) -> list[PromptRecord]:
    try:
        document = parse_json(text)
    except ValueError as error:
        raise ValueError(f"{path} is neither JSON nor JSON Lines: {error}.") from None
    if isinstance(document, list):
        return [parse_record(number, item) for number, item in enumerate(document, start=1)]
    if (record := parse_record(1, document)).error:
        raise ValueError(f"{path} contains one JSON object instead of an array of prompts.")
    return [record]


def _parse_json_line(number: int, line: str) -> PromptRecord:
    try:
        return parse_record(number, parse_json(line))
    except ValueError as error:
        reason = getattr(error, "msg", "too large or too deeply nested")
        return PromptRecord(number, None, f"not one JSON object on one line ({reason}).")


def _warn_of_unused_keys(keys: Iterable[str]) -> None:
    if names := ", ".join(map(repr, dict.fromkeys(keys))):
        warnings.warn(f"These keys of the prompts are not used: {names}.", stacklevel=3)
