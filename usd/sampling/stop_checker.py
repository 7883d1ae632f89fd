"""Stop conditions: EOS tokens, stop strings, transformers' stopping criteria and the length."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import MaxTimeCriteria

from usd.core.request import CPU, Request
from usd.core.step_output import FinishReason
from usd.sampling.logits_processors import build_input_ids, is_row_independent


def update_finish_reasons(requests: Sequence[Request], scores: Any) -> None:
    """Set `finish_reason` of the `requests` that their last token ends. They share criteria."""
    reasons: list[FinishReason | None] = [None] * len(requests)
    for criterion in requests[0].stopping.criteria:
        # Stop strings are matched on the host, which avoids a host sync per token.
        ids = build_input_ids(requests, CPU if is_row_independent([criterion]) else None)
        reason: FinishReason = "timeout" if type(criterion) is MaxTimeCriteria else "stop"
        stops = torch.as_tensor(criterion(ids, scores)).expand(len(requests)).tolist()
        reasons = [r or (reason if stop else None) for r, stop in zip(reasons, stops, strict=True)]
    for request, criteria_reason in zip(requests, reasons, strict=True):
        request.finish_reason = request.finish_reason or _get_reason(request, criteria_reason)


def _get_reason(request: Request, criteria_reason: FinishReason | None) -> FinishReason | None:
    params = request.stopping
    if request.token_ids[-1] in params.eos_ids:
        return "eos"
    if params.stop_strings and params.stop_strings(request.token_ids, request.prompt_length):
        return "stop"
    return criteria_reason or ("length" if request.remaining_tokens <= 0 else None)
