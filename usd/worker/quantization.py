"""W8A8 quantization of a drafter on the CPU, which cuts memory traffic and can't change output.

The kernel quantizes each token's activations with one scale, which outlier channels would dominate.
So a calibration pass measures each channel's mean and range. The mean is folded into the bias, and
half of the range into the weights, as in SmoothQuant.
"""

import copy
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from usd.kernels.cpu.runtime.bound_calls import BoundKernel, run_kernel
from usd.layers.linear import SELF_TEST_SHAPES, get_linear_weight, matches_reference, pack_linear
from usd.models.length_limits import LengthLimits, get_vocab_size
from usd.models.module_tree import ModuleReplacer, copy_module_tree
from usd.worker.hf_cache_model_runner import HFCacheModelRunner
from usd.worker.self_tests.reference_logits import create_dummy_inputs, score_chain

CALIBRATION_TOKENS = 96
MIN_WEIGHTS = 1 << 15  # A smaller layer takes no time to read, so it keeps its precision.


class Int8Linear(nn.Module):
    """`inputs` are [tokens, features] calibration samples. An LM head may offset all its logits."""

    def __init__(
        self, weight: Tensor, bias: Any, inputs: Tensor, is_lm_head: bool, transposed: bool = False
    ) -> None:
        from usd.kernels.cpu import gemm, gemm_microkernel, packed_weight

        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.nbytes = weight.numel()
        self._dtype = torch.float32 if is_lm_head else weight.dtype
        weight = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if is_lm_head:
            weight -= weight.mean(0)
        mean = inputs.float().mean(0)
        input_range = (inputs - mean).abs().amax(0)
        input_range = input_range.clamp(min=max(float(input_range.median()), 1e-6))
        smoothing = (input_range / weight.norm(torch.inf, dim=0).clamp(min=1e-6)).sqrt()
        self._offset = weight @ mean + (0 if bias is None else bias.detach().float())
        weight *= smoothing
        weight_scales = weight.norm(torch.inf, dim=1).clamp(min=1e-9) / 127
        quantized = weight.div_(weight_scales[:, None]).round_().add_(128).byte()
        self.packed = packed_weight.PackedWeight.pack(quantized)
        weights_per_word = gemm_microkernel.WEIGHTS_PER_WORD[gemm_microkernel.INT8]
        padding = self.packed.row_count * weights_per_word - self.in_features
        self._scales = (
            nn.functional.pad(torch.stack([1 / smoothing, -mean / smoothing]), (0, padding)),
            nn.functional.pad(weight_scales, (0, -len(weight) % gemm_microkernel.PANEL_WIDTH)),
        )
        self.bias, self._is_transposed, self._bind_gemm = bias, transposed, gemm.bind

    def forward(self, inputs: Tensor) -> Tensor:
        output = inputs.new_empty((*inputs.shape[:-1], self.out_features), dtype=self._dtype)
        return run_kernel(self.bind, inputs.contiguous(), output)

    def bind(self, inputs: Tensor, output: Tensor) -> BoundKernel:
        return self._bind_gemm(self.packed, self._offset, inputs, output, self._scales)

    @cached_property
    def weight(self) -> Tensor:
        """The dequantized weight, for the few models that read it instead of calling the layer."""
        input_scales, weight_scales = self._scales
        weight = (self.packed.unpack().float() - 128) * weight_scales[: self.out_features, None]
        weight = (weight * input_scales[0, : self.in_features]).to(self._dtype)
        return weight.T.contiguous() if self._is_transposed else weight


@torch.no_grad()
def create_quantizer(model: Any) -> ModuleReplacer:
    """Return a replacer that quantizes the calibrated layers of `model`, and packs the others."""
    if not any(map(_is_quantizable, model.modules())) or not can_quantize():
        return pack_linear
    samples, lm_head_id = _collect_calibration_inputs(model), id(model.get_output_embeddings())

    @torch.no_grad()
    def quantize_linear(module: nn.Module) -> nn.Module | None:
        weight, inputs = get_linear_weight(module), samples.pop(id(module), None)
        if weight is None or inputs is None or len(inputs) < 8:
            return pack_linear(module)
        is_lm_head, is_conv1d = id(module) == lm_head_id, type(module) is Conv1D
        return Int8Linear(weight, module.bias, inputs, is_lm_head=is_lm_head, transposed=is_conv1d)

    return quantize_linear


def _is_quantizable(module: nn.Module) -> bool:
    weight = get_linear_weight(module)
    return weight is not None and weight.numel() >= MIN_WEIGHTS and weight.dtype != torch.float64


def _collect_calibration_inputs(model: Any) -> dict[int, Tensor]:
    """Return the inputs of each quantizable layer in one forward pass, by the layer's `id`."""
    samples: dict[int, Tensor] = {}

    def create_observer(module: nn.Module) -> nn.Module | None:
        def forward(inputs: Tensor) -> Tensor:
            samples[id(module)] = inputs.flatten(0, -2)
            return module(inputs)

        if not _is_quantizable(module):
            return None
        observer = copy.copy(module)
        vars(observer)["forward"] = forward
        return observer

    # Low ids are the frequent tokens of most vocabularies, and outlier channels show on any input.
    length = min(CALIBRATION_TOKENS, LengthLimits.from_model(model).max_model_len)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(min(get_vocab_size(model), 2000), (length,), generator=generator).tolist()
    observed = copy_module_tree(model, create_observer)
    score_chain(HFCacheModelRunner(observed, create_dummy_inputs(model)), ids[:1], ids[1:])
    return samples


@cache
def can_quantize() -> bool:
    """Return whether `Int8Linear` approximates a float32 linear layer on this machine."""
    generator = torch.Generator().manual_seed(0)
    weight, bias, inputs = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in SELF_TEST_SHAPES
    )
    # Values at both ends of their range overflow first. Each output channel has its own scale.
    weight, inputs = weight.sign() * (2 + bias.tanh()[:, None]) / 16, inputs.sign() + 0.5
    try:
        layer = Int8Linear(weight, bias, inputs.flatten(0, 1), is_lm_head=False)
        return matches_reference(layer, weight, bias, inputs, tolerance=0.03)
    except Exception:  # As in `can_pack`.
        return False
