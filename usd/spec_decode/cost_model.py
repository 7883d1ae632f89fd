"""The cost of an engine step's forward passes, in tokens.

Latency converts to tokens at the batch's recent throughput, so that each decision can compare cost
with expected gain. Latencies come from profiles and never from a clock, so runs are reproducible.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from usd.core.request import Request
from usd.worker.profiling.latency_profile import LatencyProfile

EMA_DECAY = 0.9  # Per engine step.
MIN_ACCEPTANCE_PROB = 0.01  # Less likely nodes are pruned, whatever they cost.
# Host seconds outside the forward pass. They matter where passes are short, as on a GPU.
REQUEST_OVERHEAD, NODE_OVERHEAD = 0.0002, 0.00003


class ThroughputEMA(NamedTuple):
    tokens: float = 3.0  # The decayed sum of a request's output tokens.
    passes: float = 2.0  # The decayed sum of its time, in non-speculative forward passes.
    node_count: int = 7  # The size of its recent draft trees.


def get_throughput(request: Request) -> ThroughputEMA:
    return request.state.throughput or ThroughputEMA()


class StepCostModel:
    """The costs of a target pass over `requests`, `prefill_tokens` and up to `max_nodes` nodes.

    `synchronized_count` requests commit only what all of them accept, so probabilities multiply.
    """

    def __init__(
        self,
        profile: LatencyProfile,
        requests: Sequence[Request],
        prefill_tokens: int,
        max_nodes: int,
        synchronized_count: int = 1,
    ) -> None:
        batch_size, emas = len(requests), list(map(get_throughput, requests))
        self.synchronized_count = synchronized_count
        self.context_length = sum(len(request.token_ids) for request in requests) // batch_size
        # The batch's output in the time of one non-speculative forward pass.
        self.tokens_per_pass = sum(max(1.0, ema.tokens / ema.passes) for ema in emas)
        self.mean_tokens_per_pass = self.tokens_per_pass / batch_size
        pass_seconds = float(profile(batch_size, 1, self.context_length))
        step_seconds = pass_seconds + batch_size * REQUEST_OVERHEAD
        self.tokens_per_second = self.tokens_per_pass / step_seconds
        node_counts = np.arange(max_nodes + 1)
        row_tokens = 1 + (prefill_tokens + node_counts) / batch_size
        seconds = profile(batch_size, row_tokens, self.context_length) + node_counts * NODE_OVERHEAD
        self.node_costs = self.tokens_per_second * (seconds - seconds[0])  # By total node count.
        typical_count = min(max_nodes, sum(ema.node_count + 4 for ema in emas))
        self.cost_per_node = self.get_node_cost(typical_count) / max(typical_count, 1)
        # The pruning threshold, far below the probability at which a node breaks even.
        threshold = self.get_node_cost(batch_size) / batch_size / 4
        self.min_acceptance_prob = max(MIN_ACCEPTANCE_PROB, threshold)
        self.draft_cost = 0.0  # What the proposers have cost in this step.

    def get_node_cost(self, node_count: int) -> float:
        return float(self.node_costs[min(node_count, len(self.node_costs) - 1)])

    def update_throughput(self, outcomes: Mapping[Request, tuple[int, int]]) -> None:
        """Update each request's `ThroughputEMA` from its (verified nodes, gained tokens)."""
        total_nodes = sum(node_count for node_count, _ in outcomes.values())
        passes = 1 + (self.get_node_cost(total_nodes) + self.draft_cost) / self.tokens_per_pass
        for request, (node_count, gain) in outcomes.items():
            ema = get_throughput(request)
            request.state.throughput = ThroughputEMA(
                tokens=EMA_DECAY * ema.tokens + gain,
                passes=EMA_DECAY * ema.passes + passes,
                node_count=max(node_count, (3 * ema.node_count + node_count) // 4),
            )
