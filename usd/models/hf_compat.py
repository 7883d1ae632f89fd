"""The private APIs of transformers and torch that usd uses. Check these first after an upgrade.

Others: `nn.Module`'s dictionaries in this package and `layers/`, torch's dispatch mode in
`worker/graphs/cpu_graph.py`, the device mesh in `core/process_group.py`, transformers' load report
in `api/loading/weight_check.py`, and Numba's cache in `kernels/cpu/runtime/compile_cache.py`.
"""

from typing import Any

import torch
from torch import Tensor


def get_pad_tensor(generation_config: Any) -> Tensor | None:
    """Return the pad token id that `generate` has resolved."""
    return generation_config._pad_token_tensor


def get_dropped_mask_length(generation_config: Any) -> int | None:
    """Return the length of an all-ones attention mask, which `generate` drops since 5.27."""
    return getattr(generation_config, "_mask_length", None)


def get_default_options(generation_config: Any) -> dict[str, Any]:
    return generation_config._get_default_generation_params()


def is_user_cache(cache: Any) -> bool:
    """Return whether the caller passed `cache` to `generate`."""
    return getattr(cache, "_is_user_defined", False)


def supports_dynamic_cache(model: Any) -> bool:
    return model._supports_default_dynamic_cache()


def update_model_inputs(
    model: Any, output: Any, inputs: dict[str, Any], encodes: bool
) -> dict[str, Any]:
    """Return `inputs` for the next forward pass: `output`'s cache, and masks one token longer."""
    return model._update_model_kwargs_for_generation(output, inputs, is_encoder_decoder=encodes)


def get_attention_name(config: Any) -> str:
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def supports_custom_attention(model: Any) -> bool:
    return model._supports_attention_backend


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def get_response_template(model_type: str) -> dict[str, Any] | None:
    """Return `transformers serve`'s fallback response template for `model_type`, or None."""
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as fallbacks

    return next((template for types, template in fallbacks.items() if model_type in types), None)
