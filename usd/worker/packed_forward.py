"""One forward pass over a packed batch, on the paged KV cache.

The model receives one row, and a `Cache` that writes each token's KV to that token's slot. The
fastest attention backend that passes its self-test then applies the tree mask:

- `cpu` on a CPU, `triton` on a GPU: usd's attention kernel reads the slots in place.
- `gather`: usd gathers each sequence's slots, and calls the model's own attention on them.
- `dense_mask`: for a model whose attention can't be replaced. The cache gathers all slots, and one
  dense mask separates the sequences.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from usd.kernels.cpu.runtime.bound_calls import BoundKernel, run_kernel
from usd.kernels.tree_attention import build_tree_mask, compute_positions
from usd.kernels.triton.availability import get_triton_disabled_reason
from usd.kv_cache.kv_tensors import KVCache, KVCacheSpec
from usd.layers import attention
from usd.layers.attention import ForwardBatch, TorchAttentionBackend
from usd.models import hf_compat
from usd.models.length_limits import UNLIMITED, LengthLimits
from usd.models.module_tree import copy_module_tree, list_copied_modules
from usd.models.signatures import accepts_keyword, get_cache_keyword
from usd.worker.graphs.cpu_graph_runner import CpuGraphRunner

AttentionBackendName = Literal["cpu", "triton", "gather", "dense_mask"]
KERNEL_BACKENDS: dict[AttentionBackendName, type[TorchAttentionBackend]] = {
    "cpu": attention.CpuAttentionBackend,
    "triton": attention.TritonAttentionBackend,
}
PAGED_ATTENTION = "usd_paged"
MAX_DENSE_MASK_LENGTH = 4096  # With a dense mask, sequences share a pass up to this KV length.
_UNSUPPORTED_OPTIONS = ("position_bias", "softcap", "s_aux")  # By usd's attention.
_KERNEL_DTYPES = ({torch.bfloat16}, {torch.float16}, {torch.float32})


class PackedForward:
    def __init__(self, model: Any, spec: KVCacheSpec, backend: AttentionBackendName) -> None:
        self.kv_cache_spec, self.backend = spec, backend
        self.limits = limits = LengthLimits.from_model(model)
        self.device, self.dtype = spec.tensor_specs[0].device, model.dtype
        self.hf_attention = hf_compat.get_attention_name(model.config.get_text_config(decoder=True))
        self.model = model if backend == "dense_mask" else _copy_with_paged_attention(model)
        self._cache_keyword = get_cache_keyword(model)
        self._trims_logits = accepts_keyword(model, "logits_to_keep")
        # Any 4D mask keeps the model from building its own.
        self._dummy_mask = torch.zeros((1, 1, 1, 1), dtype=self.dtype, device=self.device)
        # Some models measure their windows and their context by the KV length of the whole pass.
        max_mask_length = min(MAX_DENSE_MASK_LENGTH, limits.max_tree_length, limits.max_model_len)
        self.max_kv_length = max_mask_length if backend == "dense_mask" else UNLIMITED
        self.cpu_graphs: CpuGraphRunner | None = None  # May be set if the model has no hooks.
        self.validated_layers: set[int] = set()  # For which the kernel has passed its self-test.
        self.reads_cache_length = False  # Whether the model has queried it in any pass.
        # Maps a pass's positions to the length that the cache reports, for a model that needs it.
        self.get_cache_length: Callable[[Tensor], int | Tensor] | None = None
        self.cache: _PagedCache  # Exists only during a pass.

    def __call__(self, kv_cache: KVCache, batch: ForwardBatch) -> Tensor:
        """Return the logits [len(batch.logits_indices), vocabulary], without a host sync."""
        positions = compute_positions(batch.tree_metadata)
        if not self.limits.extrapolates:  # A synchronized batch keeps rows that fill the context.
            positions = positions.clamp(max=self.limits.max_model_len - 1)
        run_model = partial(self._run_model, self._build_masks(batch))
        self.cache = _PagedCache(self, kv_cache, batch)
        try:
            inputs = (batch.input_ids, positions, batch.logits_indices)
            return self.cpu_graphs(run_model, *inputs) if self.cpu_graphs else run_model(*inputs)
        finally:
            self.reads_cache_length |= self.cache.lengths.was_read
            del self.cache

    def _build_masks(self, batch: ForwardBatch) -> dict[str, Tensor]:
        windows = self.kv_cache_spec.windows_by_layer_type
        if self.backend != "dense_mask":
            return dict.fromkeys(windows, self._dummy_mask)
        return {
            layer_type: build_tree_mask(batch.tree_metadata, batch.full_range, window, self.dtype)
            for layer_type, window in windows.items()
        }

    def _run_model(self, masks: dict[str, Tensor], *inputs: Tensor) -> Tensor:
        input_ids, positions, logits_indices = inputs
        if self.get_cache_length:  # Called here, so that a CPU graph records its operators.
            self.cache.lengths.set_length(self.get_cache_length(positions), len(input_ids))
        if len(masks) > 1:  # Up to `max_tree_length`, an attention chunk equals a sliding window.
            masks = masks | {"chunked_attention": masks["sliding_attention"]}
        logits = self.model(
            input_ids=input_ids[None],
            position_ids=positions[None],
            attention_mask=masks if len(masks) > 1 else next(iter(masks.values())),
            use_cache=True,
            return_dict=True,
            **{self._cache_keyword: self.cache},
            **({"logits_to_keep": logits_indices} if self._trims_logits else {}),
        ).logits
        if self._trims_logits and logits.shape[:-1] == (1, len(logits_indices)):
            return logits[0]
        if logits.shape[:-1] == (1, len(input_ids)):
            return logits[0, logits_indices.to(logits.device)]
        raise RuntimeError(
            f"The model returned logits of shape {list(logits.shape)}, "
            f"where {len(logits_indices)} of {len(input_ids)} tokens were asked for."
        )


class _LengthOnlyLayer(CacheLayerMixin):
    """A cache layer without KV, since transformers queries a cache's lengths through its layers."""

    is_sliding = False

    def __init__(self, past_length: int | Tensor, kv_length: int | Tensor) -> None:
        super().__init__()
        self._past_length, self._kv_length = past_length, kv_length
        self.is_initialized, self.was_read = True, False
        self.keys = self.values = torch.empty(0)  # Mllama looks here for cached image states.

    def update(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("The model writes to a layer of its cache directly.")

    lazy_initialization = update

    def set_length(self, past_length: int | Tensor, token_count: int) -> None:
        self._past_length, self._kv_length = past_length, past_length + token_count

    def get_mask_sizes(self, query_length: int) -> tuple[int | Tensor, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> int | Tensor:
        self.was_read = True
        return self._past_length

    def get_max_length(self) -> int | Tensor:
        self.was_read = True
        return self._kv_length


class _PagedCache(Cache):
    """transformers' view of `kv_cache`, for one forward pass."""

    def __init__(self, forward: PackedForward, kv_cache: KVCache, batch: ForwardBatch) -> None:
        kv_length = len(batch.slots)
        past_length = (
            max(0, kv_length - len(batch.input_ids)) if forward.backend == "dense_mask" else 0
        )
        self.lengths = _LengthOnlyLayer(past_length, kv_length)
        super().__init__(layers=[self.lengths] * len(forward.kv_cache_spec.windows))
        self._forward: Any = weakref.proxy(forward)  # Weak, since CPU graphs and tensors keep it.
        self.kv_cache, self._batch = kv_cache, batch
        self.backend = KERNEL_BACKENDS.get(forward.backend, TorchAttentionBackend)(kv_cache, batch)

    @torch.compiler.disable  # Dynamo would recompile it for each `layer_idx`.
    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        run_kernel(partial(_bind_kv_write, self._forward, layer_idx), keys, values)
        if self._forward.backend == "dense_mask":
            return self.backend.gather_kv(layer_idx, self._batch.full_range)
        buffers = self.kv_cache.get_layer(layer_idx)
        # The model passes the keys to `_paged_attention_forward`, which needs this context.
        buffers[0].usd_context = (self._forward, layer_idx)  # type: ignore[attr-defined]
        return tuple(buffers)

    def attend(self, layer: int, module: nn.Module, options: Any, query: Tensor) -> Tensor:
        forward, scale = self._forward, options.get("scaling") or query.shape[-1] ** -0.5
        kernel = KERNEL_BACKENDS.get(forward.backend)
        has_unsupported_option = any(options.get(name) is not None for name in _UNSUPPORTED_OPTIONS)
        if forward.hf_attention != "sdpa" or has_unsupported_option or options.get("dropout"):
            if kernel:
                raise ValueError("the model's attention does more than the kernel can")
            hf_attention = _bind_hf_attention(forward.hf_attention, module, options)
            return self.backend.attend_with(hf_attention, layer, query)
        if kernel and layer not in forward.validated_layers:
            spec, head_count = forward.kv_cache_spec.select_layer(layer), query.shape[1]
            width = self._batch.tree_metadata.shape[1]
            if reason := attention.get_backend_disabled_reason(kernel, spec, head_count, width):
                raise ValueError(reason)
            forward.validated_layers.add(layer)
        return self.backend.attend(layer, query, scale)


@torch.compiler.disable
def _paged_attention_forward(
    module: nn.Module, query: Tensor, key: Any, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Raises, and so fails the self-test, if the model has changed the KV from its cache."""
    forward, layer = key.usd_context
    if value is not forward.cache.kv_cache.get_layer(layer)[1]:
        raise ValueError("The model changes its values between its cache and its attention.")
    if not forward.cpu_graphs:
        return forward.cache.attend(layer, module, options, query), None
    # A graph keeps `options` alive, so only those that the kernel reads remain.
    options = {name: options.get(name) for name in ("scaling", "dropout", *_UNSUPPORTED_OPTIONS)}

    def bind_attention(query: Tensor, output: Tensor) -> BoundKernel:
        return lambda: output.copy_(forward.cache.attend(layer, module, options, query))

    output = query.new_empty((1, query.shape[2], query.shape[1], value.shape[3]))
    return run_kernel(bind_attention, query, output), None


def _bind_kv_write(forward: PackedForward, layer: int, keys: Tensor, values: Tensor) -> BoundKernel:
    # A CPU graph binds once, so `forward.cache` is looked up in each replay.
    return lambda: forward.cache.backend.write_kv(layer, keys, values)


def _bind_hf_attention(name: str, module: nn.Module, options: Any) -> Callable[..., Tensor]:
    """Return transformers' attention function, which supports soft caps and sinks."""
    modeling: Any = inspect.getmodule(type(module))
    function = sdpa_attention_forward if name == "sdpa" else modeling.eager_attention_forward
    return lambda *tensors: function(module, *tensors, **options)[0]


def _copy_with_paged_attention(model: Any) -> Any:
    paged, original_config = copy_module_tree(model), model.config.get_text_config(decoder=True)
    config = copy.deepcopy(original_config)
    hf_compat.set_attention(config, PAGED_ATTENTION)
    modules = [item for item in paged.modules() if getattr(item, "config", None) is original_config]
    if not set(modules) <= set(list_copied_modules(paged)):
        raise ValueError("A module with a hook must run as it is, with its own attention.")
    for module in modules:
        module.config = config
    return paged


def get_unsupported_reason(name: AttentionBackendName, model: Any, spec: KVCacheSpec) -> str | None:
    """Return why the backend `name` can't run `model`, or None if only a self-test can tell."""
    hf_attention = hf_compat.get_attention_name(model.config.get_text_config(decoder=True))
    device, *other_devices = {tensor.device for tensor in spec.tensor_specs}
    is_kernel = name in KERNEL_BACKENDS
    if hf_attention not in (("sdpa",) if is_kernel else ("sdpa", "eager")):
        return f"the model's attention is {hf_attention}"
    if name != "dense_mask" and not hf_compat.supports_custom_attention(model):
        return "the model's attention can't be replaced"
    if is_kernel and other_devices:
        return "the model lies on several devices"
    if is_kernel and {tensor.dtype for tensor in spec.tensor_specs} not in _KERNEL_DTYPES:
        return "its keys and values aren't all bf16, all fp16 or all fp32"
    if name == "cpu" and not find_spec("numba"):
        return "Numba is not installed"
    return get_triton_disabled_reason(device) if name == "triton" else None


AttentionInterface.register(PAGED_ATTENTION, _paged_attention_forward)
