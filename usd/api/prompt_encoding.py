"""Converts prompts to token ids."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch.nn.utils.rnn import pad_sequence

from usd.api.generate_arguments import ContextLengthError, check_prompt_length, check_token_ids
from usd.core.seeds import is_integer
from usd.models.length_limits import LengthLimits, get_vocab_size
from usd.models.signatures import get_input_device
from usd.tokenization.chat_template import TEMPLATE_ERRORS, Chat, Messages, get_prefix_token_ids
from usd.tokenization.special_tokens import SpecialTokenSanitizer


@dataclass(frozen=True)
class TokenizedPrompt:
    ids: list[int]
    chat: Chat | None


Prompt = str | Messages | Sequence[int] | TokenizedPrompt

MAX_PROMPT_CHARACTERS = 10_000_000
MAX_CHARACTERS_PER_TOKEN = 64  # Bounds a prompt's token count from below, without tokenizing it.


def copy_containers(value: Any) -> Any:
    """Return `value` with its dicts, lists and tuples copied, so the caller may edit its own."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return type(value)(map(copy_containers, value)) if type(value) in (list, tuple) else value


def encode_prompt(
    prompt: Prompt, model: Any, tokenizer: Any, options: Mapping[str, Any]
) -> TokenizedPrompt:
    """Return `prompt` tokenized. Raise `ValueError` if `model` can't generate from it."""
    if isinstance(prompt, TokenizedPrompt):
        return prompt
    max_length = LengthLimits.from_model(model).max_model_len
    if chat := _create_chat(prompt, options):
        sanitize = bool(options.get("sanitize_control_tokens"))
        token_ids = encode_chat(chat, tokenizer, max_length, sanitize=sanitize)
    elif isinstance(prompt, str):
        token_ids = _encode_text(prompt, tokenizer, max_length, add_special_tokens=True)
        prefix_ids = get_prefix_token_ids(tokenizer)
        if token_ids[: 2 * len(prefix_ids)] == 2 * prefix_ids:  # A rendered chat has its own BOS.
            token_ids = token_ids[len(prefix_ids) :]
    else:
        token_ids = [int(token_id) for token_id in cast(Sequence[int], prompt)]
        if model.config.is_encoder_decoder:
            check_token_ids(token_ids, model.get_input_embeddings().num_embeddings)
        else:
            check_token_ids(token_ids, get_vocab_size(model))
    if not token_ids:
        if model.generation_config.bos_token_id is None:
            raise ValueError("The prompt is empty, and the target has no bos_token_id.")
        token_ids = [model.generation_config.bos_token_id]
    check_prompt_length(len(token_ids), max_length)
    return TokenizedPrompt(token_ids, chat)


def encode_prediction(text: str, model: Any, tokenizer: Any) -> list[int]:
    """Return the token ids of `text`, truncated to the context length of `model`."""
    max_length = LengthLimits.from_model(model).max_model_len
    text = text[: _get_max_characters(max_length)]
    return _encode_text(text, tokenizer, max_length)[:max_length] if text else []


def encode_chat(chat: Chat, tokenizer: Any, max_length: int, sanitize: bool) -> list[int]:
    encode = partial(_encode_text, tokenizer=tokenizer, max_length=max_length)
    if not sanitize:  # The template emits its own special tokens, so `encode` adds none.
        return encode(_render_chat(chat, tokenizer))
    sanitizer = SpecialTokenSanitizer(tokenizer)
    text = _render_chat(sanitizer.escape_chat(chat), tokenizer)
    _check_text(text, max_length)
    return sanitizer.encode(text, encode)


def pad_prompts(prompts: Sequence[list[int]], model: Any) -> dict[str, Any]:
    """Return the inputs of `generate`: left-padded for a decoder, right-padded for an encoder."""
    side = "right" if model.config.is_encoder_decoder else "left"
    pad = partial(pad_sequence, batch_first=True, padding_side=side)
    rows, device = [torch.tensor(token_ids) for token_ids in prompts], get_input_device(model)
    masks = [torch.ones_like(row) for row in rows]
    return {"input_ids": pad(rows).to(device), "attention_mask": pad(masks).to(device)}


def _encode_text(
    text: str, tokenizer: Any, max_length: int, add_special_tokens: bool = False
) -> list[int]:
    _check_text(text, max_length)
    return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False).input_ids


def _get_max_characters(max_length: int) -> int:
    return min(MAX_PROMPT_CHARACTERS, max_length * MAX_CHARACTERS_PER_TOKEN)


def _check_text(text: str, max_length: int) -> None:
    if len(text) > _get_max_characters(max_length):
        raise ContextLengthError(
            f"The prompt has {len(text)} characters, which exceeds the target's context or "
            f"usd's limit of {MAX_PROMPT_CHARACTERS}."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The prompt isn't valid Unicode at character {error.start}.") from None


def _create_chat(prompt: Any, options: Mapping[str, Any]) -> Chat | None:
    """Return the chat for a list of messages, or None if `prompt` is a string or token ids."""
    is_token_ids = isinstance(prompt, list | tuple) and prompt and all(map(is_integer, prompt))
    if isinstance(prompt, str) or is_token_ids:
        for name in ("tools", "chat_template_kwargs"):
            if options.get(name):
                raise ValueError(f"{name} is for a chat template, so the prompt must be a chat.")
        return None
    _check_messages(prompt)
    if (continue_final := options.get("continue_final_message")) is None:
        continue_final = prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")
    template_kwargs = copy_containers(dict(options.get("chat_template_kwargs") or {}))
    messages = copy_containers([dict(message) for message in prompt])
    tools = copy_containers(options.get("tools") or None)
    return Chat(messages, tools, template_kwargs, continue_final_message=continue_final)


def _check_messages(messages: Any) -> None:
    if not (isinstance(messages, list | tuple) and all(isinstance(m, Mapping) for m in messages)):
        raise TypeError(
            "A prompt must be a string, a list of chat messages or a list of token ids. "
            "For several prompts, use complete_many."
        )
    if not messages:
        raise ValueError("The prompt is an empty list.")
    for position, message in enumerate(messages, start=1):
        content = message.get("content")
        if "role" not in message or (content is None and not message.get("tool_calls")):
            raise ValueError(f"Message {position} of the chat needs a 'role' and a 'content'.")
        if isinstance(content, list | tuple) and not all(map(_is_text_part, content)):
            raise ValueError(
                f'Message {position} of the chat has a part that isn\'t {{"type": "text", "text": '
                "...}. A pair accepts only text: for images and audio, use usd.generate."
            )


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)


def _render_chat(chat: Chat, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise ValueError("The target has no chat template, so its prompt must be a string.")
    try:
        text = chat.render(tokenizer)
    except TEMPLATE_ERRORS as error:
        raise ValueError(f"The target's chat template rejects these messages: {error}") from None
    if chat.drops_tools(tokenizer):
        warnings.warn("The target's chat template ignores tools.", stacklevel=1)
    return text
