"""The streaming state of one choice: truncation at a stop string, and output parsing."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from usd.api.output_processor import Progress, Stats
from usd.core.step_output import TokenLogprobs
from usd.server.parsers.output_parser import Delta, OutputParser, merge_deltas
from usd.tokenization.stop_strings import find_stop_string


@dataclass(frozen=True)
class ChoiceDelta:
    index: int
    delta: Delta
    logprobs: list[tuple[int, TokenLogprobs]]  # With each token's text offset.
    finish_reason: str | None


class ChoiceStream:
    def __init__(self, index: int, stop_strings: Sequence[str], parser: OutputParser) -> None:
        self._index, self._stop_strings, self._parser = index, stop_strings, parser
        self._buffer = ""  # The suffix of the text that may be a prefix of a stop string.
        self._emitted_length, self._is_stopped = 0, False
        self._logprobs: deque[tuple[int, TokenLogprobs]] = deque()
        self.stats: Stats | None = None  # Set when the choice finishes.

    def add_progress(self, progress: Progress) -> ChoiceDelta:
        completion, logprobs = progress.completion, progress.step.logprobs or []
        if completion and completion.finish_reason == "eos":
            logprobs = logprobs[:-1]
        offset = self._emitted_length + len(self._buffer)
        for token_logprobs, (text, _) in zip(logprobs, progress.pieces, strict=False):
            self._logprobs.append((offset, token_logprobs))
            offset += len(text)
        is_final = completion is not None
        deltas = self._parser.feed(self._emit_text(progress.text, is_final), is_final)
        emitted_logprobs, should_flush = [], is_final and not self._is_stopped
        while self._logprobs and (should_flush or self._logprobs[0][0] < self._emitted_length):
            emitted_logprobs.append(self._logprobs.popleft())
        finish_reason = None
        if completion:
            self.stats, finish_reason = completion.stats, "length"
            if self._is_stopped or completion.finish_reason in ("eos", "stop"):
                finish_reason = "tool_calls" if self._parser.tool_call_count else "stop"
        delta = merge_deltas(deltas)
        return ChoiceDelta(self._index, delta, emitted_logprobs, finish_reason=finish_reason)

    def _emit_text(self, new_text: str, is_final: bool) -> str:
        """Buffer `new_text`, and return the part of the buffer that precedes any stop string."""
        text = "" if self._is_stopped else self._buffer + new_text
        if (end := find_stop_string(text, self._stop_strings)) is not None:
            self._is_stopped = True
        else:
            starts = range(0 if is_final else len(text))
            end = next((start for start in starts if self._is_stop_prefix(text[start:])), len(text))
        self._buffer, self._emitted_length = text[end:], self._emitted_length + end
        return text[:end]

    def _is_stop_prefix(self, text: str) -> bool:
        return any(stop_string.startswith(text) for stop_string in self._stop_strings)
