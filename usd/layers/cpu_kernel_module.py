"""Norm and activation modules that run a CPU kernel, if it matches them in a self-test.

Importing this module raises `ImportError` where the kernels can't run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS, LinearActivation

from usd.kernels.cpu.activations import FP32_ACTIVATIONS, Fp32Activation, LookupTableActivation
from usd.kernels.cpu.dtypes import DTYPE_CODES
from usd.kernels.cpu.norms import NORM_VARIANTS, NormKernel
from usd.kernels.cpu.runtime import bound_calls
from usd.layers import validation

Kernel = NormKernel | LookupTableActivation | Fp32Activation

ACTIVATIONS = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()}
ACTIVATIONS = (ACTIVATIONS | {nn.GELU}) - {LinearActivation, nn.ReLU}  # These two are exact.
SELF_TEST_WIDTH = 211  # For activations, which accept any width.


class CpuKernelModule(nn.Module):
    _kernel: Kernel

    @torch.compiler.disable
    def forward(self, inputs: Tensor) -> Tensor:
        if type(inputs) is not Tensor or not (inputs.is_cpu and self._kernel.supports(inputs)):
            return super().forward(inputs)  # Some models keep certain activations in float32.
        return _run_kernel(self._kernel, inputs)


def create_kernel_module(module: nn.Module, dtype: torch.dtype) -> nn.Module | None:
    """Return a replacement for `module` in a model of `dtype`, or None if no kernel matches."""
    if module._modules or module._buffers or dtype not in DTYPE_CODES:
        return None
    try:
        with torch.no_grad():
            kernel = _find_activation_kernel(module, dtype) or _find_norm_kernel(module)
    except validation.UNSUPPORTED_INPUT_ERRORS:
        return None
    return validation.copy_with_mixin(module, CpuKernelModule, _kernel=kernel) if kernel else None


def _run_kernel(kernel: Kernel, inputs: Tensor) -> Tensor:
    return bound_calls.run_kernel(kernel.bind, inputs.contiguous(), inputs.new_empty(inputs.shape))


def _find_activation_kernel(module: nn.Module, dtype: torch.dtype) -> Kernel | None:
    if type(module) not in ACTIVATIONS or module._parameters or getattr(module, "inplace", False):
        return None
    example_row = torch.empty(SELF_TEST_WIDTH, dtype=dtype, device="cpu")
    if dtype == torch.float32:
        return _select_kernel(module, list(map(Fp32Activation, FP32_ACTIVATIONS)), example_row)
    return _select_kernel(module, [LookupTableActivation.from_function(module, dtype)], example_row)


def _find_norm_kernel(module: nn.Module) -> Kernel | None:
    weight: Any = module._parameters.get("weight")
    if (epsilon := validation.get_norm_epsilon(module)) is None or not weight.is_cpu:
        return None
    bias = module._parameters.get("bias")
    kernels = [NormKernel(variant, weight, bias, epsilon) for variant in NORM_VARIANTS]
    return _select_kernel(module, kernels, weight)


def _select_kernel(module: nn.Module, kernels: Sequence[Kernel], row: Tensor) -> Kernel | None:
    candidates = [partial(_run_kernel, kernel) for kernel in kernels]
    closest = validation.find_closest_candidate(module, candidates, example_row=row)
    return None if closest is None else closest.args[0]
