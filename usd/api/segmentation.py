"""Splits a prompt into segments, the units in which clients share the prefix cache."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from usd.api.prompt_encoding import TokenizedPrompt, encode_chat
from usd.kv_cache.segments import Segmentation
from usd.kv_cache.sequences import count_common_prefix
from usd.models.length_limits import UNLIMITED
from usd.tokenization.special_tokens import SpecialTokenSanitizer

_PLACEHOLDER_MESSAGE = {"role": "user", "content": "\ue000"}  # A private-use character.


def create_segmentation(prompt: TokenizedPrompt, tokenizer: Any) -> Segmentation:
    """Return whole messages as the segments of a chat, and blocks as those of any other prompt."""
    if (chat := prompt.chat) is None:
        return Segmentation()
    system_messages = takewhile(lambda message: message["role"] == "system", chat.messages)
    messages = [*system_messages, _PLACEHOLDER_MESSAGE]
    reference = replace(chat, messages=messages, continue_final_message=False)
    try:
        reference_ids = encode_chat(reference, tokenizer, max_length=UNLIMITED, sanitize=True)
    except ValueError:  # The template may accept `chat` and reject `reference`.
        return Segmentation()
    control_ids = frozenset(SpecialTokenSanitizer(tokenizer).control_ids)
    system_length = count_common_prefix(reference_ids, prompt.ids)
    delimits_messages = not control_ids.isdisjoint(reference_ids[system_length:])
    return Segmentation(control_ids, system_length, uses_blocks=not delimits_messages)
