"""Linear layers whose weights are prepacked for the CPU GEMM kernel.

Packing preserves the values and the dtype exactly. The kernel needs Numba, which is slow to import
and may be missing, so it is imported only when a layer is created.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from usd.kernels.cpu.runtime.bound_calls import BoundKernel, run_kernel

# Weight, bias and inputs. All dimensions differ, and none is a multiple of a kernel's tile size.
SELF_TEST_SHAPES = ((83, 150), (83,), (2, 19, 150))


def get_linear_weight(module: nn.Module) -> Tensor | None:
    """Return the [out_features, in_features] weight of an unquantized CPU linear layer, or None."""
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight: Any = getattr(module, "weight", None)  # compressed-tensors uses other names.
    if type(weight) is not nn.Parameter or not weight.is_cpu or not weight.numel():
        return None
    if not weight.is_floating_point() or weight.element_size() == 1:  # Quantized, with scales.
        return None
    return weight.detach().T if type(module) is Conv1D else weight.detach()


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Any, transposed: bool = False) -> None:
        from usd.kernels.cpu import gemm, packed_weight

        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.nbytes = weight.nbytes
        self.bias, self._transposed = bias, transposed
        self.packed, self._bind = packed_weight.PackedWeight.pack(weight), gemm.bind

    def forward(self, inputs: Tensor) -> Tensor:
        output = inputs.new_empty((*inputs.shape[:-1], self.out_features))
        return run_kernel(self.bind, inputs.contiguous(), output)

    def bind(self, inputs: Tensor, output: Tensor) -> BoundKernel:
        return self._bind(self.packed, self.bias, inputs, output)

    @cached_property
    def weight(self) -> Tensor:
        """The unpacked weight, for the few models that read it instead of calling the layer."""
        return self._unpack_weight()

    def _unpack_weight(self) -> Tensor:
        weight = self.packed.unpack()
        return weight.T.contiguous() if self._transposed else weight

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self._unpack_weight()


def pack_linear(module: nn.Module) -> nn.Module | None:
    """Return a `PackedLinear` for `module`, or None if it is not a packable linear layer."""
    weight = get_linear_weight(module)
    if weight is None or not can_pack(weight.dtype):
        return None
    return PackedLinear(weight, module.bias, transposed=type(module) is Conv1D)


def unpack_linear(module: nn.Module) -> nn.Module | None:
    """Return the inverse of `pack_linear`, for a model that fails its self-test when packed."""
    if not isinstance(module, PackedLinear):
        return None
    in_size, out_size = module.in_features, module.out_features
    with torch.device("meta"):
        layer = Conv1D(out_size, in_size) if module._transposed else nn.Linear(in_size, out_size)
    layer.weight, layer.bias = nn.Parameter(module.weight), module.bias
    return layer


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """Return whether a packed layer of `dtype` preserves its weight and matches the reference."""
    generator = torch.Generator().manual_seed(0)
    weight, bias, inputs = (
        torch.randn(size, generator=generator, device="cpu").to(dtype) for size in SELF_TEST_SHAPES
    )
    try:
        tolerance = 8 * torch.finfo(dtype).eps
        return all(
            torch.equal((layer := PackedLinear(weight, layer_bias)).weight, weight)
            and matches_reference(layer, weight, layer_bias, inputs, tolerance=tolerance)
            for layer_bias in (bias, None)
        )
    except Exception:  # Numba may be missing, lack this dtype or fail to compile, with any error.
        return False


def matches_reference(
    layer: Callable[[Tensor], Tensor], weight: Tensor, bias: Any, inputs: Tensor, tolerance: float
) -> bool:
    """Return whether `layer` matches the float64 product, to `tolerance` of its largest element.

    `inputs` is [batch, tokens, features]. One token and strided inputs take other code paths.
    """
    for view in (inputs, inputs[0], inputs[:1, :1], inputs[:, -3:], inputs.mT.contiguous().mT):
        expected = view.double() @ weight.double().T + (0 if bias is None else bias.double())
        actual = layer(view)
        if (actual.shape, actual.dtype) != (expected.shape, weight.dtype):
            return False
        if not (actual - expected).abs().max() <= tolerance * expected.abs().max():  # NaN fails.
            return False
    return True
