"""Replaces a model's linear layers, norms and activations with faster ones."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from transformers.activations import NewGELUActivation

from usd.core.memory import page_out, trim_heap
from usd.core.platform import get_available_host_memory, get_cuda_module
from usd.layers.linear import PackedLinear, get_linear_weight, pack_linear
from usd.layers.rms_norm import create_fused_norm
from usd.models.fingerprint import get_autocast_dtype
from usd.models.module_tree import ModuleReplacer, copy_module_tree, replace_in_place
from usd.models.tensor_storage import get_stored_tensors
from usd.worker.quantization import Int8Linear, create_quantizer

Role = Literal["target", "drafter"]
MEMORY_HEADROOM = 1.5  # The weights are duplicated only if this many copies fit in free memory.


@dataclass(frozen=True)
class CompilationConfig:
    compile: bool = False
    graphs: bool = True  # Whether forward passes are replayed as CUDA graphs or CPU graphs.


def optimize_model(model: Any, role: Role, inplace: bool) -> Any:
    """Return a copy of `model` with packed or quantized layers. `inplace` frees the old weights.

    With `inplace`, a target itself gets the packed layers, which are lossless. Quantized ones
    aren't, so a drafter keeps its weights, which are paged out until they are next read.
    """
    if get_autocast_dtype(model):  # Packed layers would ignore it.
        return copy_module_tree(model)
    replace_linear = create_quantizer(model) if role == "drafter" else pack_linear
    if inplace and role == "target":
        replace_in_place(model, replace_linear)
    weights = [get_linear_weight(module) for module in model.modules()]
    byte_count = sum(weight.nbytes for weight in weights if weight is not None)
    has_memory = inplace or MEMORY_HEADROOM * byte_count <= get_available_host_memory()
    # In half precision, fusing would round a target's logits noticeably unlike transformers.
    can_fuse_gelu = role == "drafter" or model.dtype == torch.float32
    replace_elementwise = _get_elementwise_replacer(model)

    def replace_module(module: nn.Module) -> nn.Module | None:
        if can_fuse_gelu and type(module) is NewGELUActivation:  # The same formula, in one kernel.
            fused = nn.GELU("tanh")
            return replace_elementwise(fused) or fused
        return replace_elementwise(module) or (replace_linear(module) if has_memory else None)

    optimized = copy_module_tree(model, replace_module)
    if inplace:
        used_weights = {id(weight) for weight in optimized.parameters()}
        for module in model.modules():
            if get_linear_weight(module) is not None and id(module.weight) not in used_weights:
                page_out(module.weight)
        trim_heap()
    return optimized


def _get_elementwise_replacer(model: Any) -> ModuleReplacer:
    """Return the replacer of the norms of `model`, and on a CPU of its activations."""
    if get_cuda_module(model.device):
        return create_fused_norm
    if model.device.type == "cpu":
        with suppress(ImportError):  # No Numba, or a processor that the kernels don't support.
            from usd.layers.cpu_kernel_module import create_kernel_module

            return partial(create_kernel_module, dtype=model.dtype)
    return lambda module: None


def get_packed_layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, PackedLinear | Int8Linear)]


def count_parameters(model: Any) -> int:
    packed = sum(layer.in_features * layer.out_features for layer in get_packed_layers(model))
    return packed + sum(weight.numel() for weight in model.parameters())


def count_weight_bytes(model: Any) -> int:
    packed = sum(layer.nbytes for layer in get_packed_layers(model))
    tensors = (tensor for weight in model.parameters() for tensor in get_stored_tensors(weight))
    return packed + sum(tensor.nbytes for tensor in tensors)
