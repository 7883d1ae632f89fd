"""Proposes the tokens that a request's grammar forces (jump-forward decoding)."""

from collections.abc import Sequence

from usd.core.draft_tree import DraftSource
from usd.core.request import Request
from usd.spec_decode.cost_model import StepCostModel
from usd.spec_decode.proposer import DraftBuilder, LinearProposal, VerificationResult


class GrammarProposer:
    def propose(self, drafts: Sequence[DraftBuilder], cost_model: StepCostModel) -> None:
        for draft in drafts:
            request, grammar = draft.request, draft.request.sampling.grammar
            if not grammar or request.speculation.method != "text":
                continue
            if ids := grammar.get_forced_tokens(request.token_ids)[: draft.max_depth]:
                draft.chains.append(LinearProposal(ids, [1.0] * len(ids), DraftSource.GRAMMAR))

    def observe(self, results: Sequence[VerificationResult], cost_model: StepCostModel) -> None:
        """Do nothing: forced tokens need no acceptance statistics."""

    def release(self, request: Request) -> None:
        """Do nothing: the request owns its grammar."""
