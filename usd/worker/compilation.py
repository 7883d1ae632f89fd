"""`torch.compile` for each decoder layer, so that all layers and shapes share compiled code."""

from functools import cache
from typing import Any

import torch
from torch import nn

from usd.layers.linear import PackedLinear
from usd.models.module_tree import copy_module_tree, list_copied_modules
from usd.worker.quantization import Int8Linear

# Dynamo specializes sizes of 1, and the layers of both models share transformers' decorators. Past
# torch's default limit of 8 recompilations of one function, further shapes would run uncompiled.
RECOMPILE_LIMIT = 64


def compile_layers(model: Any) -> Any:
    """Return a copy of `model` in which each layer of the longest `ModuleList` is compiled."""
    compiled = copy_module_tree(model)
    modules = list_copied_modules(compiled)
    for module in modules:
        if isinstance(module, PackedLinear | Int8Linear):
            cls: Any = type(module)
            module.__class__ = _create_untraced_class(cls)
    layer_lists = [module for module in modules if isinstance(module, nn.ModuleList)]
    for layer in max(layer_lists, key=len, default=[]):
        if layer in modules:
            # With a symbolic layer index, each layer reuses the code compiled for the first.
            apply_config = torch._dynamo.config.patch(
                allow_unspec_int_on_nn_module=True, recompile_limit=RECOMPILE_LIMIT
            )
            layer.forward = apply_config(torch.compile(layer.forward, dynamic=True))
    return compiled


@cache
def _create_untraced_class(cls: Any) -> Any:
    """Return a subclass whose `forward` Dynamo only calls: it can't trace raw addresses."""
    return type(cls.__name__, (cls,), {"forward": torch.compiler.disable(cls.forward)})
