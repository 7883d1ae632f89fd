"""The JSON Lines output of a bulk run: locked by one writer, and crash-safe."""

import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import lock_descriptor

from usd.core.files import replace_atomically

Row = dict[str, Any]

ADVICE = "Choose another output file."
_ROW_PREFIX = b'{"line": 0, "prompt": '
_IS_WINDOWS = sys.platform == "win32"
_OTHER_FORMAT_SUFFIX = re.compile(
    r"\.(csv|tsv|xls[xmb]?|ods|numbers|parquet|arrow|feather|avro|orc|h5|db|sqlite3?|pkl|pickle"
    r"|xml|html?|ya?ml|docx?|pdf|zip|gz|bz2|xz|zst)",
    re.IGNORECASE,
)


def check_output_suffix(path: Path) -> None:
    """Reject a suffix that implies another format, unless `path` already contains results."""
    if not _OTHER_FORMAT_SUFFIX.fullmatch(path.suffix):
        return
    if path.is_file():
        with path.open("rb") as file:
            prefix = file.read(1024).lstrip()
        if prefix and _starts_like_row(prefix):
            return
    raise ValueError(
        f"Can't write {path}: results are JSON Lines, not {path.suffix}. "
        f"Name the output file {path.with_suffix('.jsonl').name}."
    )


class ResultWriter:
    """The lock is on the inode, so it also covers symbolic and hard links."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self._stack = path, stack
        self._file = self._open_locked()

    def read_rows(self) -> Iterator[Row]:
        """Yield the complete rows. This doesn't modify the file, which may yet be rejected."""
        return (row for _, row in self._read_lines() if row)

    def resume(self, excluded: Collection[int]) -> None:
        """Remove a partially written last row, and the rows of the line numbers `excluded`."""
        size, last_line = 0, b"\n"
        for last_line, _ in self._read_lines():
            size += len(last_line)
        self._file.truncate(size)
        if not last_line.endswith(b"\n"):
            self._file.write(b"\n")
        if excluded:
            self._remove_rows(excluded)

    def append_row(self, row: Row) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()

    def fsync(self) -> None:
        os.fsync(self._file.fileno())

    def _read_lines(self) -> Iterator[tuple[bytes, Row | None]]:
        self._file.seek(0)
        for number, text in enumerate(self._file, start=1):
            row = None
            with suppress(ValueError, RecursionError):
                row = json.loads(text)
            match row:
                case {"line": int(), "prompt": _, "settings": {"format": _, "seed": int()}}:
                    yield text, row
                case None if not text.strip():
                    yield text, None
                case None if not text.endswith(b"\n") and _starts_like_row(text):
                    return  # A killed process wrote only the start of this row.
                case _:
                    raise ValueError(f"{self.path}, line {number}: not a result row. {ADVICE}")

    def _remove_rows(self, excluded: Collection[int]) -> None:
        """Atomically replace the file with a locked and synced copy that lacks `excluded`."""
        real_path = self.path.resolve()
        with replace_atomically(real_path) as temporary_path, ExitStack() as on_failure:
            temporary_path.touch(0o600, exist_ok=False)
            new_file = temporary_path.open("a+b")
            on_failure.callback(_close_quietly, new_file)
            self._lock_file(new_file)
            new_file.writelines(
                text for text, row in self._read_lines() if row and row["line"] not in excluded
            )
            new_file.flush()
            shutil.copymode(real_path, temporary_path)
            size = new_file.tell()
            on_failure.pop_all()
            if _IS_WINDOWS:  # Neither the source nor the destination of a rename may be open.
                new_file.close()
                self._file.close()
        if _IS_WINDOWS:  # It can't open a directory, so the rename is not synced.
            self._file = self._open_locked()
            if real_path.stat().st_size != size:
                raise self._make_lock_error()  # Another run appended rows while it was unlocked.
            return
        self._file = new_file
        directory_fd = os.open(real_path.parent, os.O_RDONLY)
        self._stack.callback(os.close, directory_fd)
        os.fsync(directory_fd)  # Otherwise a power loss could undo the rename and lose new rows.

    def _open_locked(self) -> BinaryIO:
        file = self._lock_file(self.path.open("a+b"))
        if not os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
            raise self._make_lock_error()  # It was replaced between `open` and `_lock_file`.
        return file

    def _lock_file(self, file: BinaryIO) -> BinaryIO:
        self._stack.enter_context(file)
        if not lock_descriptor(file.fileno(), blocking=False):
            raise self._make_lock_error()
        return file

    def _make_lock_error(self) -> ValueError:
        return ValueError(f"Another run is writing to {self.path}.")


def _starts_like_row(text: bytes) -> bool:
    start = re.sub(rb"\d+", b"0", text, count=1)
    return _ROW_PREFIX.startswith(start[: len(_ROW_PREFIX)])


def _close_quietly(file: BinaryIO) -> None:
    with suppress(OSError):  # Closing flushes, which fails again on a full disk.
        file.close()
