"""Converts the target's token ids to bytes."""

from typing import Any

from vocab_maps import Vocabulary


class TokenDecoder:
    """A special token, such as `<think>`, decodes to its name, and a padding row to no bytes."""

    def __init__(self, tokenizer: Any, generation_config: Any, skip_special: bool) -> None:
        self.tokenizer, self._skip_special = tokenizer, skip_special
        self._vocabulary = Vocabulary.from_tokenizer(tokenizer)
        configs, roles = (tokenizer, generation_config), ("bos", "eos", "pad")
        values = [getattr(config, f"{role}_token_id") for config in configs for role in roles]
        self._hidden_ids = {i for ids in values for i in (ids if isinstance(ids, list) else [ids])}

    def get_bytes(self, token_id: int) -> bytes:
        if token_id >= len(self._vocabulary):
            return b""
        data = self._vocabulary.token_bytes[token_id]
        return (self._vocabulary.spellings[token_id] or "").encode() if data is None else data

    def get_visible_bytes(self, token_id: int) -> bytes:
        """Return the bytes that `token_id` adds to a completion's text."""
        hides_special = self._skip_special or token_id in self._hidden_ids
        if hides_special and token_id < len(self._vocabulary):
            return self._vocabulary.token_bytes[token_id] or b""  # It is None for a special token.
        return self.get_bytes(token_id)
