"""Tests that speculation leaves a pair's output unchanged, on its device and in its dtype."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from usd.api.pair import Pair
from usd.api.prompt_encoding import Prompt
from usd.core.draft_tree import DraftTree
from usd.core.request import Request
from usd.core.rng import sample_gumbel
from usd.kv_cache.sequences import count_common_prefix
from usd.models.length_limits import LengthLimits
from usd.sampling.logits_processors import apply_processors, build_penalty_mask
from usd.tools.benchmark_backends import create_backend
from usd.tools.feature_report import ModelReport, get_model_reports, get_versions
from usd.tools.prompts.reader import ProgressCallback, ignore_progress
from usd.worker.hf_cache_model_runner import HFCacheModelRunner

DRAFT_DEPTH = 4  # Fixed, so that drafts are verified even where the policy would not draft.
SIGNIFICANCE_LEVEL = 1e-4

Cause = Literal["near tie", "cutoff", "fault"]


@dataclass(frozen=True)
class TokenMismatch:
    test: str  # "greedy" or "seeded"
    prompt: int  # The prompt's index.
    position: int  # Among the generated tokens.
    expected: str | None  # None if that output has ended.
    got: str | None
    logit_gap: float = 0.0  # The expected token's logit minus the other's, with Gumbel noise.
    tolerance: float = 0.0  # The gap that rounding in the target's dtype can explain.
    cause: Cause = "fault"


@dataclass(frozen=True)
class DistributionTest:
    """Tests that the sampled tokens' quantiles in the target's distribution are uniform."""

    method: str
    tokens: int
    distance: float  # The Kolmogorov-Smirnov statistic.
    limit: float
    passed: bool


@dataclass(frozen=True)
class CheckReport:
    outputs_compared: int
    same_bits: bool  # Whether the target's logits are batch invariant.
    differences: list[TokenMismatch]
    distributions: list[DistributionTest]
    passed: bool
    models: list[ModelReport]  # The target, and then any drafter.
    versions: dict[str, str | None]


def check(
    pair: Pair,
    prompts: Sequence[Prompt],
    *,
    seed: int = 0,
    max_new_tokens: int = 48,
    temperature: float = 0.8,
    report: ProgressCallback = ignore_progress,
    **sampling: Any,
) -> CheckReport:
    """Test greedy output against transformers, seeded against `plain`, and the distribution."""
    if not temperature:
        raise ValueError("temperature must be above 0. Greedy decoding is always tested as well.")
    sampling |= {"max_new_tokens": max_new_tokens, "temperature": temperature}
    methods = ["text"] if pair.draft_model is None else ["text", "intersection"]
    quantiles: dict[str, list[float]] = {method: [] for method in methods}
    mismatches, rng = list[TokenMismatch](), np.random.default_rng(abs(seed))
    with pair.pin_models():
        pair.prepare()
        for index, prompt in enumerate(prompts):
            report(index, len(prompts))
            mismatches += _find_mismatches(pair, prompt, sampling, index=index, seed=seed)
            options = sampling | {"seed": seed + index}
            for method in methods:
                output = pair.complete(
                    prompt, method=method, num_assistant_tokens=DRAFT_DEPTH, **options
                )
                steps = _rescore(pair, prompt, output.token_ids, options=options)
                for token, (request, logits) in zip(output.token_ids, steps, strict=True):
                    p = _transform_logits(request, logits).softmax(-1).cpu()
                    above, tied = float(p[p > p[token]].sum()), float(p[p == p[token]].sum())
                    quantiles[method].append(above + rng.random() * tied)
        tests = [_test_uniformity(method, values) for method, values in quantiles.items()]
        has_fault = any(mismatch.cause == "fault" for mismatch in mismatches)
        return CheckReport(
            outputs_compared=2 * len(prompts),
            same_bits=pair.get_workers()[0].capabilities.is_batch_invariant,
            differences=mismatches,
            distributions=tests,
            passed=not has_fault and all(test.passed for test in tests),
            models=get_model_reports(pair),
            versions=get_versions(),
        )


def _find_mismatches(
    pair: Pair, prompt: Prompt, sampling: dict[str, Any], *, index: int, seed: int
) -> Iterator[TokenMismatch]:
    """Yield the first mismatch, if any, of the greedy output and of the seeded output."""
    greedy, seeded = sampling | {"temperature": 0}, sampling | {"seed": seed + index}
    length, max_new_tokens = len(pair.encode(prompt, **sampling).ids), sampling["max_new_tokens"]
    # An encoder's input takes none of the decoder's context.
    decoder_length = 1 if pair.model.config.is_encoder_decoder else length
    remaining = LengthLimits.from_model(pair.model).get_max_new_tokens(decoder_length)
    # A pair stops at the context length, where transformers continues or crashes.
    clamped = greedy | {"max_new_tokens": min(max_new_tokens, remaining)}
    run_transformers = create_backend("transformers-plain", pair)
    references = {
        "greedy": (greedy, run_transformers([prompt], seed, clamped).outputs[0]),
        "seeded": (seeded, pair.complete(prompt, method="plain", **seeded).token_ids),
    }
    target = pair.get_workers()[0].capabilities
    is_exact = target.is_batch_invariant and target.supports_trees(length + max_new_tokens)
    for test, (options, expected) in references.items():
        actual = pair.complete(prompt, num_assistant_tokens=DRAFT_DEPTH, **options).token_ids
        if actual == expected:
            continue
        position = count_common_prefix(expected, actual)
        tokens = [ids[position] if position < len(ids) else None for ids in (expected, actual)]
        texts = [None if token is None else pair.tokenizer.decode([token]) for token in tokens]
        mismatch = TokenMismatch(test, index, position, expected=texts[0], got=texts[1])
        if None not in tokens:  # Rounding can't make equal tokens end at different lengths.
            steps = _rescore(pair, prompt, expected[: position + 1], options=options)
            request, logits = next(islice(steps, position, None))
            gap, tolerance, cause = _classify_gap(request, logits, tokens, dtype=pair.model.dtype)
            if is_exact and test == "seeded":  # Both outputs come from bitwise equal logits.
                tolerance, cause = 0.0, "fault"
            mismatch = replace(mismatch, logit_gap=gap, tolerance=tolerance, cause=cause)
        yield mismatch


@torch.no_grad()
def _rescore(
    pair: Pair, prompt: Prompt, token_ids: list[int], *, options: dict[str, Any]
) -> Iterator[tuple[Request, Tensor]]:
    """Yield the request and its processed logits before each token, from one HF forward pass."""
    arguments, request = pair.create_input_processor([prompt], **options).create_request(0)
    prompt_ids, prompt_lengths = [request.padded_prompt_ids], [request.prompt_length]
    runner = HFCacheModelRunner(arguments.model, arguments.model_kwargs, prompt_ids, prompt_lengths)
    logits = runner.execute_model({0: request.token_ids}, [DraftTree.from_chain(token_ids[:-1])])
    for token, row in zip(token_ids, logits[0].float().to(request.sampling.device), strict=True):
        yield request, apply_processors([request], row[None])
        request.token_ids.append(token)


def _transform_logits(request: Request, logits: Tensor) -> Tensor:
    return request.sampling.transform(logits, build_penalty_mask([request], logits))[0]


def _classify_gap(
    request: Request, logits: Tensor, tokens: list[Any], *, dtype: torch.dtype
) -> tuple[float, float, Cause]:
    """Return the logit gap between `tokens` (expected, actual), its tolerance and the cause."""
    penalty_mask = build_penalty_mask([request], logits)
    untruncated = request.sampling.transform.apply_penalty(logits, penalty_mask)[0].cpu()
    kept = _transform_logits(request, logits).cpu().isfinite()
    scores = untruncated[tokens]
    if request.sampling.do_sample:
        counters = map(torch.tensor, (request.rng_key, len(request.token_ids), tokens))
        scores = scores + request.temperature * sample_gumbel(*counters)
    gap = float(scores[0] - scores[1])
    magnitude = float(untruncated[kept].max().abs().clamp(min=1))
    tolerance = max(4 * torch.finfo(dtype).eps * magnitude, 1e-3)
    on_cutoff = (untruncated[tokens] - untruncated[kept].min()).abs() <= tolerance
    if abs(gap) <= tolerance and (kept[tokens] | on_cutoff).all():
        return gap, tolerance, "near tie"
    if not kept.all() and on_cutoff[int(gap < 0)]:  # One run truncated the higher-scoring token.
        return gap, tolerance, "cutoff"
    return gap, tolerance, "fault"


def _test_uniformity(method: str, quantiles: list[float]) -> DistributionTest:
    count = len(quantiles)
    gaps = np.sort(quantiles) - np.arange(count) / count
    distance = float(max(gaps.max(), 1 / count - gaps.min()))
    limit = math.sqrt(math.log(2 / SIGNIFICANCE_LEVEL) / (2 * count))  # Dvoretzky-Kiefer-Wolfowitz.
    return DistributionTest(method, count, distance, limit=limit, passed=distance <= limit)
