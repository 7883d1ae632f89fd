"""A tensor checksum that detects any modification, with a collision probability of about 2**-32.

Each block of 32-bit words is multiplied with pseudorandom keys, one for each index, and summed in
64 bits. No product overflows, so one changed word is always detected. Several changes cancel only
for particular keys, whereas sign flips and permutations cancel in an unweighted sum.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from usd.core.platform import copy_to_device
from usd.core.self_test import NumericalMismatchError, validate_kernel

BLOCK_WORDS = 2048
BLOCK_BYTES = 4 * BLOCK_WORDS
# Blocks per torch multiplication. The products are twice as large, and fit in a CPU's cache.
CPU_CHUNK_BLOCKS, DEVICE_CHUNK_BLOCKS = 64, 4096


def compute_checksum(tensors: Sequence[Tensor]) -> Tensor:
    """Return a short uint8 digest of `tensors` on their device, to be hashed on the host."""
    parts = [part for tensor in tensors for part in _compress_bytes(get_bytes(tensor))]
    return torch.cat(_compress_bytes(torch.cat(parts)))


def get_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)


def _compress_bytes(data: Tensor) -> list[Tensor]:
    """Return the bytes of each full block's sum, and the bytes after the last full block."""
    if not (end := len(data) // BLOCK_BYTES * BLOCK_BYTES):
        return [data]
    aligned = data[:end].clone() if data.storage_offset() % 4 else data[:end]
    blocks, keys = aligned.view(torch.int32).view(-1, BLOCK_WORDS), _get_keys(data.device)
    if data.is_cpu and not validate_kernel("the checksum kernel", None, _check_kernel):
        from usd.kernels.cpu.checksum import multiply_blocks

        return [multiply_blocks(blocks, keys).view(torch.uint8), data[end:]]
    return [_multiply_with_torch(blocks, keys).view(torch.uint8), data[end:]]


def _multiply_with_torch(blocks: Tensor, keys: Tensor) -> Tensor:
    chunks = blocks.split(CPU_CHUNK_BLOCKS if blocks.is_cpu else DEVICE_CHUNK_BLOCKS)
    wide_keys = keys.long()
    return torch.cat([(chunk * wide_keys).sum(1) for chunk in chunks])


@cache
def _get_keys(device: torch.device) -> Tensor:
    return copy_to_device(_draw_words(BLOCK_WORDS, seed=0) | 1, device)  # Odd, hence nonzero.


def _draw_words(count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**31), 2**31, (count,), generator=generator, device="cpu").int()


def _check_kernel() -> None:
    from usd.kernels.cpu.checksum import multiply_blocks

    blocks = _draw_words(2 * BLOCK_WORDS, seed=1).view(-1, BLOCK_WORDS)
    keys = _get_keys(blocks.device)
    if not torch.equal(multiply_blocks(blocks, keys), _multiply_with_torch(blocks, keys)):
        raise NumericalMismatchError("its results differ from torch's")
