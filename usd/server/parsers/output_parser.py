"""Incremental parsers from generated text to a message's content, reasoning and tool calls."""

import json
import re
import secrets
from collections.abc import Iterable
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

Delta = dict[str, Any]  # A message increment: the `delta` of an OpenAI chunk.

_TEXT_FIELDS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning_content")
_TEXT_FIELDS["content"] = "content"


class OutputParser:
    """Treats all text as content."""

    tool_call_count = 0

    def feed(self, text: str, is_final: bool) -> list[Delta]:
        return [{"content": text}] if text else []


class RequiredToolCallParser(OutputParser):
    """Parses text that a grammar constrains to `{"name": ..., "arguments": ...}`."""

    _buffer = ""

    def feed(self, text: str, is_final: bool) -> list[Delta]:
        self._buffer += text
        deltas = []
        if not self.tool_call_count:
            if not (match := re.match(r'{"name": ("[^"]*"), "arguments": ', self._buffer)):
                return super().feed(self._buffer, is_final) if is_final else []
            deltas.append(_build_call_delta(0, {"name": json.loads(match[1]), "arguments": ""}))
            self._buffer, self.tool_call_count = self._buffer[match.end() :], 1
        # The final brace closes the call, not its arguments.
        if arguments := self._buffer.removesuffix("}"):
            deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": arguments}}]})
        self._buffer = self._buffer[len(arguments) :]
        return deltas


class TemplateParser(OutputParser):
    """Parses with a transformers response template. After a parse error, all text is content."""

    def __init__(self, parser: ResponseParser, max_calls: float) -> None:
        self._parser: ResponseParser | None = parser
        self._max_calls, self._started_fields = max_calls, set[str]()
        self._buffer = ""  # The text received since the last delta.

    def feed(self, text: str, is_final: bool) -> list[Delta]:
        self._buffer += text
        deltas: list[Delta] = []
        if self._parser:
            try:
                for event in self._parser.feed(text):
                    deltas += self._convert_event(event)
                for event in self._parser.finalize()[1] if is_final else ():
                    deltas += self._convert_event(event)
                return deltas
            except (ValueError, KeyError, TypeError, AttributeError):  # Malformed model output.
                self._parser = None
        text, self._buffer = self._buffer, ""
        return deltas + super().feed(text, is_final)

    def _convert_event(self, event: dict[str, Any]) -> list[Delta]:
        field = _TEXT_FIELDS.get(event["field"])
        if field and event["type"] == "region_chunk" and event["text"]:
            self._buffer = self._buffer.partition(event["text"])[2]
            text = event["text"] if field in self._started_fields else event["text"].lstrip()
            self._started_fields.update([field] if text else [])
            return [{field: text}] if text else []
        if (event["type"], event["field"]) != ("region_close", "tool_calls"):
            return []
        calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
        deltas = [
            _build_call_delta(index, call["function"])
            for index, call in enumerate(calls, start=self.tool_call_count)
            if index < self._max_calls
        ]
        self.tool_call_count, self._buffer = self.tool_call_count + len(deltas), ""
        return deltas


def _build_call_delta(index: int, function: Any) -> Delta:
    name, arguments = function["name"], function.get("arguments", {})
    if not isinstance(name, str):
        raise TypeError("The function name must be a string.")
    encoded = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    call_id = secrets.token_hex(5)[:9]  # Mistral's chat templates require exactly 9 characters.
    call = {"index": index, "id": call_id, "type": "function"}
    return {"tool_calls": [call | {"function": {"name": name, "arguments": encoded}}]}


def merge_deltas(deltas: Iterable[Delta]) -> Delta:
    texts: dict[str, list[str]] = {}
    calls: dict[int, list[Delta]] = {}
    for delta in deltas:
        for field in delta.keys() - {"tool_calls"}:
            texts.setdefault(field, []).append(delta[field])
        for call in delta.get("tool_calls", ()):
            calls.setdefault(call["index"], []).append(call)
    merged: Delta = {field: "".join(parts) for field, parts in texts.items()}
    for parts in calls.values():
        arguments = "".join(part["function"]["arguments"] for part in parts)
        function = parts[0]["function"] | {"arguments": arguments}
        merged.setdefault("tool_calls", []).append(parts[0] | {"function": function})
    return merged
