"""Module replacement: in a shallow copy that shares the model's tensors, or in place."""

import copy
import weakref
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from usd.core.memory import discard_pages, trim_heap
from usd.models.tensor_storage import get_stored_tensors

ModuleReplacer = Callable[[nn.Module], nn.Module | None]

_REGISTRIES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` has a hook or a patched `forward`, and so must not be copied."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _is_shared(module: nn.Module) -> bool:
    # A vision encoder runs once per prompt, and installs hooks on itself during that call.
    takes_images = getattr(module, "main_input_name", None) == "pixel_values"
    return has_hooks(module) or (takes_images and not hasattr(module, "generate"))


def copy_module_tree(model: Any, replace: ModuleReplacer = lambda module: None) -> Any:
    """Return a shallow copy of `model` with `replace` applied. Modules with hooks are shared."""
    if has_hooks(model):
        # A strong reference from the worker cache would keep the model alive.
        return model if isinstance(model, weakref.ProxyTypes) else weakref.proxy(model)
    copies: dict[int, nn.Module] = {}

    def visit(module: nn.Module | None) -> nn.Module | None:
        if module is None or _is_shared(module):
            return module
        if id(module) not in copies:
            replacement = replace(module)
            copies[id(module)] = copy_module(module) if replacement is None else replacement
        return copies[id(module)]

    def copy_module(module: nn.Module) -> nn.Module:
        module_copy = object.__new__(type(module))
        # A method bound to the original would run the original.
        attributes = vars(module).items()
        state = {name: value for name, value in attributes if not isinstance(value, MethodType)}
        # With shared registries, a hook installed on the copy would apply to the original too.
        state |= {name: copy.copy(state[name]) for name in _REGISTRIES}
        state["_modules"] = {name: visit(child) for name, child in module._modules.items()}
        state.pop("_compiled_call", None)
        state.pop("_compiled_call_impl", None)
        vars(module_copy).update(state)
        return module_copy

    return visit(model)


def replace_in_place(model: nn.Module, replace: ModuleReplacer) -> None:
    """Apply `replace` to a model that usd owns, freeing each weight once its layer is replaced."""
    reference_counts = Counter(
        tensor.data_ptr()
        for _, weight in model.named_parameters(remove_duplicate=False)
        for tensor in get_stored_tensors(weight)
    )

    def visit(module: nn.Module) -> None:
        for name in list(module._modules):
            child: Any = module._modules[name]
            if child is None or has_hooks(child):
                continue
            if (replacement := replace(child)) is None:
                visit(child)
                continue
            module._modules[name] = replacement
            if reference_counts[child.weight.data_ptr()] == 1:
                discard_pages(child.weight)
            trim_heap()

    visit(model)


def list_copied_modules(root: Any) -> list[nn.Module]:
    """Return the modules of a `copy_module_tree` result that are not shared with the original."""
    if _is_shared(root):
        return []
    return [root, *(module for child in root.children() for module in list_copied_modules(child))]
