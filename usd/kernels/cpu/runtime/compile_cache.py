"""Numba's cache on disk, changed so that a damaged file is a cache miss and gets rewritten.

Numba itself raises for a truncated file on every run, and executes damaged machine code.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc

import usd.kernels


@cache
def _compute_source_digest() -> str:
    paths = sorted(Path(usd.kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class _ChecksummedCacheFile(IndexDataCacheFile):
    """Unpickling damaged bytes can raise any exception."""

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump((key, data))
        super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, payload = super().load(key)
            if hashlib.sha256(payload).digest() == checksum:
                stored_key, data = pickle.loads(payload)
                # A rebuilt index reuses file names, so it may point to another kernel's data.
                return data if stored_key == key else None
        return None

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):
            return dict(super()._load_index())
        return {}


class _KernelCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _ChecksummedCacheFile(
            self.cache_path, self._impl.filename_base, source_stamp
        )

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Numba's key covers a kernel's own file and closure, but not the modules that it calls."""
        return (*super()._index_key(sig, codegen), _compute_source_digest())

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError, ValueError):  # The disk is full, or the index has an invalid name.
            super().save_overload(sig, data)


@cache
def compile_kernel(function: Callable[[Any], int]) -> Any:
    """Return `numba.cfunc` of a `function` of one address, cached on disk where possible."""
    signature = ((numba.types.voidptr,), numba.int64)
    callback: Any = CFunc(function, signature, locals={}, options={"error_model": "numpy"})
    with suppress(RuntimeError, OSError):  # Numba found no writable cache directory.
        callback._cache = _KernelCache(function)
    callback.compile()
    return callback
