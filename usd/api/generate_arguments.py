"""The arguments that transformers' `generate` passes to `custom_generate`, and their validation."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, RepetitionPenaltyLogitsProcessor

from usd.core.request import PromptMetadata, SamplingParams, StopParams
from usd.core.sampling_transform import SamplingTransform
from usd.models import hf_compat
from usd.models.length_limits import LengthLimits
from usd.models.signatures import get_cache_keyword
from usd.sampling.logits_processors import is_row_independent
from usd.tokenization.chat_template import Chat

# These configure transformers' decoding loop, which usd replaces.
_IGNORED_OPTIONS = (
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_lookbehind",
    "compile_config",
    "max_matching_ngram_size",
    "num_assistant_tokens_schedule",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "target_lookbehind",
    "use_mtp",
)
_SUPPORTED_CACHES = (None, "dynamic", "static", "sliding_window", "hybrid", "hybrid_chunked")
_TEXT_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}


@dataclass(frozen=True)
class GenerateArguments:
    model: Any
    input_ids: Tensor  # The decoder's prompts.
    processors: Sequence[Any]
    criteria: Any
    config: Any  # A `GenerationConfig`.
    model_kwargs: Mapping[str, Any]
    encoder_input: Tensor | None

    def __post_init__(self) -> None:
        _check_generation_config(self.config)
        if not self.input_ids.shape[1] and self.model_kwargs.get("inputs_embeds") is None:
            raise ValueError("The prompt is empty, and the model needs at least one token.")
        owner = getattr(self.model.prepare_inputs_for_generation, "__self__", None)
        if getattr(getattr(owner, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("usd can't decode with a PEFT adapter that adds virtual tokens.")

    @property
    def cache(self) -> Any:
        return self.model_kwargs.get(get_cache_keyword(self.model))

    @property
    def has_caller_cache(self) -> bool:
        return hf_compat.is_user_cache(self.cache)

    @property
    def returns_cache(self) -> bool:
        return self.has_caller_cache or bool(self.config.return_dict_in_generate)

    @property
    def is_row_independent(self) -> bool:
        """Whether rows may advance separately. Without EOS padding, finished rows keep decoding."""
        criteria = self.stop_params.criteria
        finished_rows_decode = self.stop_params.pad_token_id is None and bool(criteria)
        return is_row_independent([*self.processors, *criteria]) and not finished_rows_decode

    @property
    def pad_id(self) -> int | None:
        pad_tensor = hf_compat.get_pad_tensor(self.config)
        return None if pad_tensor is None else int(pad_tensor)

    @property
    def max_new_tokens(self) -> int:
        return self.criteria.max_length - self.input_ids.shape[1]

    @cached_property
    def mask(self) -> Tensor:
        """False where `input_ids` is padding. transformers may have dropped a mask of all ones."""
        mask = self._decoder_mask
        if mask is None or mask.shape != self.input_ids.shape:
            return torch.ones_like(self.input_ids, dtype=torch.bool)
        return mask.to(self.input_ids.device, torch.bool)

    @property
    def _decoder_mask(self) -> Tensor | None:
        prefix = "decoder_" if self.model.config.is_encoder_decoder else ""
        return self.model_kwargs.get(prefix + "attention_mask")

    @property
    def cached_length(self) -> int:
        """The number of columns of `input_ids` that are in the caller's cache."""
        if not self.has_caller_cache or not (length := int(self.cache.get_seq_length())):
            return 0
        if self.model_kwargs.get("inputs_embeds") is not None:
            raise ValueError("usd can't continue from a non-empty cache with inputs_embeds.")
        mask = self._decoder_mask
        width = hf_compat.get_dropped_mask_length(self.config) if mask is None else mask.shape[1]
        if width != self.input_ids.shape[1]:  # As in transformers, all of `input_ids` is then new.
            return 0
        if length >= width:
            raise ValueError(f"The cache holds {length} tokens, so none of the {width} ids is new.")
        return length

    @property
    def is_plain_text(self) -> bool:
        """Whether the input is only left-padded token ids: no image, encoder or non-empty cache."""
        names = self.model_kwargs.keys() - _TEXT_INPUTS - {get_cache_keyword(self.model)}
        # `generate` passes `mm_encoder_outputs={}` to a multimodal model if there is no image.
        values = (self.model_kwargs[name] for name in names)
        if any(value is not None and (type(value) is not dict or value) for value in values):
            return False
        if self.has_caller_cache and self.cache.get_seq_length() > 0:
            return False
        positions, default = self.model_kwargs.get("position_ids"), self.mask.cumsum(1) - 1
        if positions is not None and ((positions.to(default.device) != default) & self.mask).any():
            return False
        return bool((self.mask[:, 1:] >= self.mask[:, :-1]).all())

    @cached_property
    def stop_params(self) -> StopParams:
        """The length and EOS criteria are omitted, since usd checks those without tensors."""
        eos_tensors = [c.eos_token_id for c in self.criteria if type(c) is EosTokenCriteria]
        eos_ids = frozenset(eos for tensor in eos_tensors for eos in tensor.flatten().tolist())
        others = [c for c in self.criteria if type(c) not in (EosTokenCriteria, MaxLengthCriteria)]
        # As in transformers, a finished row is padded only if there is an EOS.
        has_eos = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        return StopParams(eos_ids, others, pad_token_id=self.pad_id if has_eos else None)

    def get_prompt_ids(self, row: int, limits: LengthLimits) -> list[int]:
        """Return `input_ids[row]` without padding. Raise if it is all padding or too long."""
        token_ids = self.input_ids[row][self.mask[row]].tolist()
        if self.input_ids.shape[1] and not token_ids:
            raise ValueError(f"Row {row} of the prompt is all padding.")
        check_prompt_length(len(token_ids), limits.max_model_len)
        return token_ids

    def create_metadata(
        self, row: int, chat: Chat | None = None, ngram_index: Any = None
    ) -> PromptMetadata:
        if not self.model.config.is_encoder_decoder:
            return PromptMetadata(chat, ngram_index=ngram_index)
        source, source_ids, mask = self.encoder_input, [], self.model_kwargs.get("attention_mask")
        if source is not None:
            source = source[row * len(source) // len(self.input_ids)][None]
            if not source.is_floating_point():
                unpadded = source[0] if mask is None else source[0][mask[row].bool()]
                source_ids = [token_id for token_id in unpadded.tolist() if token_id >= 0]
        encoder_output = self.model_kwargs["encoder_outputs"][0][row][None]
        return PromptMetadata(chat, source_ids, source, encoder_output, ngram_index)

    def create_sampling_params(self, row: int, prepended: Sequence[Any] = ()) -> SamplingParams:
        """Return the parameters of `row`. The `prepended` logits processors run first."""
        head, transform = SamplingTransform.split_processors(self.processors)
        start = _get_penalty_start(self.processors[len(head)], row) if transform.penalty != 1 else 0
        processors = [*prepended, *(_bind_to_row(processor, row) for processor in head)]
        do_sample, device = bool(self.config.do_sample), self.input_ids.device
        return SamplingParams(do_sample, processors, transform, penalty_start=start, device=device)


def _get_penalty_start(processor: Any, row: int) -> int:
    ignored_length = getattr(processor, "prompt_ignore_length", None)
    return int(ignored_length[row]) if isinstance(ignored_length, Tensor) else ignored_length or 0


def _bind_to_row(processor: Any, row: int) -> Any:
    """Return `processor` for `row` alone. A repetition penalty may store every row's padding."""
    if type(processor) is not RepetitionPenaltyLogitsProcessor:
        return processor
    row_processor, start = type(processor)(processor.penalty), _get_penalty_start(processor, row)
    return lambda input_ids, scores: row_processor(input_ids[:, start:], scores)


def make_custom_generate(handler: Callable[[GenerateArguments], Any]) -> Callable[..., Any]:
    """Return a `custom_generate` that passes its arguments to `handler` and returns the result."""

    def custom_generate(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor | None = None,  # transformers passes it only if it is declared.
        **model_kwargs: Any,
    ) -> Any:
        fields = (logits_processor, stopping_criteria, generation_config, model_kwargs)
        return handler(GenerateArguments(model, input_ids, *fields, inputs_tensor))

    return custom_generate


class ContextLengthError(ValueError):
    """The prompt is longer than the target's context."""


def check_prompt_length(length: int, max_length: int) -> None:
    if length > max_length:
        raise ContextLengthError(f"The prompt has {length} tokens; the context is {max_length}.")


def check_token_ids(token_ids: Sequence[int], vocab_size: int) -> None:
    if invalid_ids := [token_id for token_id in token_ids if not 0 <= token_id < vocab_size]:
        raise ValueError(
            f"The prompt contains the token id {invalid_ids[0]}, but the target's vocabulary size "
            f"is {vocab_size}. Check that the tokenizer is the target's."
        )


def check_cache_implementation(name: str | None) -> None:
    if name not in _SUPPORTED_CACHES:
        raise ValueError(f"cache_implementation={name!r} lacks rollback: use dynamic or static.")


def _check_generation_config(config: Any) -> None:
    if config.num_beams > 1:
        raise ValueError(
            f"usd doesn't support beam search, but num_beams is {config.num_beams} (the model's "
            "generation config may have set it). Pass num_beams=1."
        )
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "sample", "assisted_generation"):
        raise ValueError(f"usd supports greedy search and sampling, but the options select {mode}.")
    check_cache_implementation(config.cache_implementation)
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name, None):
            raise ValueError(f"{name}=True is unsupported: usd has no forward pass per token.")
    defaults = hf_compat.get_default_options(config)
    for name in _IGNORED_OPTIONS:
        if getattr(config, name, None) not in (None, False, defaults.get(name)):
            warnings.warn(f"{name} has no effect: usd runs its own decoding loop.", stacklevel=1)
