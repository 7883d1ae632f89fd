"""Builds response bodies and stream chunks in the OpenAI format."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from usd.api.output_processor import Stats
from usd.core.step_output import TokenLogprobs
from usd.server.openai.choice_stream import ChoiceDelta
from usd.server.parsers.output_parser import merge_deltas
from usd.tokenization.token_decoder import TokenDecoder

Json = dict[str, Any]
MIN_LOGPROB = -9999.0  # OpenAI's substitute for -inf, which JSON cannot represent.


class ResponseBuilder:
    """Holds the id and the streaming state of one response."""

    def __init__(
        self, is_chat: bool, model: str, decoder: TokenDecoder, has_logprobs: bool
    ) -> None:
        self._is_chat, self._decoder, self._has_logprobs = is_chat, decoder, has_logprobs
        response_id = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._header = {"id": response_id, "created": int(time.time()), "model": model}
        self._started_indices: set[int] = set()

    def build_chunk(self, deltas: Sequence[ChoiceDelta]) -> Json:
        choices = []
        for delta in deltas:
            defaults = {} if delta.index in self._started_indices else {"role": "assistant"}
            self._started_indices.add(delta.index)
            choices.append(self._build_choice(delta, "delta", defaults))
        object_type = "chat.completion.chunk" if self._is_chat else "text_completion"
        return {**self._header, "object": object_type, "choices": choices}

    def build_response(self, deltas: Sequence[ChoiceDelta], usage: Json) -> Json:
        deltas_by_index: dict[int, list[ChoiceDelta]] = {}
        for delta in deltas:
            deltas_by_index.setdefault(delta.index, []).append(delta)
        choices = []
        for index, parts in sorted(deltas_by_index.items()):
            message = merge_deltas(part.delta for part in parts)
            logprobs = [entry for part in parts for entry in part.logprobs]
            for call in message.get("tool_calls", ()):
                del call["index"]
            defaults = {"role": "assistant", "content": None if "tool_calls" in message else ""}
            choice = ChoiceDelta(index, message, logprobs, finish_reason=parts[-1].finish_reason)
            choices.append(self._build_choice(choice, "message", defaults))
        object_type = "chat.completion" if self._is_chat else "text_completion"
        return {**self._header, "object": object_type, "choices": choices, "usage": usage}

    def _build_choice(self, choice: ChoiceDelta, message_key: str, defaults: Json) -> Json:
        result: Json = {"index": choice.index}
        if self._is_chat:
            result[message_key] = defaults | choice.delta
        else:
            result["text"] = choice.delta.get("content", "")
        logprobs = self._build_logprobs(choice.logprobs) if self._has_logprobs else None
        return result | {"logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _build_logprobs(self, logprobs: Sequence[tuple[int, TokenLogprobs]]) -> Json:
        entries = [
            self._build_entry(token.token_id, token.logprob)
            | {"top_logprobs": [self._build_entry(*candidate) for candidate in token.top]}
            for _, token in logprobs
        ]
        if self._is_chat:
            return {"content": entries}
        tops = (entry["top_logprobs"] for entry in entries)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{entry["token"]: entry["logprob"] for entry in top} for top in tops],
            "text_offset": [offset for offset, _ in logprobs],
        }

    def _build_entry(self, token_id: int, logprob: float) -> Json:
        token_bytes = self._decoder.get_bytes(token_id)
        text = token_bytes.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(MIN_LOGPROB, logprob), "bytes": list(token_bytes)}


def build_usage(stats: Sequence[Stats], choices_per_prompt: int) -> Json:
    """Return the `usage` object. A prompt counts once, for its first choice, which prefills it."""
    prompt_tokens = sum(choice.prompt_tokens for choice in stats[::choices_per_prompt])
    cached_tokens = sum(choice.cached_tokens for choice in stats[::choices_per_prompt])
    completion_tokens = sum(choice.tokens for choice in stats)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(choice.accepted for choice in stats),
            "rejected_prediction_tokens": sum(choice.drafted - choice.accepted for choice in stats),
        },
    }
