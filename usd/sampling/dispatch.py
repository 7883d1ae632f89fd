"""Sampling and tree traversal: in Triton if the kernel passed its self-test, otherwise in torch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple
from functools import partial

import torch
from torch import Tensor

from usd.core import self_test
from usd.core.draft_tree import ROOT
from usd.core.platform import copy_to_device
from usd.core.rng import derive_key
from usd.core.sampling_transform import SamplingTransform
from usd.kernels.triton.availability import get_triton_disabled_reason
from usd.sampling import sampler
from usd.sampling.sampler import INVALID_TOKEN, SamplingMetadata

SAMPLER_KERNEL, TRAVERSAL_KERNEL = "the Triton sampler", "the Triton walk"
# The values are extreme, so that a kernel that ignores one of them selects other tokens.
SELF_TEST_TRANSFORMS = (
    SamplingTransform(),
    SamplingTransform(temperature=0.3),
    SamplingTransform(temperature=2.0, top_k=3),
    SamplingTransform(temperature=2.0, top_p=0.3),
    SamplingTransform(min_p=0.4),
    SamplingTransform(penalty=3.0, temperature=1.3, top_k=40, top_p=0.8, min_p=0.02),
)


def select_tokens(rows: Sequence[SamplingMetadata], logits: Tensor, mask: Tensor | None) -> Tensor:
    """As `sampler.select_tokens`. With Triton, any mix of options is one kernel launch."""
    variant, tokens = (logits.device, logits.dtype, logits.shape[1]), None
    if not get_sampler_disabled_reason(*variant):
        launch = partial(_select_with_triton, rows, logits, mask)
        tokens = _try_kernel(SAMPLER_KERNEL, variant, launch)
    return sampler.select_tokens(rows, logits, mask) if tokens is None else tokens


def traverse_trees(selected: Tensor, edges: Tensor, length: int) -> Tensor:
    """Return [rows, length]: the `selected` tokens along each tree, then `INVALID_TOKEN`.

    `selected` is [rows, 1 + nodes]. `edges` is [rows, 2, nodes]: tokens, then parents.
    """
    paths = None
    if not get_traversal_disabled_reason(selected.device):
        launch = partial(_traverse_with_triton, selected, edges, length)
        paths = _try_kernel(TRAVERSAL_KERNEL, selected.device, launch)
    return traverse_trees_reference(selected, edges, length) if paths is None else paths


def traverse_trees_reference(selected: Tensor, edges: Tensor, length: int) -> Tensor:
    tokens, parents = edges.unbind(1)
    node = torch.full_like(selected[:, :1], ROOT)
    is_in_tree, path = torch.ones_like(node, dtype=torch.bool), []
    for _ in range(length):
        path.append(selected.gather(1, node + 1).masked_fill(~is_in_tree, INVALID_TOKEN))
        is_in_tree, node = ((parents == node) & (tokens == path[-1])).max(1, keepdim=True)
    return torch.cat(path, 1)


def get_sampler_disabled_reason(device: torch.device, dtype: torch.dtype, size: int) -> str | None:
    """Triton compiles for each `dtype` and vocabulary `size`, so each has its own self-test."""
    variant = (device, dtype, size)
    test, reason = partial(_validate_sampler, *variant), get_triton_disabled_reason(device)
    return reason or self_test.validate_kernel(SAMPLER_KERNEL, variant, test)


def get_traversal_disabled_reason(device: torch.device) -> str | None:
    test, reason = partial(_validate_traversal, device), get_triton_disabled_reason(device)
    return reason or self_test.validate_kernel(TRAVERSAL_KERNEL, device, test)


def _try_kernel(name: str, variant: Hashable, launch: Callable[[], Tensor]) -> Tensor | None:
    """Return the result of `launch`. If it raises, disable that `variant` and return None."""
    results: list[Tensor] = []
    if reason := self_test.run_self_test(lambda: results.append(launch())):
        self_test.record_kernel_result(name, variant, reason)
    return None if reason else results[0]


def _select_with_triton(
    rows: Sequence[SamplingMetadata], logits: Tensor, mask: Tensor | None
) -> Tensor:
    from usd.kernels.triton.sampler import sample

    values = {transform: astuple(transform) for transform in {row.transform for row in rows}}
    options = [(*values[row.transform], row.do_sample) for row in rows]
    counters = copy_to_device([(row.key, row.position) for row in rows], logits.device)
    return sample(logits, mask, counters, copy_to_device(options, logits.device, torch.float32))


def _traverse_with_triton(selected: Tensor, edges: Tensor, length: int) -> Tensor:
    from usd.kernels.triton import tree_verification

    return tree_verification.verify_trees(selected, edges, length)


def _validate_sampler(device: torch.device, dtype: torch.dtype, size: int) -> None:
    cases = [(transform, True) for transform in SELF_TEST_TRANSFORMS for _ in range(3)]
    cases += [(SamplingTransform(), False), (SamplingTransform(penalty=3.0), False)] * 2
    rows = [SamplingMetadata(*case, derive_key(i), 1000 * i) for i, case in enumerate(cases)]
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn((len(rows), size), generator=generator, device="cpu")).to(dtype)
    logits[0, -1] = logits[-1, -1] = torch.nan
    logits[3, :-1], logits[-2] = -torch.inf, logits[-2].clamp(max=2)  # One finite logit; many ties.
    for mask in (logits > 1, None):
        device_mask = None if mask is None else copy_to_device(mask, device)
        actual = _select_with_triton(rows, copy_to_device(logits, device), device_mask)
        if actual.tolist() != sampler.select_tokens(rows, logits, mask).tolist():
            raise self_test.NumericalMismatchError("it selects other tokens than the reference")


def _validate_traversal(device: torch.device) -> None:
    """Test binary trees of the tokens 0 and 1, with an occasional selected 2 that ends a path."""
    nodes, generator = torch.arange(255, device="cpu"), torch.Generator().manual_seed(0)
    edges = torch.stack([nodes % 2, nodes // 2 - 1]).repeat(12, 1, 1)
    tokens = torch.randint(17, (12, 256), generator=generator, device="cpu") // 8
    actual = _traverse_with_triton(copy_to_device(tokens, device), copy_to_device(edges, device), 9)
    if actual.tolist() != traverse_trees_reference(tokens, edges, 9).tolist():
        raise self_test.NumericalMismatchError("it returns other paths than the reference")
