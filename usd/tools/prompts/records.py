"""One record of a prompt file or list: its prompt, its id and its options."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

_INTEGER_OPTIONS = ("max_new_tokens", "seed", "top_k")
_NUMERIC_OPTIONS = (*_INTEGER_OPTIONS, "temperature", "top_p", "min_p", "repetition_penalty")
# A stored row may lack these options although its line has them: older releases ignored them.
EXTENDED_OPTIONS = (
    "presence_penalty",
    "frequency_penalty",
    "logprobs",
    "json_schema",
    "continue_final_message",
    "do_sample",
    "typical_p",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "sequence_bias",
    "eos_token_id",
    "num_beams",
    "num_return_sequences",
)
_OPTIONS = (*_NUMERIC_OPTIONS, "stop", "system", "tools", "chat_template_kwargs", *EXTENDED_OPTIONS)
_TOOL_FIELDS = ("tool_choice", "parallel_tool_calls", "functions", "function_call")
_OUTPUT_FIELDS = ("n", "best_of", "response_format", "top_logprobs", "echo", "suffix")
# Fields of OpenAI's API that change the output. A record with any of them is an OpenAI request.
_REQUEST_FIELDS = (*_TOOL_FIELDS, *_OUTPUT_FIELDS, "logit_bias", "reasoning_effort")
_COUNT_KEYS = ("n", "logprobs", "top_logprobs", "min_new_tokens", "no_repeat_ngram_size")
_INTEGER_KEYS = (*_INTEGER_OPTIONS, *_COUNT_KEYS)
_JSON_COLUMNS = {*_OPTIONS, *_REQUEST_FIELDS, "messages"} - {"stop", "system"}
_COMPLETIONS_URL = "/v1/completions"
_BATCH_URLS = ("/v1/chat/completions", "/chat/completions", _COMPLETIONS_URL)  # Azure has no /v1.
_SYNONYMS = {
    "custom_id": "id",
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "stop_strings": "stop",
}
PROMPT_KEYS = frozenset({"prompt", "messages"})
KEYS = PROMPT_KEYS | {"id", *_OPTIONS}


@dataclass(frozen=True)
class PromptRecord:
    number: int  # The line, table row or list item, counted from 1.
    prompt: Any  # Text, messages or token ids, or a request's list of prompts. None if invalid.
    error: str | None = None
    id: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)  # Not validated yet.
    other_keys: tuple[str, ...] = ()
    # For an OpenAI request, its fields other than the prompt and `options`. Otherwise None.
    request_fields: Mapping[str, Any] | None = None


def normalize_key(name: object) -> str:
    """Return the canonical key for `name`, regardless of its case and word separators."""
    key = "_".join(str(name).lower().replace("-", " ").split())
    return _SYNONYMS.get(key, key)


def parse_json(text: str) -> Any:
    """Parse `text`. NaN, which pandas writes for a missing value, becomes None."""
    try:
        return json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
    except RecursionError:
        raise ValueError("too deeply nested") from None


def parse_record(number: int, value: Any) -> PromptRecord:
    """Parse a string, a list of messages, an object with a prompt, or an OpenAI batch request."""
    match value:
        case str() | [{"role": _}, *_]:
            return PromptRecord(number, value)
        case {**entry}:
            by_key = {normalize_key(name): item for name, item in entry.items()}
            has_prompt = bool(PROMPT_KEYS & by_key.keys())
            if isinstance(by_key.get("body"), dict) and ("url" in by_key or not has_prompt):
                return _parse_batch_request(number, entry, by_key)
            return _parse_fields(number, entry)
    return _parse_fields(number, {})


def parse_cells(number: int, cells: Mapping[str, str]) -> PromptRecord:
    """Parse a table row, given as `cells` by column name. Empty cells are ignored."""
    entry = {name: _parse_cell(name, cell) for name, cell in cells.items() if cell.strip()}
    return _parse_fields(number, entry)


def is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(type(item) is int for item in prompt)


def is_chat(prompt: Any) -> bool:
    match prompt:
        case [{}, *_]:
            return True
    return False


def _parse_cell(column: str, cell: str) -> Any:
    key = normalize_key(column)
    if key in _JSON_COLUMNS or (key == "stop" and cell.startswith('["')):
        with suppress(ValueError):  # The option's validation reports an invalid value.
            return parse_json(cell)
    return cell


def _parse_batch_request(
    number: int, entry: Mapping[Any, Any], by_key: Mapping[str, Any]
) -> PromptRecord:
    """`by_key` is `entry` with its names normalized by `normalize_key`."""
    body, url, method = by_key["body"], by_key.get("url"), by_key.get("method")
    envelope = {k: v for k, v in entry.items() if normalize_key(k) not in ("body", "url", "method")}
    record = _parse_fields(number, envelope | body, body)
    if url == _COMPLETIONS_URL:
        record = replace(record, options={"raw": True, **record.options})
    if url is not None and url not in _BATCH_URLS:
        error = f"url must be /v1/chat/completions or {_COMPLETIONS_URL}, not {url!r}."
        return replace(record, error=error)
    if method is not None and str(method).upper() != "POST":
        return replace(record, error=f"method must be POST, not {method!r}.")
    return record


def _parse_fields(
    number: int, entry: Mapping[Any, Any], body: Mapping[str, Any] | None = None
) -> PromptRecord:
    """For an OpenAI batch request, `body` is the part of `entry` that came from its body."""
    values, fields, other_keys = {}, {}, []
    # Canonical names come first, so that they have precedence over synonyms.
    for name in sorted(entry, key=lambda name: name != normalize_key(name)):
        key, value = normalize_key(name), entry[name]
        if key in _INTEGER_KEYS and isinstance(value, float) and value.is_integer():
            value = int(value)  # pandas writes 4.0 in a column with missing values.
        if key in KEYS and key not in values:
            if value is not None and not (key == "logprobs" and value is False):
                values[key] = value
        elif key in _REQUEST_FIELDS or (name in (body or ()) and key != "model"):
            if value is not None:
                fields[name if key in KEYS or key in fields else key] = value
        else:
            other_keys.append(str(name))
    is_request = body is not None or bool(fields) or values.get("logprobs") is True
    prompt = _select_prompt(values, is_request)
    return PromptRecord(
        number=number,
        prompt=prompt,
        error='expected either a "prompt" string or a "messages" list.' if prompt is None else None,
        id=values.get("id"),
        options={key: values[key] for key in _OPTIONS if key in values},
        other_keys=tuple(other_keys),
        request_fields=fields if is_request else None,
    )


def _select_prompt(values: Mapping[str, Any], is_request: bool) -> Any:
    """Return `prompt` or `messages` if exactly one is valid. A request may have a prompt list."""
    match values.get("prompt"), values.get("messages"):
        case str(text), None:
            return text
        case [*items], None if is_token_ids(items) or (is_request and items and not is_chat(items)):
            return items
        case None, list(messages) if is_chat(messages) or not is_request:
            return messages
    return None
