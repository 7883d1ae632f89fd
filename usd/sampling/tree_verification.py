"""Verification on the host: follow each draft tree while it contains the target's next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from usd.core.draft_tree import ROOT
from usd.core.platform import copy_to_device
from usd.core.process_group import ProcessGroup
from usd.core.request import Request
from usd.core.sampling_transform import SamplingTransform
from usd.core.step_output import StepOutput, TokenLogprobs
from usd.sampling.logits_processors import apply_processors, build_penalty_mask
from usd.sampling.sampler import INVALID_TOKEN
from usd.sampling.stop_checker import update_finish_reasons
from usd.sampling.verifiers import SamplePosition, TargetLogits, get_verifier


@dataclass
class ScoreHistory:
    """One [rows, vocabulary] tensor per output position. A field is None unless requested."""

    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None

    @property
    def is_enabled(self) -> bool:
        return self.scores is not None or self.logits is not None


def verify_trees(
    group: Sequence[TargetLogits],
    process_group: ProcessGroup,
    score_history: ScoreHistory,
    verified_ids: dict[Request, list[int]],
) -> list[StepOutput]:
    """Append tokens to all requests of `group`, finished ones too, until one leaves its tree.

    `group` is one request or a synchronized batch. `verified_ids` is the result of `verify_batch`.
    """
    requests, nodes, depth = [row.request for row in group], [ROOT] * len(group), 0
    output_ids: list[list[int]] = [[] for _ in group]
    while len(nodes) == len(group) and not all(request.is_finished for request in requests):
        if requests[0] in verified_ids:
            tokens = [verified_ids[request][depth] for request in requests]
        else:
            logits = torch.stack([row.logits[1 + n] for row, n in zip(group, nodes, strict=True)])
            tokens = _select_tokens(group, depth, logits, process_group, score_history)
        for request, token, ids in zip(requests, tokens, output_ids, strict=True):
            _append_token(request, token)
            ids += [] if request.is_finished else [token]
        update_finish_reasons(requests, score_history.scores)
        parents = zip(group, nodes, strict=True)
        children = [row.tree.get_child(node, row.request.token_ids[-1]) for row, node in parents]
        nodes, depth = [child for child in children if child is not None], depth + 1
    return [
        StepOutput(row.request.index, row.tree, ids, _compute_logprobs(row, ids))
        for row, ids in zip(group, output_ids, strict=True)
    ]


def has_invalid_logits(row: TargetLogits, verified_ids: dict[Request, list[int]]) -> bool:
    """Return whether `verify_trees` may reach NaN logits, without calling a logits processor."""
    if (tokens := verified_ids.get(row.request)) is not None:
        return tokens[len(row.tree.match_path(tokens))] == INVALID_TOKEN
    return bool(row.logits[:, 0].isnan().any())  # A NaN hidden state makes a whole row NaN.


def _select_tokens(
    group: Sequence[TargetLogits],
    depth: int,
    logits: Tensor,
    process_group: ProcessGroup,
    history: ScoreHistory,
) -> list[int]:
    """Return the next tokens. Processors run once per token, in order, so they may keep state."""
    requests, params = [row.request for row in group], group[0].request.sampling
    logits = logits.to(params.device, torch.float32)
    if history.logits is not None:
        history.logits += (logits.clone(),)
    scores = apply_processors(requests, logits)
    transform, mask = params.transform, build_penalty_mask(requests, scores)
    if history.scores is not None:
        scores, transform, mask = transform(scores, mask), SamplingTransform(), None
        history.scores += (scores,)
    positions = [SamplePosition(row, depth, len(row.request.token_ids), transform) for row in group]
    return get_verifier(requests[0], process_group).select_tokens(positions, scores, mask).tolist()


def _append_token(request: Request, token: int) -> None:
    if request.is_finished and request.stopping.pad_token_id is not None:
        token = request.stopping.pad_token_id
    if token == INVALID_TOKEN:
        error = ValueError(
            f"No token can be chosen at position {len(request.token_ids)}: the target's scores "
            "contain NaN or infinity, or the logits processors masked every token."
        )
        error.add_note(f"The error is in row {request.index} of this call.")
        raise error
    request.token_ids.append(token)


def _compute_logprobs(row: TargetLogits, tokens: list[int]) -> list[TokenLogprobs] | None:
    if (count := row.request.sampling.logprobs) is None or not tokens:
        return None
    path_rows = [0, *(1 + node for node in row.tree.match_path(tokens[:-1]))]
    indices, token_ids = copy_to_device([path_rows, tokens], row.logits.device)
    logprobs = row.logits[indices].float().log_softmax(-1)
    values, ids = logprobs.topk(min(count, logprobs.shape[-1]))
    # One host sync. Ids are below 2**24, so float32 holds them exactly.
    packed = torch.cat([logprobs.gather(1, token_ids[:, None]), values, ids.float()], 1).cpu()
    selected, values, ids = packed.split([1, values.shape[1], values.shape[1]], 1)
    pairs = zip(ids.long().tolist(), values.tolist(), strict=True)
    top_logprobs = [list(zip(*pair, strict=True)) for pair in pairs]
    return list(map(TokenLogprobs, tokens, selected[:, 0].tolist(), top_logprobs))
