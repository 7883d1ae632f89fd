"""A bias for the drafter's logits, from the target's distributions at rejected nodes.

The tokens that the target predicts after a rejected node tend to occur soon in the output anyway.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from usd.core.platform import copy_to_device
from usd.core.request import Request
from usd.spec_decode.draft_model.vocab_mapping import VocabMapping
from usd.spec_decode.proposer import VerificationResult

PROB_DECAY = 0.5  # Per engine step.
PROB_SCALE = 0.003  # Probabilities well below this have no effect.
BIAS_WEIGHT = 0.3


class RejectedNodeLogitBias:
    """Each operator is batched over the requests, since a GPU is idle during kernel launches."""

    def __init__(self, vocab_mapping: VocabMapping) -> None:
        self._first_target_id = vocab_mapping.first_target_id

    @torch.inference_mode()
    def update(self, results: Sequence[VerificationResult]) -> None:
        logit_rows, request_indices, root_row = [], [], 0
        for index, (_, tree, output_ids, logits, _) in enumerate(results):
            rejected = sorted(set(range(len(tree))) - set(tree.match_path(output_ids)))
            logit_rows += [root_row + 1 + node for node in rejected]
            request_indices += [index] * len(rejected)
            root_row += len(logits)
        logits = torch.cat([result.logits for result in results])
        rows, indices = copy_to_device([logit_rows, request_indices], logits.device, torch.long)
        probs = logits[rows].softmax(-1, dtype=torch.float32).nan_to_num_(0)
        # A matrix product, since `index_add` is nondeterministic on a GPU.
        one_hot = indices == torch.arange(len(results), device=logits.device)[:, None]
        totals = (one_hot.float() @ probs).to(self._first_target_id.device)
        target_ids = self._first_target_id.clamp(0, totals.shape[1] - 1)
        for result, step_sums in zip(results, totals.index_select(1, target_ids), strict=True):
            prob_sums = self._get_prob_sums(result.request)
            torch.add(step_sums, prob_sums, alpha=PROB_DECAY, out=prob_sums)

    def compute_bias(self, requests: Sequence[Request]) -> Tensor:
        """Return [requests, draft vocabulary], to add to the drafter's logits at every node."""
        prob_sums = torch.stack([self._get_prob_sums(request) for request in requests])
        return prob_sums.div_(PROB_SCALE).log1p_().mul_(BIAS_WEIGHT)

    def _get_prob_sums(self, request: Request) -> Tensor:
        if (state := request.state).draft_logit_bias is None:
            state.draft_logit_bias = torch.zeros_like(self._first_target_id, dtype=torch.float32)
        return state.draft_logit_bias
