"""A target's tool-call format: how tools enter the prompt, and how the output is parsed."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from usd.models import hf_compat
from usd.server.openai.protocol import Function, Message, get_content_text
from usd.server.parsers.output_parser import OutputParser, TemplateParser
from usd.tokenization.chat_template import Chat
from usd.tokenization.special_tokens import SpecialTokenSanitizer

# For a target whose chat template ignores tools, or whose native call format is unknown.
FALLBACK_TOOL_PROMPT = """\
You can call these tools:
<tools>
{}
</tools>
To call one, write <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>, \
where ARGUMENTS is a JSON object."""
FALLBACK_CALL_FIELD = {
    "open_pattern": r"\s*<tool_call>",
    "close": "</tool_call>",
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
_PLAIN_SPEC: Any = {"start_anchor_pattern": "(?!)", "fields": {"content": {"content": "text"}}}
_DUMMY_TOOL = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}


class ToolCallFormat:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        spec = getattr(tokenizer, "response_template", None)
        spec = spec or hf_compat.get_response_template(model.config.model_type) or _PLAIN_SPEC
        dummy_tools = [{"type": "function", "function": _DUMMY_TOOL}]
        dummy_chat = Chat([{"role": "user", "content": "Hi"}], dummy_tools)
        self._is_native = "tool_calls" in spec["fields"] and not dummy_chat.drops_tools(tokenizer)
        text_fields = {name: rule for name, rule in spec["fields"].items() if name != "tool_calls"}
        call_field = spec["fields"]["tool_calls"] if self._is_native else FALLBACK_CALL_FIELD
        tool_spec = spec | {"fields": text_fields | {"tool_calls": call_field}}
        self._tool_template = load_response_template(tool_spec)
        text_spec = spec | {"fields": text_fields}
        self._text_template = None if spec is _PLAIN_SPEC else load_response_template(text_spec)

    def convert_chat(self, messages: Sequence[Message], tools: list) -> tuple[list, list]:
        """Return the messages and the tools to pass to the target's chat template."""
        chat = [_convert_message(message) for message in messages]
        if self._is_native:
            return chat, tools
        chat = [_inline_tool_calls(message) for message in chat]
        if tools:
            # Control tokens are trusted in a system message, but not in a tool description.
            escape = SpecialTokenSanitizer(self._tokenizer).escape_text
            lines = [escape(json.dumps(tool["function"], ensure_ascii=False)) for tool in tools]
            system_prompts = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
            content = "\n\n".join([*system_prompts, FALLBACK_TOOL_PROMPT.format("\n".join(lines))])
            chat.insert(0, {"role": "system", "content": content})
        return chat, []

    def create_parser(self, prompt_ids: list[int], tools: list, max_calls: float) -> OutputParser:
        if (template := self._tool_template if tools else self._text_template) is None:
            return OutputParser()
        # The prompt may prefill the response, e.g. with `<think>`. Earlier turns must be ignored.
        prompt = self._tokenizer.decode(prompt_ids)
        prefix = prompt if template.truncate_past_last_anchor(prompt) != prompt else ""
        return TemplateParser(ResponseParser(template, prefix, tools=tools), max_calls)


def build_call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    """Return the JSON schema of one call. An `$id` keeps `$ref`s local to their parameters."""
    call_schemas = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                "arguments": {"type": "object", **function.parameters, "$id": f"urn:tool:{index}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, function in enumerate(functions)
    ]
    return {"anyOf": call_schemas}


def _convert_message(message: Message) -> dict[str, Any]:
    """Return `message` for a chat template, with call arguments as objects, not JSON strings."""
    result = message.model_dump(exclude_none=True)
    result["content"] = get_content_text(message.content)
    for call in result["tool_calls"]:
        with suppress(ValueError, RecursionError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    if not result["tool_calls"]:
        del result["tool_calls"]
    return result | {"role": "system" if message.role == "developer" else message.role}


def _inline_tool_calls(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    functions = (call["function"] for call in message.pop("tool_calls", ()))
    calls = (json.dumps(function, ensure_ascii=False) for function in functions)
    calls_text = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return message | {"content": message["content"] + calls_text}
