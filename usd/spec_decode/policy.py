"""Dynamic speculation: whether the drafter runs, for which requests, how wide and how deep."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from usd.core.draft_tree import DraftSource
from usd.core.request import Request
from usd.spec_decode.cost_model import EMA_DECAY, StepCostModel
from usd.spec_decode.proposer import DraftBuilder, VerificationResult
from usd.worker.graphs.cuda_graph_runner import get_bucket_size
from usd.worker.profiling.latency_profile import LatencyProfile

MAX_WIDTH = 32
MAX_LEVEL_TOKENS = 256  # Over all requests. It bounds the memory of one tree level's logits.
DESCENDANT_GAIN = 0.8  # Tokens that a good drafter gains below an accepted node.
NODES_PER_EXPANSION = 1.5  # Nodes that the target verifies for that gain.
LEVEL_OVERHEAD = 0.0005  # Seconds per request and tree level, outside the drafter's forward pass.
CPU_CHILDREN, GPU_CHILDREN = 2, 8  # About how many of a node's children the target verifies.
INITIAL_GAIN = 4.0  # Tokens that a drafter may cost before its first gain.
MIN_BACKOFF_STEPS, MAX_BACKOFF_STEPS = 8, 128


class DraftUtilityStats:
    """Moving averages of the drafter's gain and cost on one request, and its backoff."""

    def __init__(self, temperature: float) -> None:
        self.prior_gain = max(1.0, temperature) ** -2  # Above 1, samples soon get unpredictable.
        self._gain_ema, self._cost_ema = (1 - EMA_DECAY) * INITIAL_GAIN * self.prior_gain, 0.0
        self._skipped_steps, self._backoff_steps = 0, MIN_BACKOFF_STEPS / self.prior_gain
        self._level_probs: list[np.ndarray] = []  # Per level, the EMA of its top probabilities.
        self.step_cost = 0.0  # The request's share of this step's draft passes.

    def should_run_drafter(self) -> bool:
        """Return True if the gain covers the cost or the backoff has expired; else advance it."""
        if self._gain_ema >= self._cost_ema:
            return True
        self._skipped_steps += 1
        if self._skipped_steps < self._backoff_steps:
            return False
        self._skipped_steps = 0
        self._backoff_steps = min(4 * self._backoff_steps, MAX_BACKOFF_STEPS)
        self._gain_ema = 1.25 * self._cost_ema  # Keeps the drafter running for a few steps.
        return True

    def update(self, gain: float, node_cost: float) -> None:
        self._gain_ema = EMA_DECAY * self._gain_ema + (1 - EMA_DECAY) * gain
        self._cost_ema = EMA_DECAY * self._cost_ema + (1 - EMA_DECAY) * (self.step_cost + node_cost)
        self.step_cost = 0.0
        if self._gain_ema > 1.5 * self._cost_ema:
            self._backoff_steps = MIN_BACKOFF_STEPS

    def record_level_probs(self, level_probs: Sequence[np.ndarray]) -> None:
        for level, probs in enumerate(level_probs, start=1):
            top_probs = _get_top_probs(probs[None])[0]
            ema = EMA_DECAY * self.get_mean_probs(level) + (1 - EMA_DECAY) * top_probs
            self._level_probs[level - 1 : level] = [ema]

    def get_mean_probs(self, level: int) -> np.ndarray:
        if level <= len(self._level_probs):
            return self._level_probs[level - 1]
        if self._level_probs:
            return 0.7 ** (level - len(self._level_probs)) * self._level_probs[-1]
        return 0.7**level * 0.5 ** np.arange(1, MAX_WIDTH + 1)


def get_utility_stats(request: Request) -> DraftUtilityStats:
    state = request.state
    state.draft_utility = state.draft_utility or DraftUtilityStats(request.temperature)
    return state.draft_utility


