"""Validates and tokenizes prompts, and builds their requests and schedulers."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from usd.api import prompt_encoding
from usd.api.generate_arguments import GenerateArguments, make_custom_generate
from usd.api.hf_generate import prepare_generate_options
from usd.api.options import get_generate_options
from usd.api.prompt_encoding import Prompt, TokenizedPrompt, encode_prediction, encode_prompt
from usd.api.proposer_factory import ProposerFactory
from usd.api.scheduler_factory import can_use_trees, create_scheduler, has_row_interference
from usd.api.segmentation import create_segmentation
from usd.core.request import Method, Request, SamplingParams, SpeculativeParams, StopParams
from usd.core.rng import derive_key
from usd.core.seeds import Seed, derive_row_seeds, draw_seed
from usd.engine.scheduler import Scheduler
from usd.kv_cache.segments import CacheTags, Segmentation
from usd.sampling.logits_processors import PresenceFrequencyPenalty, is_row_independent
from usd.sampling.structured_output.grammar import Grammar
from usd.spec_decode.ngram_proposer import NgramIndex
from usd.tokenization.stop_strings import StopStringChecker, resolve_stop_strings
from usd.tokenization.token_decoder import TokenDecoder
from vocab_maps import Vocabulary


@dataclass(frozen=True)
class _PreparedPrompt:
    """The state that all choices of one prompt share."""

    prompt: TokenizedPrompt
    arguments: GenerateArguments  # For this prompt only, so its processors never depend on a batch.
    ngram_index: NgramIndex | None
    segmentation: Segmentation | None
    cache_tags: CacheTags


class InputProcessor:
    """Builds the requests for `prompts` under one set of options. Invalid input raises at once.

    Consecutive prompts that are the same `TokenizedPrompt` object are choices, prepared only once.
    `length_limits` has a `max_new_tokens` for each prompt, at most that of `options`.
    """

    def __init__(
        self,
        model: Any,
        factory: ProposerFactory,
        prompts: Sequence[Prompt],
        seed: Seed = None,
        method: Method = "text",
        num_assistant_tokens: int | None = None,
        cache_whole_segments: bool = False,
        length_limits: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        self.start_time = time.perf_counter()
        self._options = options = prompt_encoding.copy_containers(options)
        self._cache_whole_segments, self._length_limits = cache_whole_segments, length_limits
        self._model, self._cache_tokens = model, factory.cache_tokens
        self._speculation = SpeculativeParams(method, num_assistant_tokens)
        tokenizer, defaults = factory.tokenizer, model.generation_config
        kwargs = get_generate_options(options, defaults)
        self._prompts = [encode_prompt(prompt, model, tokenizer, options) for prompt in prompts]
        self._lengths = [len(prompt.ids) for prompt in self._prompts]
        self._choice_counts = Counter(map(id, self._prompts))
        predicted_ids = encode_prediction(options.get("prediction") or "", model, tokenizer)
        self._prediction_index = NgramIndex(predicted_ids) if method == "text" else None
        self._grammar: Grammar | None = None
        self._last_prepared: _PreparedPrompt | None = None
        self.decoder = TokenDecoder(tokenizer, defaults, bool(options.get("skip_special_tokens")))
        stop_strings = resolve_stop_strings(kwargs.get("stop_strings"), defaults)
        self._stop_checker = StopStringChecker(stop_strings, self.decoder) if stop_strings else None
        self._kwargs = prepare_generate_options(model, tokenizer, kwargs | {"stop_strings": None})
        callbacks = [*kwargs.get("logits_processor", ()), *kwargs.get("stopping_criteria", ())]
        self._in_sync = not is_row_independent(callbacks)
        self._models = factory.get_models(model, method)
        if seed is None:
            seed = draw_seed(bool(kwargs.get("do_sample", defaults.do_sample)))
            seed = self._models.target.process_group.broadcast_object(seed)
        self._seeds = derive_row_seeds(seed, len(prompts))

    def create_request(
        self, index: int, run_encoder: bool = True
    ) -> tuple[GenerateArguments, Request]:
        """Return the `generate` arguments and the complete request of `prompts[index]`."""
        prepared = self._prepare_prompt(index, run_encoder)
        return prepared.arguments, self._build_request(index, prepared, prepared.arguments, row=0)

    def create_scheduler(self, batch: GenerateArguments, *requests: Request) -> Scheduler:
        """Return the scheduler of `requests`, which are the rows of `batch`."""
        return create_scheduler(self._models, batch, requests, self._in_sync, self._cache_tokens)

    def create_schedulers(self, batch_size: int) -> Iterator[Scheduler]:
        """Yield schedulers lazily: one per request for continuous batching, else one per batch."""
        indices = list(range(len(self._prompts)))
        if len(indices) > 1:
            longest_index = max(indices, key=self._lengths.__getitem__)
            arguments, request = self.create_request(longest_index, run_encoder=False)
            if not self._in_sync and can_use_trees(self._models.target, arguments, [request]):
                batch_size = 1
            elif len(indices) > batch_size:  # Similar lengths need less padding.
                indices.sort(key=self._lengths.__getitem__)
        for start in range(0, len(indices), batch_size):
            yield from self._create_batches(indices[start : start + batch_size])

    def _create_batches(self, indices: list[int]) -> Iterator[Scheduler]:
        """Yield one scheduler for `indices`, or bisect them until they can share a batch."""
        if len(indices) == 1:
            yield self.create_scheduler(*self.create_request(indices[0]))
            return
        target, batch = self._models.target, self._call_generate(indices, run_encoder=True)
        requests = [
            self._build_request(index, self._prepare_prompt(index, run_encoder=False), batch, row)
            for row, index in enumerate(indices)
        ]
        if can_use_trees(target, batch, requests):
            slot_count, capacity = sum(r.max_length for r in requests), self._cache_tokens
            must_split = self._in_sync and capacity is not None and slot_count > capacity
        else:
            must_split = has_row_interference(target, requests)
        if must_split:
            indices = sorted(indices, key=self._lengths.__getitem__)
            yield from self._create_batches(indices[: len(indices) // 2])
            yield from self._create_batches(indices[len(indices) // 2 :])
        else:
            yield self.create_scheduler(batch, *requests)

    def _prepare_prompt(self, index: int, run_encoder: bool) -> _PreparedPrompt:
        prompt = self._prompts[index]
        if self._last_prepared and self._last_prepared.prompt is prompt:
            return self._last_prepared
        arguments, ngram_index, segmentation = self._call_generate([index], run_encoder), None, None
        token_ids = arguments.input_ids[0].tolist()
        if self._prediction_index:
            source_ids = arguments.create_metadata(0).source_ids
            ngram_index = self._prediction_index.fork(source_ids, token_ids)
        if self._cache_whole_segments:
            segmentation = create_segmentation(prompt, self.decoder.tokenizer)
            segmentation = replace(segmentation, shares_output=self._choice_counts[id(prompt)] == 1)
        cache_tags = segmentation.tag_prompt(token_ids) if segmentation else {}
        prepared = _PreparedPrompt(prompt, arguments, ngram_index, segmentation, cache_tags)
        if run_encoder and is_row_independent(arguments.processors):  # Others may be stateful.
            self._last_prepared = prepared
        return prepared

    def _call_generate(self, indices: list[int], run_encoder: bool) -> GenerateArguments:
        """Call `generate` on the prompts at `indices`, and return the arguments it prepares."""
        inputs = prompt_encoding.pad_prompts([self._prompts[i].ids for i in indices], self._model)
        kwargs = self._kwargs | inputs
        if get_allowed := kwargs.get("prefix_allowed_tokens_fn"):  # It expects the prompt's index.
            kwargs["prefix_allowed_tokens_fn"] = lambda row, ids: get_allowed(indices[row], ids)
        if self._model.config.is_encoder_decoder and not run_encoder:
            kwargs["encoder_outputs"] = BaseModelOutput(torch.zeros(1, 1, 1))
        return self._model.generate(**kwargs, custom_generate=make_custom_generate(lambda a: a))

    def _build_request(
        self, index: int, prepared: _PreparedPrompt, batch: GenerateArguments, row: int
    ) -> Request:
        """Return the request of `prompts[index]`, whose encoder output is `row` of `batch`."""
        arguments, limits = prepared.arguments, self._models.target.limits
        token_ids = arguments.get_prompt_ids(0, limits)
        max_new_tokens = min(arguments.max_new_tokens, limits.get_max_new_tokens(len(token_ids)))
        if self._length_limits:
            max_new_tokens = min(max_new_tokens, self._length_limits[index])
        if self._cache_tokens is not None and len(token_ids) + max_new_tokens > self._cache_tokens:
            raise ValueError(
                f"The prompt's {len(token_ids)} tokens and max_new_tokens={max_new_tokens} can "
                f"never fit in cache_tokens={self._cache_tokens}. Raise it or lower max_new_tokens."
            )
        sampling, stopping = self._create_params(arguments, len(token_ids))
        return Request(
            index=index,
            padded_prompt_ids=token_ids.copy(),
            token_ids=token_ids,
            rng_key=derive_key(self._seeds[index], 0),
            max_new_tokens=max_new_tokens,
            sampling=sampling,
            stopping=stopping,
            speculation=self._speculation,
            metadata=batch.create_metadata(row, prepared.prompt.chat, prepared.ngram_index),
            cache_salt=self._options.get("cache_salt"),
            segmentation=prepared.segmentation,
            cache_tags=prepared.cache_tags,
        )

    def _create_params(
        self, arguments: GenerateArguments, prompt_length: int
    ) -> tuple[SamplingParams, StopParams]:
        """Return the parameters in `arguments`, extended by the options that usd implements."""
        options, eos_ids, grammar = self._options, arguments.stop_params.eos_ids, None
        if (schema := options.get("json_schema")) is not None:
            vocabulary = Vocabulary.from_tokenizer(self.decoder.tokenizer)
            if not eos_ids and vocabulary.eos_id is not None:
                eos_ids = frozenset({vocabulary.eos_id})
            self._grammar = self._grammar or Grammar(schema, vocabulary, eos_ids, prompt_length)
            grammar = self._grammar.copy(prompt_length)
        processors: list[Any] = [grammar] if grammar else []
        presence = options.get("presence_penalty") or 0.0
        frequency = options.get("frequency_penalty") or 0.0
        if presence or frequency:
            processors.append(PresenceFrequencyPenalty(presence, frequency, prompt_length))
        sampling = arguments.create_sampling_params(0, processors)
        stopping = replace(arguments.stop_params, eos_ids=eos_ids, stop_strings=self._stop_checker)
        return replace(sampling, grammar=grammar, logprobs=options.get("logprobs")), stopping
