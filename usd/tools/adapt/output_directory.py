"""The output directory: a transformers checkpoint, a manifest and the state for resuming.

Every write is atomic, so a killed process leaves no partial file.
"""

import io
import json
import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from usd.core.files import commit_file, replace_atomically
from usd.tools.adapt.teacher_data import TeacherOutput

FORMAT = 1
MANIFEST_NAME = "usd-adapt.json"
_TEMPORARY_NAME = f"{MANIFEST_NAME}.new"
_ADVICE = "Pass an empty or new directory as output."
_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS answers (number INTEGER PRIMARY KEY, arrays)"


def read_manifest(path: Path) -> dict[str, Any] | None:
    """Return the parsed manifest, or None if the directory `path` is missing or empty."""
    if not path.exists() or (path.is_dir() and set(path.iterdir()) <= {path / _TEMPORARY_NAME}):
        return None
    try:
        manifest = json.loads((path / MANIFEST_NAME).read_bytes())
        version = manifest["format"]
    except (OSError, ValueError, KeyError, TypeError):
        message = f"{path} is not empty and has no valid {MANIFEST_NAME}. {_ADVICE}"
        raise ValueError(message) from None
    if version != FORMAT:
        raise ValueError(f"{path} has format {version!r}, but usd supports only format {FORMAT}.")
    return manifest


class OutputDirectory:
    def __init__(self, path: Path, run_config: Mapping[str, Any], stack: ExitStack) -> None:
        """Lock `path` until `stack` exits. Resuming requires an equal `run_config`."""
        self._path, self._work_path = path, path / "work"
        self._checkpoint_path = self._work_path / "training.safetensors"
        if read_manifest(path) is None:
            with self._report_write_errors():
                path.mkdir(parents=True, exist_ok=True)
            self.manifest: dict[str, Any] = {"format": FORMAT, **run_config}
            self.update_manifest(seconds=0.0)
        with self._report_write_errors():
            self._work_path.mkdir(exist_ok=True)
            try:
                stack.enter_context(FileLock(self._work_path / "lock", blocking=False))
            except Timeout:
                raise ValueError(f"Another run is writing to {path}.") from None
        self.manifest = read_manifest(path) or {}
        for name, value in json.loads(json.dumps(run_config)).items():
            if self.manifest.get(name) != value:
                raise ValueError(f"{path} belongs to a run that differs in its {name}. {_ADVICE}")
        with self._report_write_errors():
            self._database = sqlite3.connect(self._work_path / "answers.sqlite")
            stack.enter_context(closing(self._database))
            self._database.execute(_CREATE_TABLE)

    def update_manifest(self, **fields: Any) -> None:
        self.manifest |= fields
        path = self._path / MANIFEST_NAME
        with self._report_write_errors(), replace_atomically(path, _TEMPORARY_NAME) as new_path:
            new_path.write_text(json.dumps(self.manifest, indent=2), encoding="utf-8")

    def add_output(self, output: TeacherOutput) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, ids=output.ids, top_ids=output.top_ids, top_logprobs=output.top_logprobs)
        row = (output.index, buffer.getvalue())
        with self._report_write_errors(), self._database:
            self._database.execute("INSERT INTO answers VALUES (?, ?)", row)

    def list_indices(self) -> list[int]:
        rows = self._database.execute("SELECT number FROM answers ORDER BY number")
        return [row[0] for row in rows]

    def load_output(self, index: int) -> TeacherOutput:
        cursor = self._database.execute("SELECT arrays FROM answers WHERE number = ?", (index,))
        data = np.load(io.BytesIO(cursor.fetchone()[0]))
        return TeacherOutput(index, data["ids"].tolist(), data["top_ids"], data["top_logprobs"])

    def save_checkpoint(self, weights: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        tensors = {name: weight.detach().contiguous() for name, weight in weights.items()}
        path = self._checkpoint_path
        with self._report_write_errors(), replace_atomically(path, "training.new") as new_path:
            save_file(tensors, new_path, {"state": json.dumps(state)})

    @torch.no_grad()
    def load_checkpoint(self, weights: Mapping[str, Tensor], output_count: int) -> dict[str, Any]:
        """If a checkpoint for `output_count` outputs exists, fill `weights`; return its state."""
        if not self._checkpoint_path.exists():
            return {}
        with safe_open(self._checkpoint_path, "pt") as checkpoint:
            if (state := json.loads(checkpoint.metadata()["state"]))["answers"] != output_count:
                return {}
            for name, weight in weights.items():
                weight.copy_(checkpoint.get_tensor(name))
        return state

    def delete_checkpoint(self) -> None:
        self._checkpoint_path.unlink(missing_ok=True)

    def save_model(self, model: Any, tokenizer: Any) -> None:
        shutil.rmtree(staging := self._work_path / "staging", ignore_errors=True)
        with self._report_write_errors(), ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            model.save_pretrained(staging)
            tokenizer.save_pretrained(staging)
            for file in sorted(path for path in staging.rglob("*") if path.is_file()):
                (destination := self._path / file.relative_to(staging)).parent.mkdir(exist_ok=True)
                commit_file(file, destination)

    @contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Each library has its own type for a full disk, and tokenizers raises a bare Exception.
            write_errors = (OSError, sqlite3.OperationalError, SafetensorError)
            if not (isinstance(error, write_errors) or type(error) is Exception):
                raise
            raise OSError(
                f"Can't write to {self._path}: {error}. The work saved so far is intact. Once the "
                "directory is writable and its disk has free space, the same command resumes."
            ) from error