class SpeculationPolicy:
    """The decisions of one engine step. Each charges the draft passes that it commits to."""

    def __init__(self, draft_profile: LatencyProfile, cost_model: StepCostModel) -> None:
        self._draft_profile, self.cost_model = draft_profile, cost_model
        self.drafts: list[DraftBuilder] = []
        self._stats: list[DraftUtilityStats] = []
        self._fixed_depth = 0

    def select_drafts(self, pending_tokens: dict[DraftBuilder, int]) -> None:
        """Set `drafts` to those worth a first level after prefilling their `pending_tokens`."""
        fixed = [draft for draft in pending_tokens if draft.request.speculation.depth]
        gains = self._estimate_gains(pending_tokens)
        ranked = sorted((draft for draft in gains if draft not in fixed), key=lambda d: -gains[d])
        batch_sizes = range(len(fixed), len(pending_tokens) + 1)
        costs = [self._get_level_cost(size, 2) if size else 0.0 for size in batch_sizes]
        count = int((np.cumsum([0.0, *(gains[draft] for draft in ranked)]) - costs).argmax())
        dynamic = [d for d in ranked[:count] if get_utility_stats(d.request).should_run_drafter()]
        self.drafts = fixed + dynamic
        self._fixed_depth = max((draft.max_depth for draft in fixed), default=0)
        self._stats = [get_utility_stats(draft.request) for draft in self.drafts]
        if self.drafts:
            self._charge_cost(float(self._get_level_cost(len(self.drafts), 2)))

    def choose_width(self, level: int, probs: Tensor, supports_trees: bool) -> int:
        """Return how many nodes per request to expand, given [requests, beams, candidates] `probs`.

        Reading `probs` from a GPU would be a host sync, so there the level's EMA replaces them.
        """
        batch_size, cost_model, on_gpu = len(self.drafts), self.cost_model, not probs.is_cpu
        max_width = min(probs[0].numel(), max(1, MAX_LEVEL_TOKENS // batch_size))
        if on_gpu:
            top_probs = np.stack([stats.get_mean_probs(level) for stats in self._stats])
        else:
            top_probs = _get_top_probs(probs.numpy())
        top_probs = top_probs[:, : max_width if supports_trees else 1]
        # The other requests of a synchronized batch must reach this level too.
        top_probs = top_probs * top_probs.sum(1).mean() ** (cost_model.synchronized_count - 1)
        # The gain below a node is the drafter's recent one, unless another proposer has the tokens.
        children = GPU_CHILDREN if on_gpu else CPU_CHILDREN
        child_probs = np.array([stats.get_mean_probs(1)[:children].sum() for stats in self._stats])
        miss_probs = [(level < d.max_depth) * (1 - d.get_chain_prob(level)) for d in self.drafts]
        expansion_cost = NODES_PER_EXPANSION * cost_model.cost_per_node
        gains = (child_probs * miss_probs)[:, None] * top_probs - expansion_cost
        costs = self._get_level_cost(batch_size, np.arange(1, gains.shape[1] + 1), on_gpu)
        # A request that gains nothing from a level has none of its nodes verified.
        net_gains = np.maximum.accumulate(gains.cumsum(1).clip(min=0), axis=1).sum(0) - costs
        width = int(net_gains.argmax()) + 1
        if net_gains[width - 1] <= 0 and level >= self._fixed_depth:
            return 0
        if on_gpu:
            width = min(get_bucket_size(width), len(costs))  # The CUDA graph is the same.
        self._charge_cost(float(costs[width - 1]))
        return width

    def choose_chain_lengths(self, acceptance_rates: Sequence[float], max_length: int) -> list[int]:
        """Return the length of each linear draft, given its acceptance rate per token."""
        batch_size, cost_model, chosen = len(self.drafts), self.cost_model, []
        level_cost = float(self._get_level_cost(batch_size, 1))
        for draft, rate in zip(self.drafts, acceptance_rates, strict=True):
            lengths = np.arange(1, min(draft.max_depth, max_length) + 1)
            node_costs = [cost_model.get_node_cost(batch_size * n) for n in lengths.tolist()]
            costs = (np.array(node_costs) + lengths * level_cost) / batch_size
            gains = np.cumsum(rate ** (lengths * cost_model.synchronized_count)) - costs
            chosen.append(int(lengths[-1 if draft.request.speculation.depth else gains.argmax()]))
        self._charge_cost((max(chosen) - 1) * level_cost)
        return chosen

    def _estimate_gains(self, pending_tokens: dict[DraftBuilder, int]) -> dict[DraftBuilder, float]:
        cost_model, level_cost, gains = self.cost_model, self._get_level_cost(1, 2), {}
        margin = max(0.0, 1 - NODES_PER_EXPANSION * cost_model.cost_per_node)
        for draft, token_count in pending_tokens.items():
            value = (1 - draft.get_chain_prob(1)) * margin
            gains[draft] = DESCENDANT_GAIN * value * get_utility_stats(draft.request).prior_gain
            if token_count > 2:  # A prefill is amortized over the remaining engine steps.
                steps = max(1.0, draft.request.remaining_tokens / cost_model.mean_tokens_per_pass)
                gains[draft] -= float(self._get_level_cost(1, token_count) - level_cost) / steps
        return gains

    def _get_level_cost(
        self, batch_size: int, width: np.ndarray | int, overlapped: bool = False
    ) -> np.ndarray:
        """Return a draft pass's cost, without host overhead if it is `overlapped` with GPU work."""
        seconds = self._draft_profile(batch_size, width, min(self.cost_model.context_length, 1024))
        overhead = 0.0 if overlapped else batch_size * LEVEL_OVERHEAD
        return self.cost_model.tokens_per_second * (seconds + overhead)

    def _charge_cost(self, cost: float) -> None:
        self.cost_model.draft_cost += cost
        for stats in self._stats:
            stats.step_cost += cost / len(self._stats)


def update_utility_stats(results: Sequence[VerificationResult], cost_model: StepCostModel) -> None:
    """Credit the drafter, where it ran, with the accepted tokens that needed its nodes."""
    node_counts = [result.tree.sources.count(DraftSource.DRAFTER) for result in results]
    total, drafted = sum(len(result.tree) for result in results), sum(node_counts)
    cost = cost_model.get_node_cost(total) - cost_model.get_node_cost(total - drafted)
    for (request, tree, output_ids, _, gain), node_count in zip(results, node_counts, strict=True):
        if (stats := get_utility_stats(request)).step_cost:
            sources = [tree.sources[node] for node in tree.match_path(output_ids[: gain - 1])]
            first_drafted = [*sources, DraftSource.DRAFTER].index(DraftSource.DRAFTER)
            stats.update(len(sources) - first_drafted, node_count * (cost / max(1, drafted)))


def _get_top_probs(probs: np.ndarray) -> np.ndarray:
    """Return each request's largest `probs` in descending order, as [requests, MAX_WIDTH]."""
    padded = np.zeros((len(probs), MAX_WIDTH))
    top_probs = -np.sort(-probs.reshape(len(probs), -1))[:, :MAX_WIDTH]
    padded[:, : top_probs.shape[1]] = top_probs
    return padded
