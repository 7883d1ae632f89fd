"""Continuous batching with chunked prefill: requests join and leave the batch between steps."""

from collections.abc import Sequence

from usd.core.request import Request
from usd.engine.executors import PagedExecutor, get_block_table
from usd.engine.scheduler import Executor, Scheduler, SpecDecodeModels
from usd.engine.token_budget import NodeProbs, allocate_by_probability, get_max_draft_tokens
from usd.sampling.tree_verification import ScoreHistory
from usd.spec_decode.cost_model import StepCostModel
from usd.worker.paged_model_runner import PagedModelRunner

MAX_REQUESTS = 256  # Per forward pass.
LONG_PROMPT_CHUNKS = 4


class ContinuousBatchScheduler:
    supports_trees = True

    def __init__(
        self, models: SpecDecodeModels, requests: Sequence[Request], runner: PagedModelRunner
    ) -> None:
        self.models, self.requests, self.score_history = models, list(requests), ScoreHistory()
        self.executor: Executor = PagedExecutor(runner)
        self._runner = runner
        self._prefill_tokens = 0  # This step's tokens that are neither a tree's root nor a node.
        self._scheduled: list[Request] = []  # The requests with tokens in this step.
        self._isolated: Request | None = None  # The request that is being retried unbatched.
        self._is_isolated_step = False

    def merge(self, other: Scheduler) -> bool:
        if not (isinstance(other, ContinuousBatchScheduler) and other._runner is self._runner):
            return False
        # Requests with method="plain" need no proposers, so they can join any scheduler.
        if self.models.proposers and other.models.proposers and self.models is not other.models:
            return False
        self.models = self.models if self.models.proposers else other.models
        self.requests += other.requests
        return True

    def schedule(self) -> dict[Request, int] | None:
        """Prefills share a budget of `chunk_size` tokens. Decodes run in the same forward pass."""
        runner, token_count = self._runner, 0
        decoding: list[Request] = []
        self._scheduled = []
        candidates = self._select_candidates()
        runner.begin_step()
        cache, budget = runner.prefix_cache, runner.chunk_size
        for request, reserved in self._order_by_priority(candidates):
            table = get_block_table(runner, request)
            slot_count = cache.match_prefix(table, request.token_ids) + 1
            is_prefill = self._count_prefill_tokens(request) > 0
            if decoding and len(request.token_ids) > LONG_PROMPT_CHUNKS * runner.chunk_size:
                reserved = runner.chunk_size // 2  # Tokens at a long context delay the decodes.
            if is_prefill and budget <= reserved:
                continue
            # A prefill leaves slots for the running requests, or it would soon be preempted.
            watermark = cache.capacity // 16 if is_prefill else 0
            if token_count and slot_count + watermark > cache.available_slots:
                break
            self._scheduled.append(request)
            count = runner.add_tokens(table, request.token_ids, max(budget - reserved, 1))
            budget, token_count = budget - is_prefill * count, token_count + count
            if len(table.token_ids) == len(request.token_ids):
                decoding.append(request)
                if not request.output_length:
                    computed_count = table.computed_token_count
                    request.cached_tokens = max(0, request.prompt_length - computed_count)
            if len(decoding) == MAX_REQUESTS:
                break
        if not self._scheduled:  # All requests have been paused since the step began.
            return None
        self._prefill_tokens = token_count - len(decoding)
        slots_per_row = max(0, cache.available_slots) // max(1, len(decoding))
        get_max_depth = self.models.target.limits.get_max_draft_depth
        return {row: min(slots_per_row, get_max_depth(len(row.token_ids))) for row in decoding}

    def create_cost_model(self, requests: Sequence[Request]) -> StepCostModel:
        cache, profile = self._runner.prefix_cache, self.models.target.profiler.get_profile(True)
        max_nodes = min(get_max_draft_tokens(len(requests)), cache.available_slots)
        return StepCostModel(profile, requests, self._prefill_tokens, max_nodes)

    def allocate_draft_tokens(
        self, requests: list[Request], probs: NodeProbs, min_counts: list[int], costs: StepCostModel
    ) -> list[int]:
        return allocate_by_probability(probs, min_counts, costs)

    def recover(self, error: BaseException) -> None:
        if not isinstance(error, Exception):  # After an interrupt, all requests resume.
            return
        for request in self._scheduled or [row for row in self.requests if not row.is_paused]:
            if len(self._scheduled) > 1:
                request.isolation = request.isolation or "unbatched"
            elif not request.is_finished:
                request.error = error

    def close(self) -> None:
        """The sequences stay in the prefix cache until they are evicted."""

    def _select_candidates(self) -> list[Request]:
        """Return the requests that may run. Every other step retries one isolated request."""
        ready = [request for request in self.requests if not request.is_paused]
        isolated = [request for request in ready if request.isolation]
        others = [request for request in ready if not request.isolation]
        # In alternating steps, sequences that don't fit together would evict each other forever.
        fit = sum(len(row.token_ids) for row in ready) <= self._runner.prefix_cache.capacity
        self._is_isolated_step = bool(isolated) and not (self._is_isolated_step and others and fit)
        if not self._is_isolated_step:
            self._isolated = self._isolated if isolated else None
            return others
        if self._isolated is None or self._isolated not in isolated:
            self._isolated = min(isolated, key=lambda request: len(request.token_ids))
            self._runner.evict_non_finite(self.models.target.process_group)
        return [self._isolated]

    def _order_by_priority(self, requests: list[Request]) -> list[tuple[Request, int]]:
        """Return `requests` in scheduling order, each with the prefill budget it must not use.

        The oldest prefill gets at least half of the budget. The others follow, shortest first.
        """
        runner = self._runner
        for request in list(filter(self._count_prefill_tokens, requests))[:MAX_REQUESTS]:
            runner.prefix_cache.match_prefix(get_block_table(runner, request), request.token_ids)
        counts = {request: self._count_prefill_tokens(request) for request in requests}
        oldest = next((request for request in requests if counts[request]), None)
        oldest_count = counts.pop(oldest) if oldest else 0
        shorter_count = sum(count for count in counts.values() if count < oldest_count)
        reserved = min(shorter_count, runner.chunk_size // 2)
        ordered = sorted(requests, key=lambda request: counts.get(request, 0))
        return [(request, reserved if request is oldest else 0) for request in ordered]

    def _count_prefill_tokens(self, request: Request) -> int:
        """Return 0 if `request` only decodes. The count is as of its last `match_prefix`."""
        count = len(request.token_ids) - len(get_block_table(self._runner, request).token_ids)
        return max(count, 1) if count > 1 or not request.output_length else 0
