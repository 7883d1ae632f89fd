"""Evaluation of a drafter against recorded outputs, since a seed determines the target's tokens."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from usd.api.pair import Pair
from usd.api.prompt_encoding import Prompt
from usd.core.draft_tree import DraftTree
from usd.core.request import Request
from usd.engine.engine import Engine
from usd.engine.static_batch import StaticBatch
from usd.engine.synchronized_scheduler import SynchronizedBatchScheduler
from usd.kv_cache.sequences import TokenIdsByRow
from usd.sampling.tree_verification import ScoreHistory
from usd.spec_decode.cost_model import StepCostModel
from usd.spec_decode.proposer import DraftBuilder, VerificationResult
from usd.worker.model_worker import ModelWorker


@dataclass(frozen=True)
class RecordedOutput:
    prompt: Prompt
    seed: int
    text: str
    token_ids: list[int]
    prefill_seconds: float


@dataclass(frozen=True)
class SimulationResult:
    tokens_per_pass: float
    seconds: float  # Includes the drafter's measured time and prefill.
    profiled_seconds: float  # Decode only, and all from latency profiles, so it is deterministic.


class _CostRecorder:
    """A `Proposer` that proposes nothing, and sums the profiled latency of the other proposers."""

    seconds = 0.0

    def propose(self, drafts: Sequence[DraftBuilder], cost_model: StepCostModel) -> None: ...

    def observe(self, results: Sequence[VerificationResult], cost_model: StepCostModel) -> None:
        self.seconds += cost_model.draft_cost / cost_model.tokens_per_second

    def release(self, request: Request) -> None: ...


class _RecordedRunner:
    """A `StaticBatchRunner` that generates `token_ids`, and logs the target's profiled latency."""

    def __init__(self, target: ModelWorker, supports_trees: bool, token_ids: list[int]) -> None:
        self.supports_trees, self.cached_token_count = supports_trees, 0
        self.get_max_draft_depth = target.limits.get_max_draft_depth
        self._target, self._token_ids = target, token_ids
        self._profile = target.profiler.get_profile(supports_trees)
        self.latencies: list[float] = []  # In seconds. The first is the prefill's.

    def execute_model(self, sequences: TokenIdsByRow, trees: Sequence[DraftTree]) -> Tensor:
        (length,), (tree,) = map(len, sequences.values()), trees
        self.latencies.append(float(self._profile(1, 1 + len(tree), length)))
        next_ids = self._token_ids[length : length + tree.depth + 1] or self._token_ids[-1:]
        # The logits after a rejected node are unknown. Zeros give the drafter no logit bias.
        rows = [0, *(1 + node for node in tree.match_path(next_ids[:-1]))]
        logits = torch.zeros((1 + len(tree), self._target.logit_count), device=self._target.device)
        logits[rows, next_ids[: len(rows)]] = 1e4
        return logits[None]

    def reset_cache(self) -> None: ...

    def fill_cache(self, cache: Any, sequences: TokenIdsByRow, paddings: Sequence[int]) -> Any:
        raise NotImplementedError("A recorded output has no KV cache.")


def simulate_decoding(
    pair: Pair, recordings: Sequence[RecordedOutput], **options: Any
) -> SimulationResult:
    """Return the estimated speed of `pair` on `recordings`. Only the target is simulated."""
    seconds, pass_count, recorder = 0.0, 0, _CostRecorder()
    with pair.pin_models():
        for output in recordings:
            pair.clear_cache()
            processor = pair.create_input_processor([output.prompt], seed=output.seed, **options)
            scheduler = next(processor.create_schedulers(1))
            models = replace(scheduler.models, proposers=[*scheduler.models.proposers, recorder])
            (request,), engine = scheduler.requests, Engine()
            token_ids = request.token_ids + output.token_ids
            runner = _RecordedRunner(models.target, scheduler.supports_trees, token_ids)
            batch = StaticBatch(models, [request], runner, request.prompt_length)
            engine.submit(SynchronizedBatchScheduler(batch, ScoreHistory()))
            start_time = time.perf_counter()
            engine.run_until(lambda: request.is_released)  # noqa: B023
            if request.error:
                raise request.error
            seconds += time.perf_counter() - start_time
            seconds += output.prefill_seconds + sum(runner.latencies[1:])
            recorder.seconds += sum(runner.latencies[1:])
            pass_count += len(runner.latencies)
    token_count = sum(len(output.token_ids) for output in recordings)
    return SimulationResult(token_count / pass_count, seconds, recorder.seconds)
