"""State that a forked child resets, since only the forking thread exists there."""

import os
import weakref
from collections.abc import Callable
from typing import Any

_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def reset_after_fork[T](owner: T, reset: Callable[[T], None]) -> T:
    """Return `owner`. While it lives, each forked child calls `reset(owner)`."""
    _resets[owner] = reset
    return owner


def unlock_after_fork[T](lock: T) -> T:
    """Return `lock`, which a forked child finds unlocked, as it does the locks of `logging`."""
    return reset_after_fork(lock, type(lock)._at_fork_reinit)  # type: ignore[attr-defined]


def _run_resets() -> None:
    for owner, reset in list(_resets.items()):
        reset(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_resets)
