"""Device selection, device properties and host-to-device copies."""

from typing import Any

import psutil
import torch
from torch import Tensor

from usd.core.cgroups import read_memory_limit

CUDA_DEVICE_TYPES = {"cuda"}  # These support CUDA graphs and Triton. ROCm is included.


def get_cuda_module(device: torch.device) -> Any:
    """Return `torch.cuda` if `device` is a CUDA device, else None."""
    return torch.get_device_module(device) if device.type in CUDA_DEVICE_TYPES else None


def get_default_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.empty(0, device=accelerator).device  # Includes the current device index.


def copy_to_device(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `data` (a list, an array or a host tensor) as a tensor on `device`.

    CUDA has read `data` when the call returns, so the copy needs no host sync. MPS would read it
    later, when it may have been freed.
    """
    tensor = torch.as_tensor(data, dtype=dtype, device="cpu")
    return tensor.to(device, non_blocking=device.type in CUDA_DEVICE_TYPES)


def get_device_name(device: torch.device) -> str:
    return getattr(_get_device_properties(device), "name", device.type)


def get_total_memory(device: torch.device) -> int:
    """Return the bytes of `device`, or those of the host or container if it reports none."""
    if device_bytes := getattr(_get_device_properties(device), "total_memory", None):
        return device_bytes
    host_bytes = psutil.virtual_memory().total
    return min(host_bytes, read_memory_limit() or host_bytes)


def get_available_host_memory() -> int:
    """Return the bytes that this process can still allocate, within its container's limit."""
    available_bytes = psutil.virtual_memory().available
    if (limit := read_memory_limit()) is None:
        return available_bytes
    return min(available_bytes, limit - psutil.Process().memory_info().rss)


def _get_device_properties(device: torch.device) -> Any:
    get_properties = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    return get_properties(device) if get_properties else None
