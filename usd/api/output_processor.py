"""Converts a request's step outputs to text and statistics."""

import codecs
import time
from collections import deque
from dataclasses import dataclass

from usd.core.draft_tree import DraftSource
from usd.core.request import Request
from usd.core.step_output import FinishReason, StepOutput, TokenLogprobs
from usd.tokenization.token_decoder import TokenDecoder


@dataclass(frozen=True)
class Stats:
    tokens: int
    passes: int  # Forward passes of the target, including the prefill.
    drafted: int  # Draft tokens that the target verified.
    accepted: int
    seconds: float
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int  # Prompt tokens that were in the target's prefix cache.

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / max(1, self.passes)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # The generated tokens, including any EOS.
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[TokenLogprobs] | None = None  # One for each token, if requested.


@dataclass(frozen=True)
class Progress:
    """The output of one engine step for one request."""

    step: StepOutput
    pieces: list[tuple[str, DraftSource]]  # For each token, the characters that it completes.
    completion: Completion | None  # Set in the request's last step.

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)


class OutputProcessor:
    """Detokenizes one request's steps in whole characters, and queues them for any thread."""

    def __init__(self, request: Request, decoder: TokenDecoder, start_time: float) -> None:
        self.queue: deque[Progress] = deque()
        self.completion: Completion | None = None
        self._request, self._decoder, self._start_time = request, decoder, start_time
        chat, has_encoder = request.metadata.chat, request.metadata.encoder_output is not None
        # An answer, unlike a continuation, loses the prefix space that some tokenizers add.
        self._strips_space = has_encoder or bool(chat and not chat.continue_final_message)
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._pass_count = self._drafted_count = self._accepted_count = 0
        self._first_token_seconds = 0.0

    def process_step(self, step: StepOutput) -> None:
        """Append the `Progress` of `step` to `queue`. A cancelled request's last step is empty."""
        seconds, reason = time.perf_counter() - self._start_time, self._request.finish_reason
        self._first_token_seconds = self._first_token_seconds or seconds
        self._pass_count += bool(step.tokens)
        self._drafted_count += len(step.tree)
        self._accepted_count += len(step.accepted)
        self._token_ids += step.tokens
        self._logprobs += step.logprobs or []
        texts = [self._decode(token_id) for token_id in step.tokens[:-1]]
        texts += ["" if reason == "eos" else self._decode(last_id) for last_id in step.tokens[-1:]]
        pieces = list(zip(texts, step.sources, strict=True))
        if reason is not None and (remainder := self._utf8_decoder.decode(b"", final=True)):
            last_text, source = pieces.pop() if pieces else ("", DraftSource.TARGET)
            pieces.append((last_text + remainder, source))
        self._texts += [text for text, _ in pieces]
        self.completion = None if reason is None else self._build_completion(reason, seconds)
        self.queue.append(Progress(step, pieces, self.completion))

    def _build_completion(self, reason: FinishReason, seconds: float) -> Completion:
        stats = Stats(
            tokens=len(self._token_ids),
            passes=self._pass_count,
            drafted=self._drafted_count,
            accepted=self._accepted_count,
            seconds=seconds,
            first_token_seconds=self._first_token_seconds,
            prompt_tokens=len(self._request.metadata.source_ids) or self._request.prompt_length,
            cached_tokens=self._request.cached_tokens,
        )
        logprobs = None if self._request.sampling.logprobs is None else self._logprobs
        return Completion("".join(self._texts), self._token_ids, reason, stats, logprobs)

    def _decode(self, token_id: int) -> str:
        token_bytes = self._decoder.get_visible_bytes(token_id)
        if self._strips_space and token_bytes:
            self._strips_space = False
            if not self._decoder.tokenizer.decode([token_id]).startswith(" "):
                token_bytes = token_bytes.removeprefix(b" ")
        return self._utf8_decoder.decode(token_bytes)
