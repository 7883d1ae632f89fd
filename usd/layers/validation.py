"""The self-test of a replacement norm or activation against the original module."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from usd.core.platform import copy_to_device
from usd.models.module_tree import copy_module_tree

# One input row per scale. Small scales detect a wrong epsilon, and large scales detect a clamp.
SELF_TEST_SCALES = (1e-3, 1e-2, 0.3, 1.0, 3.0, 100.0)
MAX_MISMATCH_FRACTION = 0.02  # Of 16-bit outputs, whose rounding depends on the summation order.
UNSUPPORTED_INPUT_ERRORS = (RuntimeError, TypeError, ValueError, IndexError)


def get_norm_epsilon(module: nn.Module) -> float | None:
    """Return the epsilon of `module` if it is a weighted norm that the self-test fully covers."""
    # A third-party class may have behavior that the self-test does not exercise.
    is_library_class = type(module).__module__.startswith(("torch.", "transformers."))
    if not (is_library_class and type(module).__name__.endswith("Norm")):
        return None
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if type(module._parameters.get("weight")) is not nn.Parameter or not isinstance(epsilon, float):
        return None
    is_gated = len(inspect.signature(module.forward).parameters) != 1
    return None if is_gated or module._modules or module._buffers else epsilon


def find_closest_candidate[Candidate: Callable[[Tensor], Tensor]](
    module: nn.Module, candidates: Sequence[Candidate], example_row: Tensor
) -> Candidate | None:
    """Return the best match for `module` on rows like `example_row`, or None if none matches."""
    host_inputs = _make_inputs(example_row.numel(), example_row.dtype)
    inputs = copy_to_device(host_inputs, example_row.device)
    expected = module(inputs.clone())
    if (expected.shape, expected.dtype) != (inputs.shape, inputs.dtype):
        return None
    mismatches = [_measure_mismatch(candidate(inputs), expected) for candidate in candidates]
    limit = 1 if inputs.dtype == torch.float32 else MAX_MISMATCH_FRACTION
    return candidates[mismatches.index(min(mismatches))] if min(mismatches) <= limit else None


def copy_with_mixin(module: nn.Module, mixin: type, **attributes: Any) -> nn.Module:
    """Return a shallow copy of `module` with the `forward` of `mixin` and with `attributes` set."""
    module_copy = copy_module_tree(module)
    module_copy.__class__ = _create_subclass(mixin, module_copy.__class__)
    vars(module_copy).update(attributes)
    return module_copy


@cache
def _create_subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


@cache
def _make_inputs(width: int, dtype: torch.dtype) -> Tensor:
    """Return random rows with a nonzero mean, which distinguishes LayerNorm from RMSNorm."""
    shape, generator = (2, len(SELF_TEST_SCALES), width), torch.Generator().manual_seed(0)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.5
    return (values * values.new_tensor(SELF_TEST_SCALES)[:, None]).to(dtype)


def _measure_mismatch(actual: Tensor, expected: Tensor) -> float:
    """Return the fraction of unequal elements, or infinity if one exceeds the rounding error."""
    tolerance = 8 * torch.finfo(actual.dtype).eps * expected.abs().amax(-1, keepdim=True)
    is_close = ((actual - expected).abs() <= tolerance).all()
    return int((actual != expected).sum()) / actual.numel() if is_close else math.inf
