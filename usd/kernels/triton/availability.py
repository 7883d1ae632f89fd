"""Whether the Triton kernels can run, determined before any of them is imported."""

from functools import cache
from importlib.util import find_spec

import torch

from usd.core.platform import get_cuda_module
from usd.core.self_test import validate_kernel


def get_triton_disabled_reason(device: torch.device) -> str | None:
    """Return why Triton kernels can't run on `device`, or None if they can."""
    if not get_cuda_module(device):
        return "it needs a CUDA device"
    if not is_installed():
        return "Triton is not installed"

    def run_launch_test() -> None:
        from usd.kernels.triton.launch import validate_launch

        validate_launch(device)

    return validate_kernel("Triton", device, run_launch_test)


@cache
def is_installed() -> bool:
    return find_spec("triton") is not None
