"""Finds a GGUF model's shards, and presents them in the form that transformers can load.

transformers reads one file, takes each tensor's shape literally, and knows only one EOS id.
"""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from transformers.utils import cached_file, is_gguf_available

GGML_MAX_DIMS = 4
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_END_TOKEN_KEYS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
# Many files omit those keys, and rely on llama.cpp to recognize these tokens by their text.
_END_TOKENS = frozenset({"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"})


def find_shards(name: str, hub_options: Mapping[str, Any]) -> list[Path]:
    """Return all shards' absolute paths, given any one's path or hub name. [] if it isn't GGUF."""
    path = Path(name)
    if path.suffix.lower() != ".gguf" or path.is_dir():
        return []
    is_local = path.is_file()
    if not is_local and (len(path.parts) < 3 or path.is_absolute() or path.parent.is_dir()):
        raise FileNotFoundError("No such file. One on the hub is named owner/repo/file.gguf.")
    shard_paths = []
    for shard_name in _list_shard_names(path.name):
        shard_path = path.with_name(shard_name)
        if not is_local:
            repository, filename = "/".join(path.parts[:2]), "/".join(shard_path.parts[2:])
            try:
                shard_path = Path(cached_file(repository, filename, **hub_options))
            except OSError as error:  # Offline, its message names no file.
                raise OSError(f"Can't download {filename}: {error}") from error
        elif not shard_path.is_file():
            raise FileNotFoundError(f"The shard {shard_name} is missing from {path.parent}.")
        shard_paths.append(Path(os.path.abspath(shard_path)))
    return shard_paths


def _list_shard_names(filename: str) -> list[str]:
    if not (match := _SHARD_NAME.fullmatch(filename)):
        return [filename]  # A file that is not split is its own only shard.
    positions = range(1, max(int(match["count"]), 1) + 1)
    return [f"{match['stem']}-{n:05}-of-{match['count']}{match['suffix']}" for n in positions]


@contextmanager
def open_shards(shard_paths: Sequence[Path]) -> Iterator[tuple[Path, list[int]]]:
    """Yield a loadable file (a temporary copy, if need be) and its end-of-turn token ids."""
    if not is_gguf_available():
        raise ImportError("It is a GGUF file, which needs gguf: pip install gguf")
    readers = [_read_shard(shard_paths, index) for index in range(len(shard_paths))]
    end_token_ids = _find_end_token_ids(readers[0])
    if len(readers) == 1 and not any(map(_has_padded_shape, readers[0].tensors)):
        del readers  # A reader takes hundreds of MB for a large vocabulary.
        yield shard_paths[0], end_token_ids
        return
    # Windows can't delete a file that is still memory-mapped.
    with tempfile.TemporaryDirectory(prefix="usd-", ignore_cleanup_errors=True) as directory:
        merged_path = Path(directory, shard_paths[0].name)
        try:
            _write_merged_file(readers, merged_path)
        except OSError as error:
            raise OSError(
                f"Can't write a temporary copy to {Path(directory).parent}: {error}. "
                "Set TMPDIR to a directory with space for all shards."
            ) from error
        del readers
        yield merged_path, end_token_ids


def _read_shard(shard_paths: Sequence[Path], index: int) -> Any:
    from gguf import GGUFReader

    path = shard_paths[index]
    try:
        reader = GGUFReader(path)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path.name} is truncated or is not a GGUF file: {error}") from error
    stored_index = _get_value(reader, "split.no", 0)
    # `llama-gguf-split --merge` leaves a count of 0.
    stored_count = _get_value(reader, "split.count", 0) or 1
    if (stored_index, stored_count) != (index, len(shard_paths)):
        raise ValueError(
            f"{path.name} is shard {stored_index + 1} of {stored_count}, so its name must end "
            f"with -{stored_index + 1:05}-of-{stored_count:05}.gguf, like the other shards'."
        )
    return reader


def _get_value(reader: Any, key: str, default: Any = None) -> Any:
    return reader.fields[key].contents() if key in reader.fields else default


def _find_end_token_ids(reader: Any) -> list[int]:
    """Return the ids that end a turn or a message, besides EOS."""
    tokens = _get_value(reader, "tokenizer.ggml.tokens", [])
    # In gpt-oss's format, a turn ends with <|return|>, and <|end|> only separates its channels.
    end_tokens = _END_TOKENS - {"<|end|>"} if "<|return|>" in tokens else _END_TOKENS
    declared_ids = [_get_value(reader, key) for key in _END_TOKEN_KEYS if key in reader.fields]
    return [*declared_ids, *(index for index, token in enumerate(tokens) if token in end_tokens)]


def _has_padded_shape(tensor: Any) -> bool:
    """llama-quantize pads shapes with ones, as in [2048, 2048, 1, 1]."""
    return len(tensor.shape) == GGML_MAX_DIMS and tensor.shape[-1] == 1


def _remove_padding(tensor: Any) -> Any:
    """Return the tensor's data, whose axes are in the reverse order of its GGUF shape."""
    data = tensor.data
    while _has_padded_shape(tensor) and data.ndim > 1 and len(data) == 1:
        data = data[0]
    return data


def _write_merged_file(readers: Sequence[Any], path: Path) -> None:
    """Tensors are copied from their memory maps, and stay quantized."""
    from gguf import GGUFWriter

    writer = GGUFWriter(path, _get_value(readers[0], "general.architecture"))
    # These describe the layout of the source files, or are written by `GGUFWriter` itself.
    skipped_prefixes = ("GGUF.", "split.", "general.architecture", "general.alignment")
    for key, field in readers[0].fields.items():
        if field.data and not key.startswith(skipped_prefixes):  # It can't write an empty array.
            writer.add_key_value(key, field.contents(), field.types[0], sub_type=field.types[-1])
    for reader in readers:
        for tensor in reader.tensors:
            writer.add_tensor(tensor.name, _remove_padding(tensor), raw_dtype=tensor.tensor_type)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
