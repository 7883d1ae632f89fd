"""The KV cache tensors, indexed by the slots that `PrefixCache` allocates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from usd.core.memory import use_huge_pages


@dataclass(frozen=True)
class KVTensorSpec:
    """The shape of one layer's keys, or of its values."""

    head_count: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        return cls(tensor.shape[1], tensor.shape[3], tensor.dtype, tensor.device)


@dataclass(frozen=True)
class KVCacheSpec:
    tensor_specs: tuple[KVTensorSpec, ...]  # Keys and values of layer 0, of layer 1, and so on.
    windows: tuple[int | None, ...]  # Each layer's sliding window, or None for full attention.

    @property
    def windows_by_layer_type(self) -> Mapping[str, int | None]:
        """The keys are those of transformers' attention mask mapping."""
        return {"sliding_attention" if size else "full_attention": size for size in self.windows}

    def select_layer(self, layer: int) -> "KVCacheSpec":
        return KVCacheSpec(self.tensor_specs[2 * layer : 2 * layer + 2], (self.windows[layer],))

    @property
    def slot_bytes(self) -> int:
        return sum(kv.head_count * kv.head_dim * kv.dtype.itemsize for kv in self.tensor_specs)


class KVCache:
    """One [1, heads, slots, head_dim] buffer for each of `spec.tensor_specs`."""

    def __init__(self, spec: KVCacheSpec) -> None:
        self.spec, self.size = spec, 0
        self.buffers = [_allocate_buffer(tensor_spec, 0) for tensor_spec in spec.tensor_specs]
        self.graphs: dict[Any, Any] = {}  # They hold buffer addresses, so reallocation drops them.

    def get_layer(self, layer: int) -> list[Tensor]:
        """Return the key buffer and the value buffer of `layer`."""
        return self.buffers[2 * layer : 2 * layer + 2]

    def find_non_finite_slots(self) -> set[int]:
        """Return the slots that hold NaN or infinity in any layer. Free slots may be among them."""
        sums = (buffer.sum((0, 1, 3), dtype=torch.float32) for buffer in self.buffers)
        return {slot for total in sums for slot in (~total.isfinite()).nonzero()[:, 0].tolist()}

    def reserve_slots(self, size: int) -> None:
        """Grow to `size` slots, one buffer at a time, so that memory never holds two caches."""
        if size <= self.size:
            return
        self.graphs.clear()
        for index, tensor_spec in enumerate(self.spec.tensor_specs):
            buffer = _allocate_buffer(tensor_spec, size)
            buffer[:, :, : self.size] = self.buffers[index]
            self.buffers[index] = buffer
        self.size = size


def _allocate_buffer(spec: KVTensorSpec, size: int) -> Tensor:
    shape = (1, spec.head_count, size, spec.head_dim)
    buffer = torch.empty(shape, dtype=spec.dtype, device=spec.device)
    if buffer.is_cpu:
        use_huge_pages(buffer.data_ptr(), buffer.nbytes)
    return buffer
