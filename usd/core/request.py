"""A request: one prompt with its parameters, its generated tokens and its state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import torch

from usd.core.draft_tree import MAX_DEPTH
from usd.core.request_state import RequestState
from usd.core.sampling_transform import SamplingTransform
from usd.core.seeds import is_integer
from usd.core.step_output import FinishReason, StepOutput

if TYPE_CHECKING:  # These are higher layers, so only their types may be imported.
    from usd.kv_cache.segments import CacheTags, Segmentation
    from usd.sampling.structured_output.grammar import Grammar
    from usd.tokenization.chat_template import Chat
    from usd.tokenization.stop_strings import StopStringChecker

Method = Literal["text", "intersection", "plain"]

CPU = torch.device("cpu")
MAX_PENDING_OUTPUTS = 2  # With 1, a consumer that is merely slow to wake misses every other step.


@dataclass(frozen=True)
class SamplingParams:
    do_sample: bool = False
    processors: Sequence[Any] = ()  # transformers' logits processors. They run before `transform`.
    transform: SamplingTransform = field(default_factory=SamplingTransform)
    penalty_start: int = 0  # The repetition penalty ignores this many of `padded_prompt_ids`.
    grammar: Grammar | None = None  # Also an element of `processors`.
    logprobs: int | None = None  # The number of top log-probabilities to report per token.
    device: torch.device = CPU  # Where processors and criteria expect tensors.


@dataclass(frozen=True)
class StopParams:
    eos_ids: frozenset[int] = frozenset()
    criteria: Sequence[Any] = ()  # transformers' stopping criteria.
    stop_strings: StopStringChecker | None = None
    pad_token_id: int | None = None  # What a finished row of a synchronized batch generates.


@dataclass(frozen=True)
class SpeculativeParams:
    method: Method = "text"
    depth: int | None = None  # `num_assistant_tokens`: a fixed depth, overriding the cost model.

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise ValueError(f"method must be one of {get_args(Method)}, not {self.method!r}.")
        depth = self.depth
        if depth is not None and not (is_integer(depth) and 1 <= depth <= MAX_DEPTH):
            raise ValueError(f"num_assistant_tokens must be from 1 to {MAX_DEPTH}, not {depth!r}.")
        if depth is not None and self.method == "plain":
            raise ValueError('num_assistant_tokens has no meaning under method="plain".')


@dataclass(frozen=True)
class PromptMetadata:
    """What proposers need of a prompt besides its token ids."""

    chat: Chat | None = None
    source_ids: list[int] = field(default_factory=list)  # The encoder's input, if it is tokens.
    encoder_input: torch.Tensor | None = None  # [1, ...]
    encoder_output: torch.Tensor | None = None
    ngram_index: Any = None  # Of the prediction and the prompt. A prompt's choices share it.


@dataclass(eq=False)
class Request:
    index: int  # The prompt's index in the caller's list.
    padded_prompt_ids: list[int]  # As logits processors get it. Only `usd.generate` pads it.
    token_ids: list[int]  # The prompt, without padding, and the output so far.
    rng_key: int
    max_new_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stopping: StopParams = field(default_factory=StopParams)
    speculation: SpeculativeParams = field(default_factory=SpeculativeParams)
    metadata: PromptMetadata = field(default_factory=PromptMetadata)
    cache_salt: str | None = None  # Only requests with equal salts share cached prefixes.
    segmentation: Segmentation | None = None  # Set if prefixes are shared only in whole segments.
    cache_tags: CacheTags = field(default_factory=dict)  # Of the prompt, from `segmentation`.
    on_output: Callable[[StepOutput], None] = lambda step: None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.token_ids)
        self.cached_tokens = 0  # Prompt tokens that hit the prefix cache.
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        # How to retry a step that another request or a draft may have corrupted. A token resets it.
        self.isolation: Literal["unbatched", "unbatched_plain"] | None = None
        self.cancelled = False  # Any thread may set this. The engine reads it between steps.
        self.is_released = False  # True once the engine has removed it.
        self.count_pending_outputs: Callable[[], int] = lambda: 0  # Set by a streaming consumer.
        self.waiters: list[None] = []  # One element per thread that waits for the final result.
        self.state = RequestState()
        self._id_buffer = np.array(self.padded_prompt_ids, dtype=np.int64)
        self._buffer_length = len(self.padded_prompt_ids)

    def reset_state(self) -> None:
        self.state = RequestState()

    def release(self) -> None:
        """Drop the state and `on_output`, which forms a reference cycle with this request."""
        self.reset_state()
        self.on_output, self.is_released = lambda step: None, True

    def get_final_cache_tags(self) -> CacheTags:
        """Return the tags under which later requests find the tokens of this finished one."""
        if self.segmentation and self.segmentation.shares_output:
            return self.segmentation.tag_finished(self.token_ids)
        return self.cache_tags

    def get_padded_ids(self) -> np.ndarray:
        """Return `padded_prompt_ids` and the output. Only tokens since the last call are copied."""
        start, end = self._buffer_length, self.padding_length + len(self.token_ids)
        if end > len(self._id_buffer):
            self._id_buffer = np.resize(self._id_buffer, 2 * end)
        self._id_buffer[start:end] = self.token_ids[start - self.padding_length :]
        self._buffer_length = end
        return self._id_buffer[:end]

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def is_paused(self) -> bool:
        return not self.waiters and self.count_pending_outputs() >= MAX_PENDING_OUTPUTS

    @property
    def temperature(self) -> float:
        return self.sampling.transform.temperature if self.sampling.do_sample else 0.0

    @property
    def output_length(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def remaining_tokens(self) -> int:
        return self.max_new_tokens - self.output_length

    @property
    def max_length(self) -> int:
        return self.prompt_length + self.max_new_tokens

    @property
    def padding_length(self) -> int:
        return len(self.padded_prompt_ids) - self.prompt_length
