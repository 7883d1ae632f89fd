"""A static batch, whose rows start together and occupy the same columns, and its model runner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from usd.core.draft_tree import DraftTree
from usd.core.request import Request
from usd.engine.scheduler import SpecDecodeModels
from usd.kv_cache.sequences import TokenIdsByRow
from usd.worker.model_worker import ModelWorker
from usd.worker.paged_model_runner import PagedModelRunner


class StaticBatchRunner(Protocol):
    """Runs all rows of a batch in every forward pass."""

    supports_trees: bool
    cached_token_count: int  # Tokens of the first row that an earlier call left in the KV cache.

    def get_max_draft_depth(self, length: int) -> int: ...

    def execute_model(self, sequences: TokenIdsByRow, trees: Sequence[DraftTree]) -> Any:
        """Return each row's logits [1 + nodes, vocabulary]: after its sequence, then each node."""

    def reset_cache(self) -> None:
        """Drop the cache entries that an interrupted pass, or NaN in a pass, may have corrupted."""

    def fill_cache(self, cache: Any, sequences: TokenIdsByRow, paddings: Sequence[int]) -> Any:
        """Return a transformers cache that holds `sequences` without their last tokens."""


class PagedRunnerAdapter:
    """Adapts a `PagedModelRunner` to `StaticBatchRunner`."""

    supports_trees, cached_token_count = True, 0

    def __init__(
        self, runner: PagedModelRunner, rows: Sequence[Request], target: ModelWorker
    ) -> None:
        self._runner, self._process_group = runner, target.process_group
        self._tables = [runner.create_block_table(row.cache_salt, row.cache_tags) for row in rows]
        self.get_max_draft_depth = target.limits.get_max_draft_depth

    def execute_model(self, sequences: TokenIdsByRow, trees: Sequence[DraftTree]) -> list[Tensor]:
        return self._runner.execute_model(self._commit_tokens(sequences), trees)

    def reset_cache(self) -> None:
        self._runner.evict_non_finite(self._process_group)

    def fill_cache(self, cache: Any, sequences: TokenIdsByRow, paddings: Sequence[int]) -> Any:
        prefixes = {table: ids[:-1] for table, ids in self._commit_tokens(sequences).items()}
        self._runner.begin_step()
        self._runner.prefill(prefixes)
        tensors = []  # The keys and the values of each layer.
        for rows in zip(*map(self._runner.gather_kv, self._tables), strict=True):
            padded = [pad(row, (0, 0, size, 0)) for row, size in zip(rows, paddings, strict=True)]
            tensors.append(torch.cat(padded))
        for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(keys, values, layer)
        return cache

    def _commit_tokens(self, sequences: TokenIdsByRow) -> dict[Any, list[int]]:
        """Commit the previous step's accepted tokens. Return `sequences` by block table."""
        ids_by_table = dict(zip(self._tables, sequences.values(), strict=True))
        for table, token_ids in ids_by_table.items():
            self._runner.commit_tokens(table, token_ids[:-1])
        return ids_by_table


@dataclass(frozen=True)
class StaticBatch:
    models: SpecDecodeModels
    rows: Sequence[Request]  # Includes finished requests.
    runner: StaticBatchRunner
    padded_length: int  # Of the prompts.
    save_cache: Callable[[], None] = lambda: None  # Keeps the KV cache for the next call.
    prefill_chunk: Callable[[list[int]], bool] = lambda prompt: False  # See `HFCacheModelRunner`.

    @property
    def min_output_length(self) -> int:
        """The output length of the slowest unfinished row."""
        return min((row.output_length for row in self.rows if not row.is_finished), default=0)

    def compute_logits(
        self, sequences: list[list[int]], trees: list[DraftTree]
    ) -> dict[Request, Tensor]:
        logits = self.runner.execute_model(dict(enumerate(sequences)), trees)
        self.rows[0].cached_tokens = self.runner.cached_token_count
        return dict(zip(self.rows, logits, strict=True))
