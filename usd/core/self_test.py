"""Self-tests: a fast path is enabled only after it has matched its reference on this machine."""

import threading
import warnings
from collections.abc import Callable, Hashable

import torch

from usd.core.forking import unlock_after_fork

_lock = unlock_after_fork(threading.RLock())
_kernel_results: dict[tuple[str, Hashable], str | None] = {}


class NumericalMismatchError(Exception):
    """A fast path's result differs from that of its reference implementation."""


def run_self_test(test: Callable[[], object]) -> str | None:
    """Return the first line of the error that `test` raises, or None if it passes."""
    try:
        with torch.no_grad():
            test()
    except (MemoryError, torch.OutOfMemoryError):
        raise  # This may be transient, and is no evidence against the fast path.
    except Exception as error:  # Each model raises its own exception types for unsupported inputs.
        return (str(error).strip() or repr(error)).splitlines()[0]
    return None


def validate_kernel(name: str, key: Hashable, test: Callable[[], object]) -> str | None:
    """Return why kernel `name` is disabled for inputs of `key`, or None. `test` runs only once."""
    if (name, key) not in _kernel_results:
        with _lock:
            if (name, key) not in _kernel_results:
                record_kernel_result(name, key, run_self_test(test))
    return _kernel_results[name, key]


def record_kernel_result(name: str, key: Hashable, error: str | None) -> None:
    """Store the result of a self-test, and warn if it is the first `error` of kernel `name`."""
    with _lock:
        has_warned = any(result for (other, _), result in _kernel_results.items() if other == name)
        _kernel_results[name, key] = error
    if error and not has_warned:
        warnings.warn(f"usd runs without {name}, which fails its self-test: {error}", stacklevel=1)
