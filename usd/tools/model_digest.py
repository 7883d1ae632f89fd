"""Digests of all that determines a model's output, independent of its path and device map."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.integrations.accelerate import load_offloaded_parameter

from usd.api.proposer_factory import unwrap_model
from usd.core.process_group import ProcessGroup

DIGEST_LENGTH = 16
# Saving a model or upgrading transformers changes these keys, but not the output.
_IGNORED_KEYS = ("transformers_version", "architectures", "dtype", "use_cache", "name_or_path")


def digest_model(model: Any, tokenizer: Any) -> dict[str, str]:
    """Return a digest for each component. All ranks of a sharded `model` must call this."""
    model = unwrap_model(model)
    shard_digest = digest_value(sorted(_digest_weights(model)))
    shard_digests = dict.fromkeys(ProcessGroup.from_model(model).all_gather(shard_digest))
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "weights": digest_value(list(shard_digests)),
        "config": digest_value(_get_non_defaults(model.config)),
        "generation_config": digest_value(_get_non_defaults(model.generation_config)),
        "chat_template": digest_value(getattr(tokenizer, "chat_template", None)),
        "tokenizer": digest_value(tokenizer and _get_tokenizer_state(tokenizer)),
    }


def digest_value(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=_to_serializable)
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def _to_serializable(value: Any) -> Any:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def _digest_weights(model: Any) -> Iterator[tuple[str, str]]:
    for path, module in model.named_modules(remove_duplicate=False):
        state: dict[str, Any] = {}
        # One module at a time: `model.state_dict()` would unpack all packed layers at once.
        module._save_to_state_dict(state, f"{path}." if path else "", keep_vars=False)
        for name, value in state.items():
            if isinstance(value, Tensor) and value.is_meta:
                value = load_offloaded_parameter(model, name).to(value.dtype)
            yield name, digest_value(_hash_tensors(value))
        if hasattr(module, "adapter_layer_names"):  # PEFT keeps these outside its tensors.
            attributes = ("active_adapters", "disable_adapters", "scaling")
            yield path, digest_value([getattr(module, name, None) for name in attributes])


def _hash_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_hash_tensors(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    if isinstance(value, DTensor):
        value = value.full_tensor()
    if hasattr(value, "__tensor_flatten__"):  # A quantized tensor: its integers and its scales.
        return {name: _hash_tensors(getattr(value, name)) for name in value.__tensor_flatten__()[0]}
    dense = value.dequantize() if value.is_quantized else value.detach()
    data = dense.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return [str(value.dtype), list(value.shape), hashlib.sha256(data).hexdigest()]


def _get_non_defaults(config: Any) -> dict[str, Any]:
    """Return `config` without its default values, since transformers releases add new ones."""
    defaults = {} if getattr(config, "has_no_defaults_at_init", False) else type(config)().to_dict()
    return _remove_defaults(config.to_dict(), defaults) | {"class": type(config).__name__}


def _remove_defaults(values: Mapping[Any, Any], defaults: Mapping[Any, Any]) -> dict[str, Any]:
    non_defaults = {}
    for key, value in values.items():
        default = defaults.get(key)
        if value == default or key in _IGNORED_KEYS or str(key).startswith("_"):
            continue
        if isinstance(value, Mapping):
            value = _remove_defaults(value, default if isinstance(default, Mapping) else {})
        if value != {}:
            non_defaults[str(key)] = value
    return non_defaults


def _get_tokenizer_state(tokenizer: Any) -> list[Any]:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Each call of the tokenizer overwrites these two.
        state = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    else:
        state = tokenizer.get_vocab()
    return [state, tokenizer.special_tokens_map, getattr(tokenizer, "split_special_tokens", False)]
