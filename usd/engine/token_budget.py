"""Allocation of draft tokens: a node gains its acceptance probability, and costs added latency."""

from collections.abc import Sequence

import numpy as np

from usd.spec_decode.cost_model import StepCostModel

MAX_DRAFT_TOKENS = 255  # Per request.
MAX_PASS_TOKENS = 1024  # Over all requests. It bounds the memory of a forward pass's logits.

NodeProbs = Sequence[Sequence[float]]  # [request][node]: acceptance probabilities, in rank order.


def get_max_draft_tokens(batch_size: int) -> int:
    return min(MAX_DRAFT_TOKENS * batch_size, max(MAX_PASS_TOKENS - batch_size, batch_size))


def allocate_by_probability(
    probs: NodeProbs, min_counts: Sequence[int], costs: StepCostModel
) -> list[int]:
    """Return each request's node count, at least its `min_counts`, to maximize gain minus cost."""
    optional = [row[count:MAX_DRAFT_TOKENS] for row, count in zip(probs, min_counts, strict=True)]
    request_indices = np.repeat(np.arange(len(optional)), [len(row) for row in optional])
    gains = np.array([prob for row in optional for prob in row])
    node_costs = costs.node_costs[min(sum(min_counts), len(costs.node_costs) - 1) :]
    order = np.argsort(-gains, kind="stable")[: len(node_costs) - 1]
    count = int((np.cumsum([0.0, *gains[order]]) - node_costs[: len(order) + 1]).argmax())
    return (np.bincount(request_indices[order[:count]], minlength=len(probs)) + min_counts).tolist()


def allocate_uniform(probs: NodeProbs, row_count: int, costs: StepCostModel) -> int:
    """Return the node count per row that maximizes gain minus cost, if all rows get the same."""
    max_count = min((len(costs.node_costs) - 1) // row_count, max(map(len, probs)))
    table = np.zeros((len(probs), max_count + 1))
    for row, row_probs in zip(table, probs, strict=True):
        row[1 : len(row_probs) + 1] = row_probs[:max_count]
    gains = row_count * np.cumsum(table.prod(0) if costs.synchronized_count > 1 else table.mean(0))
    return int((gains - costs.node_costs[: row_count * max_count + 1 : row_count]).argmax())
