"""Ranks drafters by predicted speedup. A seed fixes the target's output, so it runs only once."""

import gc
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from usd.api.loading.loader import ModelLoader
from usd.api.pair import Pair
from usd.api.prompt_encoding import Prompt
from usd.tools.prompts.reader import ProgressCallback, ignore_progress
from usd.tools.simulation import RecordedOutput, simulate_decoding
from usd.worker.layer_replacement import count_weight_bytes
from vocab_maps import get_translator

LOOKUP_ONLY = "(lookup alone)"
MIN_DRAFTER_SPEEDUP = 1.05  # Over n-gram lookup alone, to justify the drafter's memory.


@dataclass(frozen=True)
class DrafterResult:
    name: str
    tokens_per_pass: float | None = None
    pass_seconds: float | None = None  # The drafter's forward latency for one token.
    memory_bytes: int | None = None
    overlap: float | None = None  # The fraction of its tokens for the outputs that the target has.
    speedup: float | None = None  # Predicted, over method="plain", prefill included.
    error: str | None = None


@dataclass(frozen=True)
class Ranking:
    candidates: list[DrafterResult]  # The fastest first.
    advice: str


def rank(
    target: Pair,
    drafts: Sequence[str | ModelLoader],
    prompts: Sequence[Prompt],
    *,
    seed: int = 0,
    report: ProgressCallback = ignore_progress,
    **options: Any,
) -> Ranking:
    """Simulate each of `drafts`, loaded one at a time, against the target's recorded outputs."""
    lookup_pair = Pair(target.model, target.tokenizer, **asdict(target.compilation_config))
    total, outputs = len(prompts) + len(drafts), []
    with lookup_pair.pin_models():
        for index, prompt in enumerate(prompts):
            report(index, total)
            lookup_pair.clear_cache()
            completion = lookup_pair.complete(prompt, seed=seed + index, **options)
            output = RecordedOutput(
                prompt=prompt,
                seed=seed + index,
                text=completion.text,
                token_ids=completion.token_ids,
                prefill_seconds=completion.stats.first_token_seconds,
            )
            outputs.append(output)
        plain_seconds = simulate_decoding(lookup_pair, outputs, method="plain", **options).seconds
        lookup = simulate_decoding(lookup_pair, outputs, **options)

    def evaluate_drafter(loader: ModelLoader) -> DrafterResult:
        config, tokenizer = lookup_pair.compilation_config, loader.load_tokenizer()
        model = loader.load_optimized_model("drafter", config)
        pair = Pair(target.model, target.tokenizer, model, tokenizer, **asdict(config))
        with pair.pin_models():
            pair.prepare()
            simulation = simulate_decoding(pair, outputs, **options)
            worker = pair.get_workers()[1]
        latency_profile = worker.profiler.get_profile(worker.capabilities.supports_trees(1))
        text = "\n".join(output.text for output in outputs)
        return DrafterResult(
            name=str(loader.name),
            tokens_per_pass=simulation.tokens_per_pass,
            pass_seconds=float(latency_profile(1, 1)),
            memory_bytes=count_weight_bytes(worker.model),
            overlap=get_translator(tokenizer, target.tokenizer).overlap(text).draft_fraction,
            speedup=plain_seconds / simulation.seconds,
        )

    speedup = plain_seconds / lookup.seconds
    lookup_result = DrafterResult(
        LOOKUP_ONLY, lookup.tokens_per_pass, pass_seconds=0.0, memory_bytes=0, speedup=speedup
    )
    results = [lookup_result]
    for index, draft in enumerate(drafts):
        report(len(prompts) + index, total)
        loader = ModelLoader(draft) if isinstance(draft, str) else draft
        try:
            results.append(evaluate_drafter(loader))
        except Exception as error:  # One drafter's error must not prevent ranking the others.
            results.append(DrafterResult(str(loader.name), error=str(error).splitlines()[0]))
        gc.collect()
    results.sort(key=lambda result: -(result.speedup or 0))
    return Ranking(results, _format_advice(results[0], speedup or 1.0))


def _format_advice(best: DrafterResult, lookup_speedup: float) -> str:
    if (best.speedup or 0) < MIN_DRAFTER_SPEEDUP * lookup_speedup:
        return (
            f"Use no drafter: lookup alone is about {lookup_speedup:.2f}x as fast as plain "
            f"decoding, and no drafter adds {MIN_DRAFTER_SPEEDUP - 1:.0%} to that."
        )
    return (
        f"Use {best.name}: about {best.speedup:.2f}x as fast as plain decoding, "
        f"against {lookup_speedup:.2f}x for lookup alone."
    )
