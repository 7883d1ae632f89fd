"""Renders a chat with a tokenizer's template, and parses rendered text back into a chat."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, cycle
from typing import Any

from jinja2 import TemplateError

Messages = Sequence[Mapping[str, Any]]

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)
_PLACEHOLDER = "\ue000"  # A private-use character, which no template emits.
_TURN_ROLES = ("user", "assistant", "user")
_PART_REPR = re.compile(r"""['"]type['"]: ?['"]text['"]""")


@dataclass(frozen=True)
class Chat:
    """The arguments of `apply_chat_template`."""

    messages: Messages
    tools: Sequence[Any] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False

    def render(self, tokenizer: Any) -> str:
        """Return the text, or raise `TEMPLATE_ERRORS`. Unsupported content parts are joined."""
        parts = [part for m in self.messages if _has_parts(m) for part in m["content"]]
        if not parts:
            return self._render_messages(tokenizer, self.messages)
        with suppress(*TEMPLATE_ERRORS):
            text = self._render_messages(tokenizer, self.messages)
            if all(part["text"].strip() in text for part in parts) and not _PART_REPR.search(text):
                return text
        return self._render_messages(tokenizer, list(map(join_content_parts, self.messages)))

    def drops_tools(self, tokenizer: Any) -> bool:
        """Return whether the chat has tools that the template of `tokenizer` ignores."""
        texts = (try_render_chat(chat, tokenizer) for chat in (self, replace(self, tools=None)))
        return bool(self.tools) and len(set(texts)) == 1

    def _render_messages(self, tokenizer: Any, messages: Messages) -> str:
        """Render `messages`. If the template drops the `developer` role, use `system` instead."""
        text = tokenizer.apply_chat_template(
            list(messages),
            tools=self.tools,
            tokenize=False,
            add_generation_prompt=not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            **self.template_kwargs,
        )
        developer_messages = (join_content_parts(m) for m in messages if m["role"] == "developer")
        if all(message["content"].strip() in text for message in developer_messages):
            return text
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        return self._render_messages(tokenizer, messages)


def _has_parts(message: Mapping[str, Any]) -> bool:
    return isinstance(message.get("content"), list | tuple)


def join_content_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not _has_parts(message):
        return message
    return {**message, "content": "".join(part["text"] for part in message["content"])}


def try_render_chat(chat: Chat, tokenizer: Any) -> str | None:
    """Return the text of `chat`, or None if `tokenizer` has no template that accepts it."""
    with suppress(*TEMPLATE_ERRORS):
        return chat.render(tokenizer)
    return None


def parse_chat(text: str, tokenizer: Any) -> Chat | None:
    """Return the chat that the template of `tokenizer` renders as exactly `text`, or None."""
    for system_roles in ((), ("system",)):
        # A chat of placeholders reveals the delimiters around and between messages.
        skeleton = [{"role": role, "content": _PLACEHOLDER} for role in system_roles + _TURN_ROLES]
        delimiters = (try_render_chat(Chat(skeleton), tokenizer) or "").split(_PLACEHOLDER)
        if len(delimiters) != len(skeleton) + 1 or not all(delimiters[1:-1]):
            continue
        prefix, *separators, suffix = delimiters
        if not (text.startswith(prefix) and text.endswith(suffix)):
            continue
        body = text.removeprefix(prefix).removesuffix(suffix)
        contents = re.split("|".join(map(re.escape, separators)), body)
        turns = zip(chain(system_roles, cycle(_TURN_ROLES[:2])), contents, strict=False)
        chat = Chat([{"role": role, "content": content} for role, content in turns])
        if try_render_chat(chat, tokenizer) == text:
            return chat
    return None


def get_prefix_token_ids(tokenizer: Any) -> list[int]:
    """Return the token ids that `tokenizer` prepends to any text, such as a BOS."""
    all_ids, text_ids = (tokenizer("a", add_special_tokens=add).input_ids for add in (True, False))
    return all_ids[: all_ids.index(text_ids[0])] if text_ids else []
