"""One engine step: schedule, propose, run one forward pass of the target, verify, commit.

Plain decoding is a step with empty trees, and a linear draft is a tree of width one.
"""

from usd.core.draft_tree import MAX_DEPTH, DraftTree
from usd.core.request import Request
from usd.engine.scheduler import Scheduler
from usd.sampling.batched_verification import verify_batch
from usd.sampling.tree_verification import has_invalid_logits, verify_trees
from usd.sampling.verifiers import TargetLogits
from usd.spec_decode.candidate_tree import build_draft_tree
from usd.spec_decode.cost_model import StepCostModel
from usd.spec_decode.proposer import DraftBuilder, VerificationResult


def run_step(scheduler: Scheduler) -> None:
    target, executor = scheduler.models.target, scheduler.executor
    with target.step_context():
        if (depth_limits := scheduler.schedule()) is None:
            return
        drafts = [_create_draft(request, limit) for request, limit in depth_limits.items()]
        is_speculative = any(draft.max_depth for draft in drafts)
        costs = scheduler.create_cost_model(list(depth_limits)) if is_speculative else None
        trees = _propose_trees(scheduler, drafts, costs) if costs else [DraftTree()] * len(drafts)
        groups = executor.execute_model(dict(zip(depth_limits, trees, strict=True)))
        outputs = _verify_groups(scheduler, groups, drafts)
        gains = executor.commit_tokens({row.request: len(token_ids) for row, token_ids in outputs})
        if costs and target.process_group.is_main_process:
            results = [
                VerificationResult(row.request, row.tree, token_ids, row.logits, gains[row.request])
                for row, token_ids in outputs
            ]
            for proposer in scheduler.models.proposers:
                proposer.observe(results, costs)
            costs.update_throughput({row.request: (len(row.tree), row.gain) for row in results})


def _create_draft(request: Request, depth_limit: int) -> DraftBuilder:
    is_plain = request.speculation.method == "plain" or request.isolation == "unbatched_plain"
    if is_plain or not request.output_length:  # A draft during prefill would delay the first token.
        return DraftBuilder(request, 0)
    depth = min(depth_limit, request.speculation.depth or MAX_DEPTH, request.remaining_tokens - 1)
    return DraftBuilder(request, depth)


def _propose_trees(
    scheduler: Scheduler, drafts: list[DraftBuilder], costs: StepCostModel
) -> list[DraftTree]:
    """Return the tree for each of `drafts`. Under tensor parallelism, only rank 0 proposes."""
    process_group, trees = scheduler.models.target.process_group, []
    if process_group.is_main_process:
        for proposer in scheduler.models.proposers:
            proposer.propose([draft for draft in drafts if draft.max_depth], costs)
        ranked = {draft: draft.rank_nodes(scheduler.supports_trees) for draft in drafts}
        probs = [[node.acceptance_prob for node in nodes] for nodes in ranked.values()]
        min_counts = [draft.count_required_nodes(nodes) for draft, nodes in ranked.items()]
        requests = [draft.request for draft in drafts]
        counts = scheduler.allocate_draft_tokens(requests, probs, min_counts, costs)
        for draft, count in zip(drafts, counts, strict=True):
            trees.append(draft.sampled_chain or build_draft_tree(ranked[draft][:count]))
    return process_group.broadcast_object(trees)


def _verify_groups(
    scheduler: Scheduler, groups: list[list[TargetLogits]], drafts: list[DraftBuilder]
) -> list[tuple[TargetLogits, list[int]]]:
    """Return each row that generated tokens, with their ids. A processor's error fails its group.

    NaN logits may come from another request or a rejected draft, so the request is first retried.
    """
    target, outputs = scheduler.models.target, []
    probs = {draft.request: draft.draft_probs for draft in drafts}
    groups = [[row._replace(draft_probs=probs.get(row.request)) for row in rows] for rows in groups]
    verified_ids = {}
    if target.device.type != "cpu" and not scheduler.score_history.is_enabled:
        verified_ids = verify_batch([row for rows in groups for row in rows], target.process_group)
    for rows in groups:
        running = [row for row in rows if not row.request.is_finished]
        retryable = [row for row in running if row.request.isolation != "unbatched_plain"]
        if any(has_invalid_logits(row, verified_ids) for row in retryable):
            for row in running:
                row.request.isolation = "unbatched_plain"
            continue
        try:
            steps = verify_trees(rows, target.process_group, scheduler.score_history, verified_ids)
            for row, step in zip(rows, steps, strict=True):
                if step.tokens:
                    row.request.isolation = None
                    row.request.on_output(step)
                    outputs.append((row, step.tokens))
        except BaseException as error:
            # An interrupt is for the thread that runs the step, not for the request's consumer.
            message = f"{type(error).__name__} interrupted the sampling of this request."
            cause = error if isinstance(error, Exception) else RuntimeError(message)
            for row in rows:
                row.request.error = None if row.request.is_released else cause
            if cause is not error:
                raise
    return outputs
