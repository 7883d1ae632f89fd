"""Type check of a `prompts` argument. The CLI imports this module before it needs torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def check_prompts(prompts: Any, advice: str = "") -> None:
    """Raise TypeError for iterables that yield characters, keys or unordered prompts."""
    if isinstance(prompts, str | bytes | Path | Mapping | set | frozenset):
        raise TypeError(f"Expected a list of prompts, not a {type(prompts).__name__}.{advice}")
