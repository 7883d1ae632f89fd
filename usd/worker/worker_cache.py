"""A process-wide cache of workers, each valid while its model is alive and unmodified."""

import threading
import weakref
from typing import Any

from usd.core.forking import unlock_after_fork
from usd.core.process_group import ProcessGroup
from usd.models.fingerprint import compute_fingerprint
from usd.worker.layer_replacement import CompilationConfig, Role
from usd.worker.model_worker import ModelWorker

# Each worker is stored with its model's fingerprint at the time of its creation.
_workers: dict[Role, weakref.WeakKeyDictionary[Any, tuple[ModelWorker, tuple[Any, ...]]]] = {
    "target": weakref.WeakKeyDictionary(),
    "drafter": weakref.WeakKeyDictionary(),
}
_inplace_models: weakref.WeakSet[Any] = weakref.WeakSet()  # Those that usd has loaded itself.
_lock = unlock_after_fork(threading.Lock())


def get_worker(
    model: Any, role: Role, config: CompilationConfig, inplace: bool = False
) -> ModelWorker:
    """Return the worker of `model`, or a new one if it has changed. `inplace` may modify it."""
    with _lock:
        if inplace:
            _inplace_models.add(model)
        entries = _workers[role]
        is_valid = model in entries and entries[model][0].compilation == config
        is_valid = is_valid and entries[model][1] == _get_fingerprint(model, role)
        if not ProcessGroup.from_model(model).all_true(is_valid):
            entries.pop(model, None)  # Frees the old packed weights before new ones are allocated.
            worker = ModelWorker(model, role, config, inplace=model in _inplace_models)
            entries[model] = (worker, _get_fingerprint(model, role))
        return entries[model][0]


def clear_prefix_caches(model: Any, role: Role) -> None:
    """Free the cached KV of `model`, without creating a worker for it."""
    if entry := _workers[role].get(model):
        entry[0].runners.clear_cache()


def _get_fingerprint(model: Any, role: Role) -> tuple[Any, ...]:
    # All weights are read only for a target that the user holds, and so may edit in place.
    return compute_fingerprint(model, thorough=role == "target" and model not in _inplace_models)
