"""`usd.generate`, the replacement for transformers' `model.generate`."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from usd.api import generate_arguments
from usd.api.generate_arguments import GenerateArguments, make_custom_generate
from usd.api.proposer_factory import ProposerFactory, check_model
from usd.api.scheduler_factory import can_use_trees, create_scheduler
from usd.core.request import Method, Request, SpeculativeParams
from usd.core.rng import derive_key
from usd.core.seeds import Seed, derive_row_seeds, draw_seed
from usd.engine.engine import Engine, submit_scoped
from usd.engine.scheduler import Scheduler
from usd.engine.synchronized_scheduler import SynchronizedBatchScheduler
from usd.tokenization.stop_strings import add_stop_criterion, resolve_stop_strings
from usd.worker.layer_replacement import CompilationConfig
from usd.worker.model_worker import ModelWorker


@dataclass(frozen=True)
class CallOptions:
    """The options of one `generate` call that are not in its `GenerateArguments`."""

    speculation: SpeculativeParams
    seed: Seed
    streamer: Any  # It has already received the prompt.
    segment_index: int = 0  # Whisper decodes each audio segment in a separate call.


def generate(
    model: Any,
    *args: Any,
    assistant_model: Any = None,
    tokenizer: Any = None,
    assistant_tokenizer: Any = None,
    streamer: Any = None,
    seed: Seed = None,
    method: Method = "text",
    num_assistant_tokens: int | None = None,
    compile: bool = False,
    graphs: bool = True,
    **options: Any,
) -> Any:
    """Return what `model.generate` would, with drafts from `assistant_model` and n-gram lookup.

    Without `assistant_tokenizer`, both models are assumed to have the same vocabulary. `seed` is
    one integer, or one for each row. `num_assistant_tokens` fixes the draft depth.
    """
    check_model(model, "target")
    compilation_config = CompilationConfig(compile, graphs)
    factory = ProposerFactory(tokenizer, assistant_model, assistant_tokenizer, compilation_config)
    if num_assistant_tokens is None and method != "plain":
        draft_config = getattr(assistant_model, "generation_config", None)
        num_assistant_tokens = _get_configured("num_assistant_tokens", options, draft_config)
    speculation, segments = SpeculativeParams(method, num_assistant_tokens), itertools.count()

    def decode_segment(arguments: GenerateArguments) -> Any:
        if streamer is not None:
            streamer.put(arguments.input_ids.cpu())
        call_options = CallOptions(speculation, seed, streamer, segment_index=next(segments))
        with closing_streamer(streamer):
            return run_generation(factory, Engine(), arguments, call_options)

    options = prepare_generate_options(model, tokenizer, options)
    return model.generate(*args, custom_generate=make_custom_generate(decode_segment), **options)


def prepare_generate_options(model: Any, tokenizer: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Reject or replace the `options` that `generate` would act on before `custom_generate`."""
    for name in ("custom_generate", "synced_gpus", "token_healing"):
        if options.get(name):
            raise ValueError(f"{name} is unsupported: usd runs its own decoding loop.")
    generate_arguments.check_cache_implementation(options.get("cache_implementation"))
    options = {name: value for name, value in options.items() if name != "custom_generate"}
    default = _get_configured("stop_strings", options, model.generation_config)
    if (value := options.get("stop_strings", default)) is not None:
        stop_strings = resolve_stop_strings(value)
        criteria = add_stop_criterion(options.get("stopping_criteria"), tokenizer, stop_strings)
        options |= {"stop_strings": None, "stopping_criteria": criteria}
    return options


def _get_configured(name: str, options: dict[str, Any], fallback_config: Any) -> Any:
    value = getattr(options.get("generation_config"), name, None)
    return getattr(fallback_config, name, None) if value is None else value


@contextmanager
def closing_streamer(streamer: Any) -> Iterator[None]:
    """End `streamer` on exit, even after an error, or else its consumer would block forever."""
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()


