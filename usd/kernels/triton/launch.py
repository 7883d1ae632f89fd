"""Launches Triton kernels. Import this only once `get_triton_disabled_reason` has returned None."""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from usd.core.self_test import NumericalMismatchError

Value: TypeAlias = tl.tensor  # noqa: UP040 (Triton reads annotations, and needs the class itself)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Launch `kernel` on the device of `args[0]`. Triton would use the current device."""
    device, tensors = args[0].device, [arg for arg in args if isinstance(arg, Tensor)]
    if not all(tensor.device == device and tensor.is_contiguous() for tensor in tensors):
        raise ValueError("all tensors must be contiguous, and on one device")
    with torch.cuda.device(device if args[0].is_cuda else -1):
        kernel[grid](*args, **constants)


def pad_to_block(size: int) -> int:
    """Round `size` up to a block size that `tl.dot` supports: a power of 2, at least 16."""
    return max(16, triton.next_power_of_2(size))


def validate_launch(device: torch.device) -> None:
    """Launch a trivial kernel. The first launch builds a C module, which needs a C compiler."""
    output = torch.zeros(2, dtype=torch.long, device=device)
    launch(_count_kernel, (2,), output)
    if output.tolist() != [1, 2]:
        raise NumericalMismatchError(f"a test kernel wrote {output.tolist()} instead of [1, 2]")


@triton.jit
def _count_kernel(output_ptr: Value) -> None:
    tl.store(output_ptr + tl.program_id(0), tl.program_id(0) + 1)
