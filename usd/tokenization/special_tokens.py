"""Prevents the text of a control token, such as `<|im_end|>`, from being tokenized as that token.

Before rendering, the first character of each occurrence in untrusted text is enclosed in markers.
The rendered text is split at the markers, so the tokenizer never receives the whole occurrence.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from usd.tokenization.chat_template import Chat, join_content_parts
from vocab_maps import Vocabulary

ESCAPE_MARKER = "\ufdd0"  # A Unicode noncharacter, reserved for internal use.
TRUSTED_ROLES = ("system", "developer", "assistant")  # These may use control tokens on purpose.


class SpecialTokenSanitizer:
    """Control tokens are the special tokens, and the added tokens that the chat template emits."""

    def __init__(self, tokenizer: Any) -> None:
        self._vocabulary = Vocabulary.from_tokenizer(tokenizer)
        template = str(tokenizer.chat_template)
        token_strings = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if self._vocabulary.token_bytes[token_id] is None
            or (token.content.strip() and token.content in template)
        }
        # The unknown token encodes any unusual character, and is harmless unless it is also EOS.
        unknown = {tokenizer.unk_token_id}
        self.control_ids = (token_strings.keys() - unknown) | (unknown & {tokenizer.eos_token_id})
        self._pattern = "|".join(map(re.escape, token_strings.values())) or "(?!)"

    def escape_chat(self, chat: Chat) -> Chat:
        messages = [
            m if m["role"] in TRUSTED_ROLES else self._escape(join_content_parts(m))
            for m in chat.messages
        ]
        tools, template_kwargs = self._escape(chat.tools), self._escape(chat.template_kwargs)
        return replace(chat, messages=messages, tools=tools, template_kwargs=template_kwargs)

    def escape_text(self, text: str) -> str:
        pattern = f"(?={self._pattern}|{ESCAPE_MARKER})(.)"
        return re.sub(pattern, rf"{ESCAPE_MARKER}\1{ESCAPE_MARKER}", text, flags=re.DOTALL)

    def encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Return the token ids of the escaped `text`. `encode` tokenizes a standalone string."""
        first, *pieces = re.split(f"{ESCAPE_MARKER}(.){ESCAPE_MARKER}", text, flags=re.DOTALL)
        token_ids, expected_count = encode(first), len(re.findall(self._pattern, first))
        for character, piece in zip(pieces[::2], pieces[1::2], strict=True):
            # Up to the template's next control token. `encode` could give it a leading space.
            content = re.split(self._pattern, piece, maxsplit=1)[0]
            parts = self._vocabulary.encode_continuations([character.encode(), content.encode()])
            token_ids += [*parts[0], *parts[1]]
            token_ids += encode(piece[len(content) :]) if piece != content else []
            expected_count += len(re.findall(self._pattern, piece))
        if sum(token_id in self.control_ids for token_id in token_ids) > expected_count:
            raise ValueError("The tokenizer encodes part of a message's text as a control token.")
        return token_ids

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.escape_text(value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return list(map(self._escape, value)) if isinstance(value, list | tuple) else value
