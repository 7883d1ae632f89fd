"""Collectives among the processes that each hold a shard of a tensor-parallel target."""

import atexit
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

COLLECTIVE_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class ProcessGroup:
    """For an unsharded model, `world_size` is 1 and the collectives do nothing."""

    world_size: int = 1
    group: Any = None  # None is the default group, of all processes.

    @classmethod
    def from_model(cls, model: Any) -> Self:
        # transformers has no public API for a model's device mesh.
        if (getattr(model, "_tp_size", None) or 1) <= 1 or (mesh := model._device_mesh) is None:
            return cls()
        group = mesh.get_group("tp") if mesh.ndim > 1 else mesh.get_group()
        return cls(dist.get_world_size(group), group)

    @classmethod
    def init_world(cls) -> Self:
        """Return the group of all `torchrun` processes. The first call initializes it."""
        if not dist.is_initialized():
            if int(os.environ.get("WORLD_SIZE", "1")) == 1:
                return cls()
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
                dist.init_process_group("nccl", timeout=COLLECTIVE_TIMEOUT)
            else:
                dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
                atexit.register(_stop_gloo)
        return cls(dist.get_world_size())

    @property
    def rank(self) -> int:
        return 0 if self.world_size == 1 else dist.get_rank(self.group)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's `value`."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def broadcast_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor`, overwritten with rank 0's values without a host sync."""
        if self.world_size > 1:
            dist.broadcast(tensor, group=self.group, group_src=0)
        return tensor

    def all_gather[T](self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def all_true(self, value: bool) -> bool:
        return all(self.all_gather(value))


def _stop_gloo() -> None:
    """A gloo thread that frees tensors during interpreter shutdown aborts the process."""
    if dist.is_initialized():
        dist.destroy_process_group()  # Joins the threads of each group that nothing else holds.
    time.sleep(0.1)  # A sharded model holds its groups, so their threads only get time to finish.
