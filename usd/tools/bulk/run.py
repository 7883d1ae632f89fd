"""A bulk run: appends the missing rows to a result file, so that a killed run can resume."""

import secrets
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from usd.api.pair import DEFAULT_BATCH_SIZE, Pair
from usd.core.process_group import ProcessGroup
from usd.core.seeds import is_integer
from usd.tools.bulk.batch_runner import BatchRunner, build_row_header, get_batching_key
from usd.tools.bulk.result_writer import ADVICE, ResultWriter, Row, check_output_suffix
from usd.tools.bulk.run_metadata import Settings, build_settings, describe_mismatch
from usd.tools.prompts.reader import ProgressCallback, ignore_progress, to_chat, to_records
from usd.tools.prompts.records import EXTENDED_OPTIONS, PromptRecord

BATCHES_BETWEEN_SYNCS = 16
MAX_LINES_IN_WARNING = 20
_COMPARED_KEYS = ("prompt", "id", "options", "request_fields")


@dataclass(frozen=True)
class BulkSummary:
    written: int
    failed: int  # The rows with an error, including those of earlier runs.
    already_done: int
    tokens: int


def generate_file(
    pair: Pair,
    prompts: Iterable[Any],
    output: Path | str,
    *,
    seed: int | None = None,
    raw: bool = False,
    system: str | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    shard: bool = False,
    report: ProgressCallback = ignore_progress,
    **options: Any,
) -> BulkSummary:
    """Append a JSON row for each prompt that `output` lacks. Only rank 0 writes.

    `prompts` contains prompts, dicts with the keys of a prompt file, or records of `read_lines`.
    With `shard`, the processes of `torchrun` divide the prompts, and each has an unsharded pair.
    """
    records = to_records(prompts)
    group = ProcessGroup.init_world() if shard else ProcessGroup.from_model(pair.model)
    if group.is_main_process:
        check_output_suffix(Path(output))
    with pair.pin_models(), ExitStack() as stack:
        # Invalid options of the run raise here, instead of failing every row.
        dummy_prompt = to_chat("a", pair.tokenizer, raw, system)
        if not (seed is None or is_integer(seed)):
            raise ValueError(f"seed must be a single integer, not {seed!r}.")
        pair.progress([dummy_prompt], batch_size=batch_size, **options)
        options |= {"raw": raw, "system": system}
        settings = build_settings(pair, options)
        if shard and (mismatch := describe_mismatch(group.broadcast_object(settings), settings)):
            raise ValueError(f"Rank 0 has {mismatch}")
        writer = ResultWriter(Path(output), stack) if group.is_main_process else None
        settings, finished, failed_rows = group.broadcast_object(
            _scan_results(writer, records, settings, seed=seed) if writer else ({}, set(), {})
        )
        runner = BatchRunner(pair, settings["seed"], options, format=settings["format"])
        if settings["format"] == 1:
            records = _convert_to_format_1(records, output)
        # A failed row is kept only if validation rejects its record with the same error again.
        kept = {
            record.number
            for record in records
            if (row := failed_rows.get(record.number)) and runner.reproduces_error(record, row)
        }
        if writer:
            writer.resume(excluded=failed_rows.keys() - kept - finished)
        finished |= kept
        pending = [record for record in records if record.number not in finished]
        pending.sort(key=get_batching_key)
        shard_count, shard_index = (group.world_size, group.rank) if shard else (1, 0)
        written_count, failed_count, token_count = 0, len(kept), 0
        # Ranks gather their rows after each batch. One process batches a chunk continuously.
        chunk_size = batch_size * (shard_count if shard else BATCHES_BETWEEN_SYNCS)
        for start in range(0, len(pending), chunk_size):
            chunk = pending[start : start + chunk_size][shard_index::shard_count]
            rows: Iterable[Row] = runner.generate_rows(chunk, batch_size)
            if shard:
                rows = [row for rank_rows in group.all_gather(list(rows)) for row in rank_rows]
            for row in rows:
                if writer:
                    writer.append_row(row | {"settings": settings})
                written_count += 1
                failed_count += "error" in row
                token_count += len(row.get("token_ids", ()))
                report(len(finished) + written_count, len(records))
            if writer:
                writer.fsync()
    return BulkSummary(written_count, failed_count, already_done=len(finished), tokens=token_count)


def _scan_results(
    writer: ResultWriter, records: Sequence[PromptRecord], expected: Settings, seed: int | None
) -> tuple[Settings, set[int], dict[int, Row]]:
    """Return the file's settings, the finished line numbers, and the failed rows by line number.

    Raise `ValueError` if the settings differ, or the record of a row without an error.
    """
    record_by_number, settings = {record.number: record for record in records}, None
    finished, failed_rows, ignored = set(), {}, {}
    for row in writer.read_rows():
        stored, number = row.pop("settings"), row["line"]
        if stored != settings:
            seed = stored["seed"] if seed is None else seed
            if mismatch := describe_mismatch(stored, expected | {"seed": seed}):
                raise ValueError(f"{writer.path} was written with {mismatch} {ADVICE}")
            settings = stored
        if "error" in row:
            failed_rows[number] = row
            continue
        header = build_row_header(record_by_number[number]) if number in record_by_number else {}
        if stored["format"] != 1:
            header, ignored[number] = _split_ignored_fields(header, row)
        for key in ("prompt",) if stored["format"] == 1 else _COMPARED_KEYS:
            if row.get(key) != header.get(key):
                raise ValueError(
                    f"Line {number} of the prompts differs in its {key} from that in "
                    f"{writer.path}. Restore its content and position, or {ADVICE.lower()}"
                )
        finished.add(number)
    _warn_of_ignored_fields(writer.path, ignored)
    new_settings = expected | {"seed": secrets.randbits(31) if seed is None else int(seed)}
    return settings or new_settings, finished, failed_rows


def _split_ignored_fields(current: Row, stored: Row) -> tuple[Row, list[str]]:
    """Return `current` without the fields that an older release ignored, and their names."""
    if "request_fields" in stored:
        return current, []
    options, applied = current.get("options", {}), stored.get("options", {})
    names = [name for name in EXTENDED_OPTIONS if name in options and name not in applied]
    remaining = {name: value for name, value in options.items() if name not in names}
    if "request_fields" in current:
        names += [*current["request_fields"], 'the rules of OpenAI requests (no "response")']
    return current | {"options": remaining or None, "request_fields": None}, names


def _warn_of_ignored_fields(path: Path, names_by_line: Mapping[int, Sequence[str]]) -> None:
    numbers = sorted(number for number, names in names_by_line.items() if names)
    if not numbers:
        return
    listed = ", ".join(map(str, numbers[:MAX_LINES_IN_WARNING]))
    if len(numbers) > MAX_LINES_IN_WARNING:
        listed += f" and {len(numbers) - MAX_LINES_IN_WARNING} more"
    names = sorted({name for number in numbers for name in names_by_line[number]})
    warnings.warn(
        f"In {path}, the finished rows of lines {listed} were generated without applying "
        f"{', '.join(names)}. They are kept unchanged. To regenerate them, delete those rows, "
        f"or {ADVICE.lower()}",
        stacklevel=4,
    )


def _convert_to_format_1(records: Sequence[PromptRecord], output: Path | str) -> list[PromptRecord]:
    warnings.warn(
        f"{output} is in format 1 and resumes in it: the target is identified only by name, the "
        "lines' ids and options are ignored, and the text omits special tokens.",
        stacklevel=3,
    )
    return [replace(record, id=None, options={}, request_fields=None) for record in records]
