"""Unwrapping of quantized and sharded tensor subclasses."""

from typing import Any

import torch
from torch import Tensor, nn


def get_stored_tensors(weight: Any) -> list[Tensor]:
    """Return the dense tensors that store `weight`: none if it is empty, on disk or sparse."""
    if type(weight) in (nn.Parameter, Tensor):
        readable = weight.layout is torch.strided and not weight.is_meta and weight.numel()
        return [weight] if readable else []
    if not isinstance(weight, Tensor):
        return []
    if hasattr(weight, "__tensor_flatten__"):  # torchao's tensors and DTensors are wrappers.
        parts = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    else:  # bitsandbytes stores the scales separately from the quantized values.
        scales = getattr(getattr(weight, "quant_state", None), "absmax", None)
        parts = [weight.as_subclass(Tensor), scales]
    return [tensor for part in parts for tensor in get_stored_tensors(part)]
