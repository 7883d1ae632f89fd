"""The output file's name, and its replacement under the rules of Windows."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.tools.test_bulk import CASES, read_rows
from usd.tools.bulk import generate_file, result_writer
from usd.tools.bulk.result_writer import ResultWriter, check_output_suffix


def make_row(number):
    return {"line": number, "prompt": "a", "settings": {"format": 2, "seed": 0}}


@pytest.mark.parametrize("name", ["r.csv", "r.TSV", "r.xlsx", "r.parquet", "r.jsonl.gz"])
@pytest.mark.parametrize("content", [None, "", "id,text\n"])
def test_the_suffix_of_another_format_is_rejected(tmp_path, name, content):
    path = tmp_path / name
    if content is not None:
        path.write_text(content)
    pair = type("PairWithoutModels", (), {"model": object()})
    with pytest.raises(ValueError, match=r"results are JSON Lines.*\.jsonl"):
        generate_file(pair, ["Hi"], path)
    assert (path.read_text() if path.exists() else None) == content


@pytest.mark.parametrize("case", ["format-1", "format-2"])
@pytest.mark.parametrize("size", [5, None])
def test_existing_results_are_accepted_under_any_suffix(tmp_path, case, size):
    (path := tmp_path / "r.csv").write_bytes((CASES / case / "killed.jsonl").read_bytes()[:size])
    check_output_suffix(path)


@pytest.fixture
def path_on_windows(tmp_path, monkeypatch):
    """A file of two rows. Open files can't be renamed or deleted, nor directories opened."""
    open_descriptor = os.open

    def require_closed(function):
        def call(*paths):
            open_paths = {file.path for file in psutil.Process().open_files()}
            if open_paths & set(map(str, paths)):
                raise PermissionError("The file is open.")
            return function(*paths)

        return call

    def open_file_only(path, *arguments, **options):
        if Path(path).is_dir():
            raise PermissionError("The path is a directory.")
        return open_descriptor(path, *arguments, **options)

    monkeypatch.setattr(result_writer, "_IS_WINDOWS", True)
    monkeypatch.setattr(os, "open", open_file_only)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, require_closed(getattr(os, name)))
    (path := tmp_path / "out").write_text("".join(json.dumps(make_row(n)) + "\n" for n in (1, 2)))
    return path


def test_rows_are_removed_and_the_file_is_locked_again(path_on_windows):
    with ExitStack() as stack:
        writer = ResultWriter(path_on_windows, stack)
        writer.resume(excluded={1})
        writer.append_row(make_row(3))
        with pytest.raises(ValueError, match="Another run"):
            ResultWriter(path_on_windows, stack)
    assert read_rows(path_on_windows) == [make_row(2), make_row(3)]
    assert list(path_on_windows.parent.iterdir()) == [path_on_windows]


def test_a_file_that_another_program_has_open_is_unchanged(path_on_windows):
    with path_on_windows.open(), ExitStack() as stack, pytest.raises(PermissionError):
        ResultWriter(path_on_windows, stack).resume(excluded={1})
    assert read_rows(path_on_windows) == [make_row(1), make_row(2)]
    assert list(path_on_windows.parent.iterdir()) == [path_on_windows]


def test_a_row_appended_while_the_file_is_unlocked_is_detected(path_on_windows, monkeypatch):
    replace = os.replace

    def replace_and_append(source, destination):
        replace(source, destination)
        with ExitStack() as stack:
            ResultWriter(destination, stack).append_row(make_row(1))

    monkeypatch.setattr(os, "replace", replace_and_append)
    with ExitStack() as stack, pytest.raises(ValueError, match="Another run"):
        ResultWriter(path_on_windows, stack).resume(excluded={1})
    assert read_rows(path_on_windows) == [make_row(1), make_row(2)]
