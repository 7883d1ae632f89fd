"""Derivation of one seed per row from the caller's `seed`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from usd.core.rng import derive_key

Seed = int | Sequence[int] | None


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def draw_seed(do_sample: bool) -> int:
    """Return a seed from torch's global generator, which greedy decoding must not advance."""
    return int(torch.randint(1 << 62, ())) if do_sample else 0


def derive_row_seed(seed: int, row: int) -> int:
    """Return the seed of `row`. Row 0 keeps `seed`, so it equals an unbatched run."""
    return derive_key(int(seed), row) if row else int(seed)


def derive_row_seeds(seed: Any, row_count: int, copies: int = 1) -> list[int]:
    """Return a seed per row. `seed` is an integer, or one per row or per prompt's `copies` rows."""
    if is_integer(seed):
        return [derive_row_seed(seed, row) for row in range(row_count)]
    if not (isinstance(seed, list | tuple | range) and all(map(is_integer, seed))):
        raise ValueError(f"seed must be an integer, or a list with one per row, not {seed!r}.")
    if len(seed) not in (row_count, row_count // copies):
        raise ValueError(f"Got {len(seed)} seeds for {row_count} rows. Pass one, or one per row.")
    return [derive_row_seed(base, copy) for base in seed for copy in range(row_count // len(seed))]
