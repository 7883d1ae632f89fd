"""The `text` method: a draft model predicts the target's sample, in its own vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from usd.core.draft_tree import ROOT, DraftSource, DraftTree
from usd.core.request import Request
from usd.core.rng import sample_gumbel
from usd.kernels.cpu.topk import topk
from usd.spec_decode.cost_model import StepCostModel, get_throughput
from usd.spec_decode.draft_model.acceptance_estimator import AcceptanceEstimator, estimate_probs
from usd.spec_decode.draft_model.candidates import DraftCandidates
from usd.spec_decode.draft_model.logit_bias import RejectedNodeLogitBias
from usd.spec_decode.draft_model.runner import DraftModel
from usd.spec_decode.policy import SpeculationPolicy, get_utility_stats, update_utility_stats
from usd.spec_decode.proposer import DraftBuilder, VerificationResult

CANDIDATE_COUNT = 20  # Per expanded node.
MIN_LOGPROB = -30.0  # Of a suppressed token. Finite, so that it can be weighted.


class _Prefill(NamedTuple):
    logits: Tensor  # [requests, 1 + nodes, vocabulary], with one node if there are completions.
    last_ids: list[int]  # In that case, each context's last token,
    completions: list[np.ndarray]  # and the longer tokens that may replace it.


@dataclass
class DraftModelState:
    estimator: AcceptanceEstimator = field(default_factory=AcceptanceEstimator)
    candidates: DraftCandidates | None = None  # Of the last draft, to update `estimator` with.


def _get_state(request: Request) -> DraftModelState:
    request.state.draft_model = request.state.draft_model or DraftModelState()
    return request.state.draft_model


class DraftModelProposer:
    def __init__(self, model: DraftModel) -> None:
        self._model, self._runner, self._mapping = model, model.runner, model.vocab_mapping
        self._logit_bias = RejectedNodeLogitBias(model.vocab_mapping)

    def propose(self, drafts: Sequence[DraftBuilder], cost_model: StepCostModel) -> None:
        drafts = [draft for draft in drafts if draft.request.speculation.method == "text"]
        if policy := self._model.plan_step(drafts, cost_model):
            with self._model.lock:
                self._add_candidates(policy)

    def observe(self, results: Sequence[VerificationResult], cost_model: StepCostModel) -> None:
        if results := [result for result in results if result.request.speculation.method == "text"]:
            update_utility_stats(results, cost_model)
        if drafted := [r for r in results if any(DraftSource.DRAFTER in s for s in r.tree.sources)]:
            self._logit_bias.update(drafted)

    def release(self, request: Request) -> None:
        self._runner.release(request)

    @torch.inference_mode()
    def _add_candidates(self, policy: SpeculationPolicy) -> None:
        """Run a beam search for `policy.drafts`, and add its paths to their candidate trees."""
        requests = [draft.request for draft in policy.drafts]
        contexts = [self._model.get_context(req).advance_window(req) for req in requests]
        windows = [window for _, window in contexts]
        prefill = self._run_prefill(requests, windows)  # First: a GPU overlaps it with the updates.
        for state, (offset, window) in zip(map(_get_state, requests), contexts, strict=True):
            if state.candidates:
                state.candidates.update_estimator(state.estimator, offset, window)
        depth = max(draft.max_depth for draft in policy.drafts)
        levels = self._grow_tree(policy, prefill, min(depth, self._model.get_max_depth(windows)))
        packed = torch.cat(levels, 2).cpu().numpy()  # The only host sync.
        tokens, is_completion, logprobs, noise, path_probs, beam_parents = packed
        level_ends = np.cumsum([level.shape[2] for level in levels[:-1]], dtype=int)
        for row, (request, (offset, window)) in enumerate(zip(requests, contexts, strict=True)):
            get_utility_stats(request).record_level_probs(np.split(path_probs[row], level_ends))
            candidates = _get_state(request).candidates = DraftCandidates(
                beam_parents=beam_parents[row, :, 0].astype(int).tolist(),
                tokens=tokens[row].astype(int),
                is_completion=is_completion[row] > 0,
                logprobs=logprobs[row],
                noise=noise[row],
                path_probs=path_probs[row],
                context_length=offset + len(window),
                last_token=window[-1],
            )
            count = 2 * get_throughput(request).node_count + 8
            selected = candidates.select_indices(count, policy.cost_model.min_acceptance_prob)
            candidates.add_to_tree(policy.drafts[row].candidate_tree, selected, self._mapping)

    def _run_prefill(self, requests: Sequence[Request], windows: list[list[int]]) -> _Prefill:
        """Run the drafter on `windows`. If the target may have stopped inside a draft token, each
        last token becomes a node, so that its completions can compete with it (token healing)."""
        completions = [self._mapping.find_completions(window[-1]) for window in windows]
        can_branch = self._runner.supports_trees and min(map(len, windows)) > 1
        if not (can_branch and any(map(len, completions))):
            trees = [DraftTree()] * len(requests)
            return _Prefill(self._runner.run(requests, windows, trees), [], [])
        trees = [DraftTree.from_chain(window[-1:]) for window in windows]
        logits = self._runner.run(requests, [window[:-1] for window in windows], trees)
        # A drafter may embed ids that it has no logits for. Those have no completions.
        last_ids = [min(window[-1], logits.shape[-1] - 1) for window in windows]
        return _Prefill(logits, last_ids, completions)

    def _grow_tree(self, policy: SpeculationPolicy, prefill: _Prefill, depth: int) -> list[Tensor]:
        """Return each level's arrays of `DraftCandidates`, as [6, requests, beams, candidates].

        No host sync occurs. `positions` and `lengths` count target tokens, as its noise does.
        """
        requests, mapping = [draft.request for draft in policy.drafts], self._mapping
        bias = self._logit_bias.compute_bias(requests)[:, None]
        bias.masked_fill_(mapping.untranslatable_mask, -torch.inf)
        host_weights = [_get_state(request).estimator.weights for request in requests]
        weights = mapping.to_device(np.array(host_weights, np.float32))
        temperatures = mapping.to_device([float(r.temperature) for r in requests])[:, None, None]
        keys = mapping.to_device([request.rng_key for request in requests])[:, None, None]
        positions = mapping.to_device([len(req.token_ids) for req in requests])[:, None, None]
        logprobs, tokens, is_completion = self._select_first_level(requests, prefill, bias)
        lengths, node_count = mapping.target_token_count[tokens], prefill.logits.shape[1] - 1
        if node_count:  # The target has already generated the start of a completion.
            last_lengths = mapping.target_token_count[mapping.to_device(prefill.last_ids)]
            lengths = lengths - is_completion * last_lengths[:, None, None]
        parents = torch.where(is_completion, ROOT, node_count - 1)
        beam_probs = torch.ones_like(positions, dtype=torch.float32)
        beam_parents, levels, candidate_count = torch.full_like(positions, ROOT), [], 0
        for level in range(1, depth + 1):
            noise = torch.zeros_like(logprobs)
            if any(request.temperature for request in requests):
                noise = sample_gumbel(keys, positions, mapping.first_target_id[tokens])
                # The suffix that a completion adds has no known target id, so it gets the mean.
                noise = temperatures * noise.masked_fill_(is_completion, np.euler_gamma)
            probs = beam_probs * estimate_probs(weights, logprobs, noise)
            probs.masked_fill_(mapping.untranslatable_mask[tokens], 0)
            arrays = (tokens, is_completion, logprobs, noise, probs, beam_parents.expand_as(tokens))
            levels.append(torch.stack([array.float() for array in arrays]))  # Ids are below 2**24.
            width = level < depth and policy.choose_width(level, probs, self._runner.supports_trees)
            if not width:
                break
            top_probs, top_indices = probs.flatten(1).topk(width)
            tokens, parents, positions = (
                array.expand_as(probs).flatten(1).gather(1, top_indices)
                for array in (tokens, parents, positions + lengths)
            )
            logits = self._runner.expand_tree(tokens, parents).to(mapping.device)
            logprobs, tokens = self._select_top_k((bias + logits).log_softmax(-1))
            lengths = mapping.target_token_count[tokens]
            is_completion = torch.zeros_like(tokens, dtype=torch.bool)
            parents = torch.arange(node_count, node_count + width, device=tokens.device)[:, None]
            beam_parents = (top_indices + candidate_count)[..., None]
            beam_probs, positions = top_probs[..., None], positions[..., None]
            node_count, candidate_count = node_count + width, candidate_count + probs[0].numel()
        return levels

    def _select_first_level(
        self, requests: Sequence[Request], prefill: _Prefill, bias: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first candidates' log-probabilities, their ids, and which are completions."""
        mapping, logits = self._mapping, prefill.logits.to(self._mapping.device)
        for row, request in enumerate(requests):
            if suppressed_ids := mapping.find_suppressed_ids(request.token_ids[-1]):
                logits[row, -1].index_fill_(0, mapping.to_device(suppressed_ids), -torch.inf)
        scores = (bias + logits).log_softmax(-1)
        if not prefill.completions:
            logprobs, tokens = self._select_top_k(scores)
            return logprobs, tokens, torch.zeros_like(tokens, dtype=torch.bool)
        (last_scores, next_scores), vocab_size = scores.unbind(1), scores.shape[-1]
        # Probability is renormalized over each context's last token and its completions.
        groups = map(np.append, prefill.completions, prefill.last_ids)
        flat_ids = np.concatenate([row * vocab_size + ids for row, ids in enumerate(groups)])
        indices, last_ids = mapping.to_device(flat_ids), mapping.to_device(prefill.last_ids)
        group_scores = torch.full_like(last_scores, -torch.inf)
        group_scores.view(-1)[indices] = last_scores.flatten()[indices].clamp_(min=MIN_LOGPROB)
        group_scores = group_scores.log_softmax(-1)
        next_scores = next_scores + group_scores.gather(1, last_ids[:, None])
        group_scores.scatter_(1, last_ids[:, None], -torch.inf)  # Leaves the completions.
        logprobs, columns = self._select_top_k(torch.cat([next_scores, group_scores], 1)[:, None])
        return logprobs, columns % vocab_size, columns >= vocab_size

    def _select_top_k(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, tokens = topk(scores, min(CANDIDATE_COUNT, len(self._mapping.first_target_id)))
        return logprobs.nan_to_num(MIN_LOGPROB).clamp(min=MIN_LOGPROB), tokens
