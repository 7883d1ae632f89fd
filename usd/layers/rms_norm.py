"""RMSNorm in two GPU kernel launches instead of transformers' eight.

A small forward pass is bound by its kernel launches, and norms account for a third of them.
"""

import torch
from torch import Tensor, nn

from usd.layers import validation


class FusedRMSNorm(nn.Module):
    """As in Llama, `weight` multiplies the normalized input after it is rounded."""

    weight: Tensor
    _epsilon: float

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != self.weight.dtype:
            return super().forward(inputs)  # Some models keep certain activations in float32.
        return self.weight * nn.functional.rms_norm(inputs, inputs.shape[-1:], eps=self._epsilon)


def create_fused_norm(module: nn.Module) -> nn.Module | None:
    """Return a fused replacement for `module`, or None if it has a bias or fails the self-test."""
    if (epsilon := validation.get_norm_epsilon(module)) is None or len(module._parameters) > 1:
        return None
    norm = validation.copy_with_mixin(module, FusedRMSNorm, _epsilon=epsilon)
    try:
        with torch.no_grad():
            return validation.find_closest_candidate(module, [norm], module.get_parameter("weight"))
    except validation.UNSUPPORTED_INPUT_ERRORS:
        return None
