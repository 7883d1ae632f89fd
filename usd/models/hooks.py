"""Detection of user hooks and patched `forward` methods in a model."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules

from usd.models.module_tree import has_hooks


def has_global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


def has_user_hooks(model: nn.Module) -> bool:
    hooked_modules = filter(has_hooks, model.modules())
    return has_global_hooks() or not all(map(_has_only_accelerate_hooks, hooked_modules))


def _has_only_accelerate_hooks(module: Any) -> bool:
    """Return whether only accelerate's device placement hooks wrap the class's `forward`."""
    if module._forward_hooks or module._forward_pre_hooks or not hasattr(module, "_hf_hook"):
        return False
    hooks = getattr(module._hf_hook, "hooks", [module._hf_hook])
    outer, inner = getattr(module.forward, "func", None), module._old_forward
    origins = {getattr(wrapper, "__module__", None) for wrapper in (outer, *hooks)}
    wraps_class_forward = getattr(inner, "__func__", None) is type(module).forward
    return origins == {"accelerate.hooks"} and wraps_class_forward
