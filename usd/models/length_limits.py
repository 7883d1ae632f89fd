"""Sequence length limits from a model's config. A short self-test cannot detect them."""

import sys
from dataclasses import dataclass
from typing import Any, Self

UNLIMITED = sys.maxsize
_MAX_LENGTH_NAMES = ("max_target_positions", "max_position_embeddings", "max_seq_len")
# Windows that the model counts in KV cache slots, which differ from positions in a draft tree.
_SLOT_WINDOW_NAMES = ("window_size", "attention_chunk_size", "attention_window_size", "index_topk")
# A layer selects this many keys by score, and the width of the forward pass breaks ties.
_TOP_K_NAMES = ("keep_window_size",)


@dataclass(frozen=True)
class LengthLimits:
    max_model_len: int  # The maximum number of input tokens.
    extrapolates: bool  # Whether the model runs at all beyond `max_model_len`.
    rope_switch_length: int  # Beyond it, longrope uses its long factors for a whole forward pass.
    max_stable_length: int  # Beyond it, a token's logits depend on the length of its forward pass.
    max_tree_length: int  # The most KV cache slots for which trees and ragged batches are correct.

    @classmethod
    def from_model(cls, model: Any) -> Self:
        config = model.config.get_text_config(decoder=True)
        max_length = _get_limits(config, _MAX_LENGTH_NAMES)[0]
        rope = getattr(config, "rope_parameters", None) or {}
        rope_configs = [rope, *(value for value in rope.values() if isinstance(value, dict))]
        by_type = {rope_config.get("rope_type"): rope_config for rope_config in rope_configs}
        switch = by_type.get("longrope", {}).get("original_max_position_embeddings", UNLIMITED)
        stable_length = min(_get_limits(config, _TOP_K_NAMES))
        if "dynamic" in by_type:
            stable_length = min(stable_length, max_length)
        if config.model_type == "moshi":  # Its cache applies the sliding window; its mask doesn't.
            stable_length = min(stable_length, *_get_limits(config, ("sliding_window",)))
        for rope_type in by_type.keys() & {"dynamic", "linear", "yarn"}:
            original = by_type[rope_type].get("original_max_position_embeddings") or max_length
            max_length = max(max_length, int(original * (by_type[rope_type].get("factor") or 1)))
        tree_length = min(switch, stable_length, *_get_limits(config, _SLOT_WINDOW_NAMES))
        return cls(max_length, bool(rope), switch, stable_length, tree_length)

    @property
    def max_cacheable_length(self) -> int:
        """The length up to which a token's keys and values don't depend on the sequence length."""
        return min(self.rope_switch_length, self.max_stable_length)

    def get_max_new_tokens(self, prompt_length: int) -> int:
        """Return how many tokens fit after a decoder's prompt. The last one is never an input."""
        return self.max_model_len + 1 - prompt_length

    def get_max_draft_depth(self, length: int) -> int:
        """Return how many draft tokens may follow `length` tokens without crossing a limit."""
        switch = self.rope_switch_length if length <= self.rope_switch_length + 1 else UNLIMITED
        return max(0, min(switch, self.max_stable_length, self.max_model_len) - length)


def get_vocab_size(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def _get_limits(config: Any, names: tuple[str, ...]) -> list[int]:
    values = (getattr(config, name, None) for name in names)
    return [*(value for value in values if isinstance(value, int) and value > 0), UNLIMITED]
