"""Selection of the scheduler and the model runner for a batch of requests."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import MaxTimeCriteria

from usd.api.generate_arguments import GenerateArguments, check_token_ids
from usd.core.request import Request
from usd.engine.continuous_scheduler import ContinuousBatchScheduler
from usd.engine.scheduler import Scheduler, SpecDecodeModels
from usd.engine.static_batch import PagedRunnerAdapter, StaticBatch
from usd.engine.static_scheduler import StaticBatchScheduler
from usd.engine.synchronized_scheduler import SynchronizedBatchScheduler
from usd.models.length_limits import UNLIMITED
from usd.models.signatures import get_cache_keyword
from usd.sampling.tree_verification import ScoreHistory
from usd.worker.model_worker import ModelWorker


def create_scheduler(
    models: SpecDecodeModels,
    arguments: GenerateArguments,
    requests: Sequence[Request],
    synchronized: bool,
    cache_tokens: int | None,
) -> Scheduler:
    """Return the scheduler for `requests`, whose batch `generate` has prepared as `arguments`."""
    target, config = models.target, arguments.config
    if target.process_group.world_size > 1 and MaxTimeCriteria in map(type, arguments.criteria):
        raise ValueError("max_time can't stop a tensor-parallel target: the ranks' clocks differ.")
    synchronized = arguments.returns_cache or (synchronized and len(requests) > 1)
    if can_use_trees(target, arguments, requests):
        for request in requests:
            check_token_ids(request.token_ids, target.id_count)
        runner = target.runners.get_paged_runner(cache_tokens)
        if not synchronized:
            return ContinuousBatchScheduler(models, requests, runner)
        adapter = PagedRunnerAdapter(runner, requests, target)
        batch = StaticBatch(models, requests, adapter, arguments.input_ids.shape[1])
    else:
        batch = _create_hf_cache_batch(models, arguments, requests)
    if not synchronized:
        return StaticBatchScheduler(batch)
    scores = () if config.return_dict_in_generate and config.output_scores else None
    logits = () if config.return_dict_in_generate and config.output_logits else None
    return SynchronizedBatchScheduler(batch, ScoreHistory(scores, logits))


def can_use_trees(
    target: ModelWorker, arguments: GenerateArguments, requests: Sequence[Request]
) -> bool:
    is_padded = any(request.padding_length for request in requests)
    return (
        target.capabilities.supports_trees(max(request.max_length for request in requests))
        and arguments.is_plain_text
        and (not arguments.returns_cache or target.capabilities.can_fill_cache(arguments.cache))
        # A packed batch has no padding, so it can't reproduce a model that depends on padding.
        and (not is_padded or target.capabilities.has_independent_rows(padded=True))
    )


def has_row_interference(target: ModelWorker, requests: Sequence[Request]) -> bool:
    """Return True if static batching would mix rows or padding, or pad a row past a limit."""
    limits, lengths = target.limits, {request.prompt_length for request in requests}
    context_limit = UNLIMITED if limits.extrapolates else limits.get_max_new_tokens(0)
    width = max(lengths) + max(request.max_new_tokens for request in requests)
    is_padded = len(lengths) > 1
    exceeds_limit = is_padded and width > min(limits.max_cacheable_length, context_limit)
    return exceeds_limit or not target.capabilities.has_independent_rows(is_padded)


def _create_hf_cache_batch(
    models: SpecDecodeModels, arguments: GenerateArguments, requests: Sequence[Request]
) -> StaticBatch:
    runners, model_kwargs = models.target.runners, dict(arguments.model_kwargs)
    if not arguments.returns_cache:  # Then any cache class works. A dynamic one rolls back best.
        model_kwargs.pop(get_cache_keyword(arguments.model), None)
    # RWKV mixes its rows, but only in forward passes of one token.
    can_draft = len(requests) == 1 or models.target.capabilities.has_independent_rows(padded=False)
    lengths = [request.prompt_length for request in requests]
    runner = runners.create_hf_runner(
        model_kwargs, arguments.input_ids.tolist(), lengths, arguments.cached_length, can_draft
    )
    batch = StaticBatch(models, requests, runner, arguments.input_ids.shape[1])
    request = requests[0]
    is_single_sequence = len(requests) == 1 and not request.padding_length
    is_cacheable = is_single_sequence and arguments.is_plain_text and not arguments.returns_cache
    salt, runner.cache_tags = request.cache_salt, request.cache_tags

    def save_cache() -> None:
        runner.cache_tags = request.get_final_cache_tags()
        runners.save_prefix_cache(runner, salt)

    if is_cacheable and runners.restore_prefix_cache(runner, request.max_length, salt):
        return replace(batch, save_cache=save_cache, prefill_chunk=runner.prefill_chunk)
    return batch
