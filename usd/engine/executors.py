"""Executors: they run the forward pass that a scheduler has chosen, and commit its tokens."""

from dataclasses import dataclass

from usd.core.draft_tree import DraftSource, DraftTree
from usd.core.request import Request
from usd.engine.static_batch import StaticBatch
from usd.kv_cache.prefix_cache import BlockTable
from usd.sampling.verifiers import TargetLogits
from usd.worker.paged_model_runner import PagedModelRunner


@dataclass(frozen=True)
class PagedExecutor:
    """Runs the scheduled tokens and the draft trees as one packed batch."""

    runner: PagedModelRunner

    def execute_model(self, trees: dict[Request, DraftTree]) -> list[list[TargetLogits]]:
        tables = {request: get_block_table(self.runner, request) for request in trees}
        logits = self.runner.score_trees({tables[row]: tree for row, tree in trees.items()})
        return [[TargetLogits(row, tree, logits[tables[row]])] for row, tree in trees.items()]

    def commit_tokens(self, token_counts: dict[Request, int]) -> dict[Request, int]:
        for request in token_counts:
            table = get_block_table(self.runner, request)
            self.runner.commit_tokens(table, request.token_ids)
            if request.segmentation and request.finish_reason:
                self.runner.set_cache_tags(table, request.get_final_cache_tags())
        return token_counts


@dataclass
class StaticBatchExecutor:
    """Runs linear drafts with per-row acceptance, on a KV cache as long as the slowest row.

    A row that is ahead recomputes its own tokens in the columns where slower rows have drafts. So
    no accepted token is lost, and a batch takes about as many passes as its slowest row would.
    """

    batch: StaticBatch
    start: int = 0  # `batch.min_output_length` before this step's forward pass.

    def execute_model(self, trees: dict[Request, DraftTree]) -> list[list[TargetLogits]]:
        """The pass ends with the drafts of the slowest rows. Rows beyond that skip the step."""
        start = self.start = self.batch.min_output_length
        offsets = {row: row.output_length - start for row in trees}
        width = max(len(tree) for row, tree in trees.items() if offsets[row] == 0)
        active_rows = [row for row in trees if offsets[row] <= width]
        drafts = {row: trees[row].take_prefix(width - offsets[row]) for row in active_rows}
        sequences, chains = [], []
        for row in self.batch.rows:  # Finished and skipped rows are only padding.
            length = row.prompt_length + start
            sequences.append(row.token_ids[:length] + [0] * (length - len(row.token_ids)))
            suffix = [*row.token_ids[length : length + width], *drafts.get(row, DraftTree()).tokens]
            chains.append(DraftTree.from_chain(suffix + [0] * (width - len(suffix))))
        logits = self.batch.compute_logits(sequences, chains)
        return [
            [TargetLogits(row, tree, logits[row][offsets[row] :][: 1 + len(tree)])]
            for row, tree in drafts.items()
        ]

    def commit_tokens(self, token_counts: dict[Request, int]) -> dict[Request, int]:
        return dict.fromkeys(token_counts, max(1, self.batch.min_output_length - self.start))


@dataclass(frozen=True)
class SynchronizedBatchExecutor:
    """Runs all rows as one verification group. Finished rows get drafts of pad tokens."""

    batch: StaticBatch

    def execute_model(self, trees: dict[Request, DraftTree]) -> list[list[TargetLogits]]:
        rows, depth = self.batch.rows, max(tree.depth for tree in trees.values())
        drafts = [trees[row] if row in trees else _create_padding_draft(row, depth) for row in rows]
        logits = self.batch.compute_logits([row.token_ids for row in rows], drafts)
        return [list(map(TargetLogits, rows, drafts, logits.values()))]

    def commit_tokens(self, token_counts: dict[Request, int]) -> dict[Request, int]:
        return token_counts


def get_block_table(runner: PagedModelRunner, request: Request) -> BlockTable:
    state = request.state
    if state.block_table is None:
        state.block_table = runner.create_block_table(request.cache_salt, request.cache_tags)
    return state.block_table


def _create_padding_draft(request: Request, depth: int) -> DraftTree:
    pad_id = request.stopping.pad_token_id
    return DraftTree.from_chain([] if pad_id is None else [pad_id] * depth, DraftSource.TARGET)
