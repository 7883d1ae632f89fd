"""Static batching for callers that need transformers' whole padded batch at every token.

These pass a logits processor or a stopping criterion, or request the scores or the cache. All
rows, including finished ones, generate the same number of tokens in a step.
"""

from typing import Any

from usd.engine.executors import SynchronizedBatchExecutor
from usd.engine.static_batch import StaticBatch
from usd.engine.static_scheduler import StaticBatchScheduler
from usd.sampling.tree_verification import ScoreHistory


class SynchronizedBatchScheduler(StaticBatchScheduler):
    is_synchronized = True

    def __init__(self, batch: StaticBatch, score_history: ScoreHistory) -> None:
        super().__init__(batch)
        self.executor = SynchronizedBatchExecutor(batch)
        self.supports_trees, self.score_history = batch.runner.supports_trees, score_history

    def fill_cache(self, cache: Any) -> Any:
        """Return a transformers cache of the finished rows: `cache`, if the caller passed one."""
        sequences = dict(enumerate(row.token_ids for row in self._batch.rows))
        paddings = [row.padding_length for row in self._batch.rows]
        with self.models.target.step_context():
            return self._batch.runner.fill_cache(cache, sequences, paddings)
