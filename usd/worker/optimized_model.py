"""A model with replaced layers, and the reference logits that its fast paths must match."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from usd.core.forking import unlock_after_fork
from usd.core.process_group import ProcessGroup
from usd.core.self_test import run_self_test
from usd.kv_cache.kv_tensors import KVCacheSpec
from usd.layers.linear import unpack_linear
from usd.models.fingerprint import get_autocast_dtype
from usd.models.length_limits import LengthLimits, get_vocab_size
from usd.models.module_tree import copy_module_tree, replace_in_place
from usd.models.signatures import get_input_device
from usd.worker.layer_replacement import Role, optimize_model
from usd.worker.self_tests.forward_tests import validate_decoding
from usd.worker.self_tests.reference_logits import ReferenceLogits


class OptimizedModel:
    """`module` has the fastest layers that pass their self-test. `inplace` may modify `model`."""

    def __init__(self, model: Any, role: Role, inplace: bool) -> None:
        self.role, self.process_group = role, ProcessGroup.from_model(model)
        self.device, self.autocast_dtype = get_input_device(model), get_autocast_dtype(model)
        self.limits, self.logit_count = LengthLimits.from_model(model), get_vocab_size(model)
        self.lock = unlock_after_fork(threading.RLock())
        self.module: Any = weakref.proxy(model)
        self.kv_cache_spec: KVCacheSpec | None = None  # None if its cache can't be paged.
        self.disabled_reasons: dict[str, str] = {}  # By feature, or by attention backend.
        # Why the model fails on the self-test's input even with its original layers.
        self.failure_reason = self.run_self_test(lambda: self._replace_layers(model, inplace))
        if self.failure_reason and role == "drafter":
            self.warn("proposes no drafts", f"it raises in a self-test ({self.failure_reason})")

    @contextmanager
    def step_context(self) -> Iterator[None]:
        """Lock the model for an engine step, and apply its autocast mode in the calling thread."""
        dtype = self.autocast_dtype
        with self.lock, torch.no_grad(), torch.autocast(self.device.type, dtype, bool(dtype)):
            yield

    def run_self_test(self, test: Callable[[], object]) -> str | None:
        """Return why `test` fails on any rank, or None, so that all ranks take the same path."""
        return next(filter(None, self.process_group.all_gather(run_self_test(test))), None)

    def warn(self, consequence: str, reason: str) -> None:
        hint = " It is in training mode." if self.module.training else ""
        model_name = self.module.__class__.__name__
        warnings.warn(f"{model_name} {consequence}: {reason}.{hint}", stacklevel=1)

    def _replace_layers(self, model: Any, inplace: bool) -> None:
        """Use the first that matches `model`: the optimized copy, a plain copy, or `model`."""
        # A drafter's numerical errors cost only speed.
        self.reference = ReferenceLogits.from_model(model, is_exact=self.role == "target")
        self.logit_count = self.reference.logits.shape[-1]
        reason = self.run_self_test(lambda: self._use(optimize_model(model, self.role, inplace)))
        if reason:
            if inplace:
                replace_in_place(model, unpack_linear)
            if self.run_self_test(lambda: self._use(copy_module_tree(model))):
                self._use(self.module)
            self.disabled_reasons["layers"] = f"optimized ones fail a self-test ({reason})"
            self.warn("runs on its original layers", self.disabled_reasons["layers"])

    def _use(self, module: Any) -> None:
        self.kv_cache_spec = validate_decoding(module, self.reference)
        self.module = module
