"""Replacing a file atomically."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: Path, temporary_name: str = "") -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds."""
    random_name = f".{path.name[:50]}.{secrets.token_hex(4)}.tmp"
    temporary_path = path.with_name(temporary_name or random_name)
    try:
        yield temporary_path
        commit_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def commit_file(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`, after its content has reached the disk."""
    with source.open("r+b") as file:
        os.fsync(file.fileno())
    os.replace(source, destination)
