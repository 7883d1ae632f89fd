"""What a model supports, as its self-tests show: trees, chains, padding and batch invariance."""

import weakref
from functools import cached_property, partial
from typing import Any

from usd.models.module_tree import copy_module_tree
from usd.worker.compilation import compile_layers
from usd.worker.optimized_model import OptimizedModel
from usd.worker.packed_forward import AttentionBackendName, PackedForward, get_unsupported_reason
from usd.worker.self_tests import forward_tests
from usd.worker.self_tests.cache_length import adapt_cache_length, validate_padding_invariance

TREE_MARGIN = 640  # The KV length that the nodes of a tree may add to their sequence.


class Capabilities:
    def __init__(self, model: OptimizedModel) -> None:
        self._model = model
        self.packed_forward: PackedForward | None = None  # With the fastest valid backend.
        self._supports_chains: bool | None = None
        self._has_independent_rows: dict[bool, bool] = {}  # By `padded`.

    def supports_trees(self, length: int) -> bool:
        """Return whether tree attention is correct for sequences of up to `length` tokens."""
        max_length = self._model.limits.max_tree_length - TREE_MARGIN
        return self.packed_forward is not None and length <= max_length

    def can_fill_cache(self, cache: Any) -> bool:
        """Return whether the paged KV fits `cache`. Dory adds cache layers in its first pass."""
        spec, layer_count = self._model.kv_cache_spec, len(getattr(cache, "layers", ()))
        return spec is not None and layer_count in (0, len(spec.windows))

    @property
    def supports_chains(self) -> bool:
        if self._supports_chains is None:
            model = self._model
            reason = model.failure_reason or model.run_self_test(
                lambda: forward_tests.validate_chains(model.module, model.reference)
            )
            self._supports_chains = not reason
            if reason and model.role == "target":
                message = f"it fails the self-test of multi-token forward passes ({reason})"
                model.warn("decodes without drafts", message)
        return self._supports_chains

    @cached_property
    def is_batch_invariant(self) -> bool:
        """Whether a token's logits are bitwise equal in any packed batch."""
        if (forward := self.packed_forward) is None:
            return False
        test = partial(forward_tests.validate_batch_invariance, forward, self._model.reference)
        with self._model.step_context():
            return not self._model.run_self_test(test)

    def has_independent_rows(self, padded: bool) -> bool:
        """Return whether a row of a `generate` batch gets the logits that it gets alone."""
        if self._model.module.config.is_encoder_decoder:  # Its decoder's rows have no padding.
            return True

        def validate_rows() -> None:
            forward_tests.validate_rows(self.get_stateless_module(), self._model.reference, padded)
            if padded:
                validate_padding_invariance(self.get_stateless_module(), self._model.reference)

        with self._model.lock:
            if padded not in self._has_independent_rows:
                reason = self._model.failure_reason or self._model.run_self_test(validate_rows)
                self._has_independent_rows[padded] = not reason
            return self._has_independent_rows[padded]

    def get_stateless_module(self) -> Any:
        """Return the model, or a copy if its modules may hold state, as RecurrentGemma's do."""
        module = self._model.module
        if self.packed_forward or self.supports_chains or isinstance(module, weakref.ProxyTypes):
            return module
        return copy_module_tree(module)

    def select_attention_backend(self, compile: bool) -> None:
        model, validated = self._model, list[PackedForward]()
        if model.failure_reason or (spec := model.kv_cache_spec) is None:
            return

        def validate_backend(backend: AttentionBackendName, compile: bool = False) -> None:
            forward = PackedForward(model.module, spec, backend)
            forward_tests.validate_trees(forward, model.reference)
            adapt_cache_length(forward, model.reference)
            if compile:
                forward.model = compile_layers(forward.model)
                forward_tests.validate_trees(forward, model.reference)
            validated.append(forward)

        backend: AttentionBackendName
        for backend in ("cpu" if model.device.type == "cpu" else "triton", "gather", "dense_mask"):
            reason = get_unsupported_reason(backend, model.module, spec)
            if not (reason := reason or model.run_self_test(partial(validate_backend, backend))):
                self.packed_forward = validated[-1]
                break
            model.disabled_reasons[backend] = reason
        if self.packed_forward and compile:
            if reason := model.run_self_test(partial(validate_backend, backend, compile=True)):
                model.disabled_reasons["compiled"] = f"compiled layers fail a self-test ({reason})"
                model.warn("runs uncompiled", model.disabled_reasons["compiled"])
            else:
                self.packed_forward = validated[-1]
