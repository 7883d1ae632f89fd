"""Counter-based RNG: each value is a pure function of a row's key, a position and a token id.

The bits are SplitMix64's output at the counter `(position << TOKEN_BITS) + token_id`.
"""

import hashlib

import torch
from torch import Tensor

TOKEN_BITS = 24
UNIFORM_BITS = 40
# SplitMix64's constants, as signed int64 values.
INCREMENT = 0x9E3779B97F4A7C15 - (1 << 64)
MULTIPLIERS = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))


def derive_key(*values: int | str) -> int:
    """Return an int64 hash of `values`."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def sample_uniform(keys: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """Return float32 in (0, 1), with full precision near 0. The int64 arguments broadcast."""
    bits = ((positions << TOKEN_BITS) + token_ids) * INCREMENT + keys
    bits = (bits ^ _get_high_bits(bits, 34)) * MULTIPLIERS[0]
    bits = (bits ^ _get_high_bits(bits, 37)) * MULTIPLIERS[1]
    # SplitMix64's last step is left out: it changes only the lower bits.
    uniform = (_get_high_bits(bits, UNIFORM_BITS).float() + 0.5) * 2.0**-UNIFORM_BITS
    return uniform.clamp_(max=1 - 2.0**-24)


def sample_gumbel(keys: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """Return standard Gumbel noise: `argmax(logits + gumbel)` is a sample from `softmax(logits)`.

    Small uniforms map to large values, so the upper tail, which selects rare tokens, is precise.
    """
    return -torch.log(-torch.log1p(-sample_uniform(keys, positions, token_ids)))


def _get_high_bits(bits: Tensor, count: int) -> Tensor:
    return (bits >> (64 - count)) & ((1 << count) - 1)
