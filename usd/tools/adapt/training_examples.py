"""Converts a target's output to a training example: input ids and soft labels in draft ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from usd.api.pair import Pair
from usd.api.prompt_encoding import Prompt
from usd.api.proposer_factory import unwrap_model
from usd.core.request import PromptMetadata, Request
from usd.models.length_limits import LengthLimits, get_vocab_size
from usd.spec_decode.draft_model.context import (
    DraftContext,
    DraftPrefix,
    get_window_size,
    ids_to_bytes,
)
from usd.spec_decode.draft_model.prompt_builder import DraftPromptBuilder
from usd.tools.adapt.teacher_data import TeacherOutput
from vocab_maps import align, get_translator


@dataclass(frozen=True)
class TrainingExample:
    ids: list[int]
    labels: np.ndarray  # [positions, TOP_K]: next-token ids for the last positions of `ids`.
    weights: np.ndarray  # The probability of each label.


class ExampleBuilder:
    def __init__(self, pair: Pair, options: Mapping[str, Any]) -> None:
        self._pair, self._options, drafter = pair, options, unwrap_model(pair.draft_model)
        tokenizer = pair.draft_tokenizer or pair.tokenizer
        translator = get_translator(tokenizer, pair.tokenizer)
        self._translator = None if translator.identical else translator
        self._prompt_builder = DraftPromptBuilder(
            drafter, pair.draft_tokenizer, self._translator, pair.tokenizer, False
        )
        self._vocab_size = get_vocab_size(drafter)
        self._window_size = get_window_size(LengthLimits.from_model(drafter).max_model_len, None)
        # By target id, the first draft id of its retokenization, or -1.
        first_ids = get_translator(pair.tokenizer, tokenizer).first_target_token
        self._target_to_draft = np.append(np.where(first_ids < self._vocab_size, first_ids, -1), -1)

    def build_example(self, prompt: Prompt, output: TeacherOutput) -> TrainingExample | None:
        """Return None if no position of `output` is in the drafter's context window."""
        encoded = self._pair.encode(prompt, **self._options)
        ids, metadata = encoded.ids, PromptMetadata(encoded.chat)
        request = Request(0, ids, list(ids), rng_key=0, max_new_tokens=0, metadata=metadata)
        prefix = self._prompt_builder.build_prefix(request)
        request.token_ids += output.ids[:-1]  # The last token is only a label.
        context = DraftContext(self._translator, prefix, self._vocab_size, self._window_size)
        dropped_count, input_ids = context.advance_window(request)
        offset = len(prefix.ids) - dropped_count
        position_by_length = {
            offset + count: position
            for position, count in self._count_draft_tokens(request, prefix).items()
            if len(prefix.ids) < offset + count <= len(input_ids)
        }
        if not position_by_length:
            return None
        # Inside a target token, the only label is the next draft token of the text.
        min_length, top_k = min(position_by_length), output.top_ids.shape[1]
        labels = np.array([*input_ids[min_length:], -1]).repeat(top_k).reshape(-1, top_k)
        weights = np.ones(labels.shape, dtype=np.float32)
        for length, position in position_by_length.items():
            top_ids, row = output.top_ids[position], length - min_length
            draft_ids = self._target_to_draft[top_ids.clip(max=len(self._target_to_draft) - 1)]
            # The sampled token's label comes from the text: "1" may start the draft token "1999".
            is_sampled = (top_ids == output.ids[position]) & (labels[row] >= 0)
            labels[row] = np.where(is_sampled, labels[row], draft_ids)
            weights[row] = np.exp(output.top_logprobs[position])
        weights *= labels >= 0
        weights = weights / weights.sum(1, keepdims=True).clip(min=1e-9)
        return TrainingExample(input_ids, labels.clip(min=0), weights)

    def _count_draft_tokens(self, request: Request, prefix: DraftPrefix) -> dict[int, int]:
        """Map each output position at a draft token boundary to the draft tokens since `prefix`."""
        start, positions = request.prompt_length, range(request.output_length + 1)
        if self._translator is None:
            return {position: start - prefix.start + position for position in positions}
        token_bytes, prompt_ids = self._translator.target.token_bytes, request.token_ids[:start]
        prompt_bytes = prefix.text.encode() + ids_to_bytes(token_bytes, prompt_ids[prefix.start :])
        output_bytes = [ids_to_bytes(token_bytes, [token]) for token in request.token_ids[start:]]
        text = (prompt_bytes + b"".join(output_bytes)).decode(errors="replace")
        spans = align(text, self._translator.draft, self._translator.target)
        span_ends = accumulate(len(text[span.start : span.end].encode()) for span in spans)
        counts = dict(zip(span_ends, accumulate(len(span.a_ids) for span in spans), strict=True))
        # Sampled tokens may differ from the encoding of their text, so byte offsets are compared.
        token_ends = accumulate(map(len, output_bytes), initial=len(prompt_bytes))
        return {position: counts[end] for position, end in enumerate(token_ends) if end in counts}
