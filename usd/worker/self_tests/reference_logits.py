"""The logits of the user's unmodified model on a short sequence, which fast paths must match."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from usd.core.draft_tree import DraftTree
from usd.core.self_test import NumericalMismatchError
from usd.models.fingerprint import get_autocast_dtype
from usd.models.length_limits import get_vocab_size
from usd.models.signatures import accepts_keyword, get_input_device
from usd.worker.hf_cache_model_runner import HFCacheModelRunner

PROMPT_LENGTH, DECODE_STEPS = 5, 3
EXACT_TOLERANCE, APPROXIMATE_TOLERANCE = 1e-4, 0.25  # Beyond rounding, relative to the logits' RMS.
TF32_ROUNDING = 3e-3  # The relative error with which a GPU may multiply float32.


@dataclass(frozen=True)
class ReferenceLogits:
    token_ids: list[int]
    logits: Tensor  # [1 + DECODE_STEPS, vocabulary]: after the prompt, then after each token.
    tolerance: float
    is_exact: bool  # If not, int8 layers pass, and so does an offset on all logits of a token.

    @classmethod
    @torch.no_grad()
    def from_model(cls, model: Any, is_exact: bool) -> "ReferenceLogits":
        id_count = min(get_vocab_size(model), 1000)  # High ids may be image tokens or untrained.
        token_ids = [(11 + 37 * index) % id_count for index in range(PROMPT_LENGTH + DECODE_STEPS)]
        runner = create_test_runner(model, token_ids)
        ends = range(PROMPT_LENGTH, len(token_ids) + 1)
        logits = torch.cat([score_chain(runner, token_ids[:end]) for end in ends]).float().cpu()
        rms = _compute_rms(logits[:, _is_unmasked(logits).all(0)])
        # The same tokens in one pass show the rounding error. It is capped, since a larger error
        # is a defect: the model's attention may not be causal.
        prefill_logits = score_chain(create_test_runner(model, token_ids), token_ids)
        epsilon = torch.finfo(get_autocast_dtype(model) or model.dtype).eps
        max_epsilon = torch.finfo(torch.bfloat16).eps if _is_quantized(model) else epsilon
        max_rounding = max(TF32_ROUNDING, 16 * max_epsilon) * rms
        rounding = min(3 * _compute_error(prefill_logits, logits[-1:], is_exact), max_rounding)
        margin = EXACT_TOLERANCE if is_exact else APPROXIMATE_TOLERANCE
        return cls(token_ids, logits, rounding + (margin + 4 * epsilon) * rms, is_exact=is_exact)

    @property
    def prompt_ids(self) -> list[int]:
        return self.token_ids[:PROMPT_LENGTH]

    def assert_close(self, logits: Tensor, row_count: int = 1 + DECODE_STEPS) -> None:
        """Raise unless `logits` match the first `row_count` rows of the reference."""
        expected = self.logits[:row_count]
        if logits.shape != expected.shape:
            message = f"logits of shape {list(logits.shape)}, not {list(expected.shape)}"
            raise NumericalMismatchError(message)
        if not (error := _compute_error(logits, expected, self.is_exact)) <= self.tolerance:
            raise NumericalMismatchError(f"logits are off by {error:.2g}")


def create_dummy_inputs(model: Any) -> dict[str, Any]:
    """Return the model kwargs that `model` requires: random encoder outputs, or none."""
    if not model.config.is_encoder_decoder:
        return {}
    encoder = getattr(model.config, "encoder", model.config)
    states = torch.randn((1, 8, encoder.hidden_size), generator=torch.Generator().manual_seed(0))
    return {"encoder_outputs": BaseModelOutput(states.to(get_input_device(model), model.dtype))}


def create_test_runner(model: Any, token_ids: list[int], **inputs: Any) -> HFCacheModelRunner:
    """Return a runner for the prompt of `token_ids`, with the positions that `generate` passes."""
    inputs = create_dummy_inputs(model) | inputs
    if accepts_keyword(model, "position_ids") and not model.config.is_encoder_decoder:
        inputs["position_ids"] = torch.arange(PROMPT_LENGTH, device=get_input_device(model))[None]
    return HFCacheModelRunner(model, inputs, [token_ids[:PROMPT_LENGTH]], [PROMPT_LENGTH])


def score_chain(runner: HFCacheModelRunner, ids: list[int], draft: Sequence[int] = ()) -> Tensor:
    """Return the logits [1 + len(draft), vocabulary] after `ids` and after each `draft` token."""
    return runner.execute_model({0: ids}, [DraftTree.from_chain(draft)])[0]


def _is_quantized(model: Any) -> bool:
    # Quantized layers may round their inputs by a scale that all tokens of a pass share.
    has_subclass = any(type(weight) is not nn.Parameter for weight in model.parameters())
    return has_subclass or getattr(model.config, "quantization_config", None) is not None


def _compute_error(logits: Tensor, expected: Tensor, is_exact: bool) -> float:
    """Return the largest RMS error of a row, or infinity unless both mask the same ids."""
    logits, is_unmasked = logits.float().cpu(), _is_unmasked(expected)
    if not torch.equal(_is_unmasked(logits), is_unmasked):
        return math.inf
    errors = (logits - expected)[:, is_unmasked.all(0)]
    return max(map(_compute_rms, errors if is_exact else errors - errors.mean(1, keepdim=True)))


def _is_unmasked(logits: Tensor) -> Tensor:
    """Return False for NaN, and for logits that a model sets to the minimum of its dtype."""
    return logits.abs() < torch.finfo(torch.float16).max


def _compute_rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