def run_generation(
    factory: ProposerFactory, engine: Engine, arguments: GenerateArguments, options: CallOptions
) -> Any:
    """Decode the batch in `arguments`, and return what `generate` would."""
    models = factory.get_models(arguments.model, options.speculation.method)
    requests = list(_create_requests(arguments, options, models.target))
    synchronized, streamer = not arguments.is_row_independent, options.streamer
    shares_columns = synchronized or arguments.returns_cache
    if shares_columns or not can_use_trees(models.target, arguments, requests):
        # As in `generate`, all rows of a padded batch end when one of them fills the context.
        max_new_tokens = min(request.max_new_tokens for request in requests)
        for request in requests:
            request.max_new_tokens = max_new_tokens
    scheduler = create_scheduler(models, arguments, requests, synchronized, factory.cache_tokens)
    end, pad_id = 0, arguments.pad_id or 0  # `end` columns of the output have been streamed.

    def is_ready() -> bool:
        return _is_done(requests) or bool(streamer and _count_columns(requests) > end)

    with submit_scoped(engine, scheduler):
        while end < _count_columns(requests) or not _is_done(requests):
            engine.run_until(is_ready)
            if error := next(filter(None, (request.error for request in requests)), None):
                raise error
            start, end = end, _count_columns(requests)
            for column in _get_columns(requests, start, end, pad_id).T if streamer else ():
                streamer.put(column)
    requested_count = arguments.max_new_tokens
    if any(r.finish_reason == "length" and r.max_new_tokens < requested_count for r in requests):
        warnings.warn("The output ends early: the target's context is full.", stacklevel=1)
    output_ids = _get_columns(requests, 0, end, pad_id).to(arguments.input_ids.device)
    return _build_output(arguments, scheduler, torch.cat([arguments.input_ids, output_ids], dim=1))


def _create_requests(
    arguments: GenerateArguments, options: CallOptions, target: ModelWorker
) -> Iterator[Request]:
    config, limits, row_count = arguments.config, target.limits, len(arguments.input_ids)
    seed = draw_seed(config.do_sample) if options.seed is None else options.seed
    seed = target.process_group.broadcast_object(seed)
    for row, row_seed in enumerate(derive_row_seeds(seed, row_count, config.num_return_sequences)):
        token_ids, max_new_tokens = arguments.get_prompt_ids(row, limits), arguments.max_new_tokens
        if not limits.extrapolates:
            max_new_tokens = min(max_new_tokens, limits.get_max_new_tokens(len(token_ids)))
        yield Request(
            index=row,
            padded_prompt_ids=arguments.input_ids[row].tolist(),
            token_ids=token_ids,
            rng_key=derive_key(row_seed, options.segment_index),
            max_new_tokens=max_new_tokens,
            sampling=arguments.create_sampling_params(row),
            stopping=arguments.stop_params,
            speculation=options.speculation,
            metadata=arguments.create_metadata(row),
        )


def _build_output(arguments: GenerateArguments, scheduler: Scheduler, ids: torch.Tensor) -> Any:
    config, cache = arguments.config, None
    needs_cache = arguments.returns_cache and (config.use_cache or arguments.has_caller_cache)
    if needs_cache and isinstance(scheduler, SynchronizedBatchScheduler):
        cache = scheduler.fill_cache(arguments.cache)
    if not config.return_dict_in_generate:
        return ids
    has_encoder, history = arguments.model.config.is_encoder_decoder, scheduler.score_history
    output_class = GenerateEncoderDecoderOutput if has_encoder else GenerateDecoderOnlyOutput
    cache_name = "cache" if "cache" in output_class.__dataclass_fields__ else "past_key_values"
    cache_field = {cache_name: cache if config.use_cache else None}
    return output_class(ids, history.scores, history.logits, **cache_field)


def _is_done(requests: Sequence[Request]) -> bool:
    return all(r.is_released for r in requests) or any(r.error for r in requests)


def _count_columns(requests: Sequence[Request]) -> int:
    """Return the number of output positions at which every row has a token or padding."""
    lengths = [request.output_length for request in requests if not request.is_released]
    return min(lengths) if lengths else max(request.output_length for request in requests)


def _get_columns(requests: Sequence[Request], start: int, end: int, pad_id: int) -> torch.Tensor:
    padding = [pad_id] * (end - start)
    rows = [(r.token_ids[r.prompt_length + start :] + padding)[: end - start] for r in requests]
    return torch.tensor(rows, dtype=torch.long)
