"""The calling convention of a model's `forward`: keywords, input device and logits."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")


def get_cache_keyword(model: Any) -> str:
    """Return the keyword for `model`'s cache. Under any other, the cache is silently ignored."""
    methods = (model.__class__.forward, GenerationMixin.prepare_inputs_for_generation)
    signatures = (inspect.signature(method).parameters for method in methods)
    return next(name for names in signatures for name in CACHE_KEYWORDS if name in names)


def accepts_keyword(model: Any, name: str) -> bool:
    return name in inspect.signature(model.__class__.forward).parameters


def get_input_device(model: Any) -> torch.device:
    """Return `model.device`, or the CPU for an offloaded model, whose inputs accelerate moves."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def get_last_logits(output: Any, rows: int, keep: int) -> Tensor:
    """Return [rows, keep, vocab_size] logits. Raise on fewer, which would be misaligned."""
    logits = output.logits[:, -keep:]
    if logits.shape[:-1] != (rows, keep):
        raise RuntimeError(
            f"The model returned logits of shape {list(output.logits.shape)}, "
            f"where {rows} rows of {keep} tokens were asked for."
        )
    return logits
