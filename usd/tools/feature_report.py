"""The status of each optimization for a pair's models, and the library versions."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from usd.api.pair import Pair
from usd.core.platform import get_device_name
from usd.layers.rms_norm import FusedRMSNorm
from usd.sampling.dispatch import get_sampler_disabled_reason, get_traversal_disabled_reason
from usd.worker.layer_replacement import get_packed_layers
from usd.worker.model_worker import ModelWorker
from usd.worker.packed_forward import KERNEL_BACKENDS

PACKAGES = ("usd-decoding", "torch", "transformers", "triton", "numba")


@dataclass(frozen=True)
class FeatureStatus:
    name: str
    on: bool
    reason: str | None  # Why it is disabled.


@dataclass(frozen=True)
class ModelReport:
    role: str
    architecture: str
    dtype: str
    device: str
    fast_paths: list[FeatureStatus]


def get_versions() -> dict[str, str | None]:
    """Return the platform and the versions. That of a package that isn't installed is None."""
    packages = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    versions = {name: package.version if package else None for name, package in packages.items()}
    return {"system": platform.platform(), "python": platform.python_version(), **versions}


def get_model_reports(pair: Pair) -> list[ModelReport]:
    """Call this after `pair` has generated, since some self-tests run on first use."""
    return [
        ModelReport(
            role=worker.role,
            architecture=worker.model.__class__.__name__,
            dtype=str(worker.model.dtype).removeprefix("torch."),
            device=get_device_name(worker.device),
            fast_paths=[
                FeatureStatus(name, not reason, reason) for name, reason in _list_reasons(worker)
            ],
        )
        for worker in pair.get_workers()
    ]


def _list_reasons(worker: ModelWorker) -> Iterator[tuple[str, str | None]]:
    """Yield each feature's name, with the reason why it is disabled or None."""
    model, device, reasons = worker.model, worker.device, worker.disabled_reasons
    forward = worker.capabilities.packed_forward
    needs_trees = None if forward else "it needs trees"
    tree_reason = worker.failure_reason or reasons.get("dense_mask") or "its cache can't hold them"
    yield "trees", None if forward else tree_reason
    kernel_reason = next((reasons[name] for name in KERNEL_BACKENDS if name in reasons), None)
    yield "attention kernel", needs_trees or kernel_reason
    graphs = worker.runners.cuda_graphs or (forward and forward.cpu_graphs)
    graph_reason = graphs.disabled_reason if graphs else reasons.get("graphs", needs_trees)
    yield "replays" if device.type == "cpu" else "CUDA graphs", graph_reason
    reason = needs_trees or reasons.get("compiled")
    yield "compiled layers", reason if worker.compilation.compile else "compile is off"
    if device.type == "cpu":
        default = "no layer is a standard one, memory is low, or Numba can't run here"
        yield "linear kernel", None if get_packed_layers(model) else reasons.get("layers", default)
        return
    is_fused = any(isinstance(module, FusedRMSNorm) for module in model.modules())
    default = "they need CUDA and a norm like Llama's"
    yield "fused norms", None if is_fused else reasons.get("layers", default)
    if worker.role == "target":
        yield "Triton sampler", get_sampler_disabled_reason(device, model.dtype, worker.logit_count)
        yield "Triton walk", get_traversal_disabled_reason(device)
