"""Static batching, for models that support only linear drafts on transformers' KV cache."""

from collections.abc import Sequence

from usd.core.request import Request
from usd.engine.executors import StaticBatchExecutor
from usd.engine.scheduler import Executor, Scheduler
from usd.engine.static_batch import StaticBatch
from usd.engine.token_budget import NodeProbs, allocate_uniform, get_max_draft_tokens
from usd.sampling.tree_verification import ScoreHistory
from usd.spec_decode.cost_model import StepCostModel


class StaticBatchScheduler:
    supports_trees = is_synchronized = False

    def __init__(self, batch: StaticBatch) -> None:
        self._batch, self.models, self.requests = batch, batch.models, list(batch.rows)
        self.executor: Executor = StaticBatchExecutor(batch)
        self.score_history = ScoreHistory()

    def merge(self, other: Scheduler) -> bool:
        return False

    def schedule(self) -> dict[Request, int] | None:
        """All rows get the same depth limit, since finished rows occupy the columns too."""
        batch = self._batch
        if any(row.isolation and not row.is_finished for row in batch.rows):
            batch.runner.reset_cache()
        elif batch.prefill_chunk(batch.rows[0].token_ids):
            return None  # That chunk was this step's forward pass.
        starts = (batch.padded_length, max(row.prompt_length for row in batch.rows))
        lengths = [start + batch.min_output_length for start in starts]
        depth_limit = min(map(batch.runner.get_max_draft_depth, lengths))
        return {row: depth_limit for row in batch.rows if not row.is_finished}

    def create_cost_model(self, requests: Sequence[Request]) -> StepCostModel:
        profile = self.models.target.profiler.get_profile(self.supports_trees)
        group_size = len(requests) if self.is_synchronized else 1
        return StepCostModel(profile, requests, 0, get_max_draft_tokens(len(requests)), group_size)

    def allocate_draft_tokens(
        self, requests: list[Request], probs: NodeProbs, min_counts: list[int], costs: StepCostModel
    ) -> list[int]:
        """The batch advances only as far as its slowest rows, so only their `probs` count."""
        min_length, pairs = self._batch.min_output_length, zip(requests, probs, strict=True)
        slowest = [row_probs for row, row_probs in pairs if row.output_length == min_length]
        count = allocate_uniform(slowest or probs, len(requests), costs)
        return [max(count, *min_counts)] * len(requests)

    def recover(self, error: BaseException) -> None:
        """An exception fails all rows, which belong to one call. After an interrupt they resume."""
        for row in self._batch.rows:
            if not isinstance(error, Exception):
                row.isolation = row.isolation or "unbatched"
            elif not row.is_finished:
                row.error = error

    def close(self) -> None:
        if not any(row.error or row.isolation for row in self._batch.rows):
            self._batch.save_cache()
