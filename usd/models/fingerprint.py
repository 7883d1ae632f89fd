"""A model fingerprint: a value that changes whenever the model's outputs could change."""

import hashlib
from collections.abc import Iterable
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from usd.models.checksums import compute_checksum, get_bytes
from usd.models.hooks import has_global_hooks
from usd.models.signatures import get_input_device
from usd.models.tensor_storage import get_stored_tensors

_SCALAR_TYPES = (bool, int, float, str, type(None))
# torch's internal attributes, and attributes that a model sets during a forward pass.
_IGNORED = frozenset({*vars(nn.Module()), "rope_deltas"}) - {"training"}
_ROPE_STATE = frozenset({"inv_freq", "long_inv_freq", "max_seq_len_cached", "attention_scaling"})
MIN_FIRST_ROW_ELEMENTS = 256  # Narrower rows are extended by the following rows.


def get_autocast_dtype(model: Any) -> torch.dtype | None:
    device_type = get_input_device(model).type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


@torch.no_grad()
def compute_fingerprint(model: Any, thorough: bool) -> tuple[Any, ...]:
    """Return a summary of the modules, hooks, settings (such as adapters), config and weights.

    It includes each tensor's version counter. That misses writes through `.data` and to inference
    tensors, so it also hashes each tensor's first row, or all of its values if `thorough`.
    """
    settings, weights = _collect_state(model)
    settings += (_summarize_config(model.config), get_autocast_dtype(model), has_global_hooks())
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for weight in weights:
        for tensor in get_stored_tensors(weight):
            version = None if tensor.is_inference() else tensor._version
            settings += (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), version)
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    digest = hashlib.sha1(usedforsecurity=False)
    for tensors in groups.values():
        if thorough:
            data = compute_checksum(tensors)
        else:
            data = get_bytes(torch.cat([_get_first_row(tensor) for tensor in tensors]))
        digest.update(data.cpu().numpy().data)
    return (*settings, digest.digest())


def _collect_state(model: nn.Module) -> tuple[list[Any], Iterable[Tensor]]:
    """Return the settings and the tensors of all modules. This loop runs for every request."""
    settings: list[Any] = []
    tensors: dict[int, Tensor] = {}
    modules, seen = [model], {id(model), id(None)}
    for module in modules:  # The list grows. `model.modules()` is slow, since it builds names.
        state = vars(module)
        for child in state["_modules"].values():
            settings.append(id(child))
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
        settings += (module.__class__, module.__class__.forward, id(state.get("forward")))
        settings += (*state["_forward_hooks"], *state["_forward_pre_hooks"])
        rescales_rope = state.get("rope_type") in ("dynamic", "longrope")
        ignored = _IGNORED | _ROPE_STATE if rescales_rope else _IGNORED
        for table in (state, state["_parameters"], state["_buffers"]):
            # compressed-tensors' mappings would load each offloaded tensor on access.
            for name, value in getattr(table, "offloaded_values", table).items():
                if name in ignored:
                    continue
                if isinstance(value, _SCALAR_TYPES):
                    settings.append(value)
                elif isinstance(value, Tensor):
                    tensors[id(value)] = value
                elif (summary := _summarize_value(value)) is not None:
                    settings.append(summary)
    return settings, tensors.values()


def _summarize_value(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple((key, item) for key, item in value.items() if isinstance(item, _SCALAR_TYPES))
    if isinstance(value, list | tuple):
        return tuple(item for item in value if isinstance(item, _SCALAR_TYPES))
    return id(value) if isinstance(value, FunctionType | BuiltinFunctionType | partial) else None


def _summarize_config(value: Any) -> Any:
    """Replace a config's `repr`, which takes milliseconds and omits `_attn_implementation`."""
    if isinstance(value, PreTrainedConfig):
        return tuple((name, _summarize_config(item)) for name, item in vars(value).items())
    return repr(value)


def _get_first_row(tensor: Tensor) -> Tensor:
    """Return the first row, which detects permuted columns, or several rows if they are narrow."""
    if tensor.dim() == 1:
        return tensor
    if not tensor.is_contiguous():
        return tensor[(0,) * (tensor.dim() - 1)]
    return tensor.view(-1)[: max((MIN_FIRST_ROW_ELEMENTS, *tensor.shape[-1:]))]
