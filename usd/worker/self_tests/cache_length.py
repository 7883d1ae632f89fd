"""Self-tests for models whose logits depend on the length that their cache reports.

Llama 4 scales its queries by `arange(token_count) + cache.get_seq_length()`, whatever its
`position_ids` are. That has no effect below a threshold, so a short sequence can't show it. These
tests report a length far beyond the true one instead.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from usd.core.self_test import NumericalMismatchError, run_self_test
from usd.models.length_limits import LengthLimits
from usd.models.signatures import get_cache_keyword
from usd.worker.hf_cache_model_runner import create_hf_cache
from usd.worker.packed_forward import PackedForward
from usd.worker.self_tests import forward_tests
from usd.worker.self_tests.forward_tests import OTHER_SEQUENCE_LENGTH, SIBLING_COUNT
from usd.worker.self_tests.reference_logits import ReferenceLogits, create_test_runner, score_chain

MAX_LENGTH_SHIFT = 1 << 20
CONTEXT_MARGIN = 32  # For the self-test's tokens, and for position tables that start at an offset.


def adapt_cache_length(forward: PackedForward, reference: ReferenceLogits) -> None:
    """If logits depend on the reported length, make `forward` report one for each token.

    Raises if they do and the model doesn't support that. `forward` must have run before.
    """
    if not forward.reads_cache_length:
        return
    shift, token_ids = _get_shift(forward.limits), reference.token_ids
    unshifted = forward_tests.score_token_by_token(forward, token_ids)
    forward.get_cache_length = lambda positions: int(positions[0]) + shift
    shifted = forward_tests.score_token_by_token(forward, token_ids)
    if torch.equal(shifted.nan_to_num(), unshifted.nan_to_num()):
        forward.get_cache_length = None
        return

    def shift_last_sequence(positions: Tensor) -> Tensor:
        lengths = _get_token_lengths(positions)
        lengths[-(len(token_ids) - 1 + SIBLING_COUNT) :] += shift  # The other sequence comes first.
        return lengths

    forward.get_cache_length = shift_last_sequence
    expected = replace(reference, logits=shifted.float().cpu())
    test = partial(forward_tests.validate_trees, forward, expected, OTHER_SEQUENCE_LENGTH)
    if reason := run_self_test(test):
        raise NumericalMismatchError(f"its logits depend on the length of its cache ({reason})")
    forward.get_cache_length = _get_token_lengths


def validate_padding_invariance(model: Any, reference: ReferenceLogits) -> None:
    """Raise if logits depend on the length of the model's own cache, which includes padding."""
    logits: list[Tensor] = []

    def score_prompt(shift: int) -> None:
        cache = create_hf_cache(model)
        get_length = cache.get_seq_length
        cache.get_seq_length = lambda *args, **kwargs: get_length(*args, **kwargs) + shift
        cache.get_query_offset = get_length  # Masks are built from this.
        runner = create_test_runner(model, reference.token_ids, **{get_cache_keyword(model): cache})
        logits.append(score_chain(runner, reference.prompt_ids).nan_to_num())

    for shift in (_get_shift(LengthLimits.from_model(model)), 0):
        if run_self_test(partial(score_prompt, shift)):
            return  # The model creates its own cache, or derives tensor shapes from the length.
    if not torch.equal(*logits):
        raise NumericalMismatchError("its logits depend on the length of its cache")


def _get_token_lengths(positions: Tensor) -> Tensor:
    """Return [tokens] cache lengths, each of which plus its token's index is that position."""
    return positions - torch.arange(len(positions), device=positions.device)


def _get_shift(limits: LengthLimits) -> int:
    shift_in_context = min(MAX_LENGTH_SHIFT, max(0, limits.max_model_len - CONTEXT_MARGIN))
    return MAX_LENGTH_SHIFT if limits.extrapolates else shift_in_context
