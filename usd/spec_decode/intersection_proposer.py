"""The `intersection` method (Timor et al., 2025): a linear draft of the tokens both models have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from usd.core.draft_tree import DraftTree
from usd.core.request import Request
from usd.sampling.rejection_sampler import (
    DRAFT_STREAM,
    DraftProbs,
    derive_step_key,
    get_stream_counter,
    sample_categorical,
)
from usd.spec_decode.cost_model import StepCostModel
from usd.spec_decode.draft_model.runner import DraftModel
from usd.spec_decode.policy import SpeculationPolicy, update_utility_stats
from usd.spec_decode.proposer import DraftBuilder, VerificationResult


class AcceptanceCounts(NamedTuple):
    accepted: float = 2.0
    verified: float = 3.0


@dataclass
class TokenIntersectionProposer:
    model: DraftModel

    def propose(self, drafts: Sequence[DraftBuilder], cost_model: StepCostModel) -> None:
        drafts = [draft for draft in drafts if draft.request.speculation.method == "intersection"]
        if policy := self.model.plan_step(drafts, cost_model):
            with self.model.lock:
                self._sample_chains(policy)

    def observe(self, results: Sequence[VerificationResult], cost_model: StepCostModel) -> None:
        if results := [r for r in results if r.request.speculation.method == "intersection"]:
            update_utility_stats(results, cost_model)
        for request, tree, output_ids, *_ in results:
            accepted, verified = request.state.acceptance_counts or AcceptanceCounts()
            accepted += len(tree.match_path(output_ids))
            verified += min(len(output_ids), len(tree))
            request.state.acceptance_counts = AcceptanceCounts(accepted, verified)

    def release(self, request: Request) -> None:
        self.model.runner.release(request)

    @torch.inference_mode()
    def _sample_chains(self, policy: SpeculationPolicy) -> None:
        """Give each of `policy.drafts` a chain, and the distributions that it was sampled from."""
        model, mapping = self.model, self.model.vocab_mapping
        requests = [draft.request for draft in policy.drafts]
        windows = [model.get_context(request).advance_window(request)[1] for request in requests]
        counts = [request.state.acceptance_counts or AcceptanceCounts() for request in requests]
        rates = [accepted / verified for accepted, verified in counts]
        # Lengths are chosen first: one that depended on the sampled tokens would bias the output.
        lengths = policy.choose_chain_lengths(rates, model.get_max_depth(windows))
        step_keys = [derive_step_key(request, len(request.token_ids)) for request in requests]
        keys = mapping.to_device(step_keys)[:, None]
        do_sample = mapping.to_device([request.sampling.do_sample for request in requests])
        logits = model.runner.run(requests, windows, [DraftTree()] * len(requests))
        target_ids, target_probs = [], []
        for level in range(max(lengths)):
            q = self._compute_probs(requests, logits[:, -1])
            counters = get_stream_counter(torch.full_like(keys, level), DRAFT_STREAM)
            draft_ids = torch.where(do_sample, sample_categorical(q, keys, counters), q.argmax(-1))
            target_ids.append(mapping.draft_to_target[draft_ids].masked_fill(q.sum(-1) == 0, -1))
            # A target token's probability is the sum over the draft ids that map to it.
            projected = q.new_zeros((len(requests), mapping.target_vocab_size))
            target_probs.append(projected.index_add_(1, mapping.draft_to_target.clamp(min=0), q))
            if level + 1 < max(lengths):
                parents = torch.full_like(keys, level - 1)
                logits = model.runner.expand_tree(draft_ids[:, None], parents)
        chains, probs = torch.stack(target_ids, 1), torch.stack(target_probs, 1)
        for row, (draft, ids) in enumerate(zip(policy.drafts, chains.tolist(), strict=True)):
            length = [*ids[: lengths[row]], -1].index(-1)
            draft.sampled_chain = DraftTree.from_chain(ids[:length])
            draft.draft_probs = DraftProbs(chains[row, :length], probs[row])

    def _compute_probs(self, requests: Sequence[Request], logits: Tensor) -> Tensor:
        """Return [requests, draft vocabulary]. A row without mapped mass is 0, ending its chain."""
        mask = self.model.vocab_mapping.unmapped_mask
        logits = logits.to(mask.device, torch.float32).masked_fill(mask, -torch.inf)
        rows = zip(requests, logits.split(1), strict=True)
        scores = torch.cat([request.sampling.transform(row) for request, row in rows])
        return scores.softmax(-1).nan_to_num_(0)
