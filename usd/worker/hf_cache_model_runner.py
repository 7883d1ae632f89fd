"""Scores linear drafts on transformers' own cache, for any model that `generate` can run."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

from usd.core.draft_tree import DraftTree
from usd.kv_cache.segments import CacheTags, count_shared_positions
from usd.kv_cache.sequences import TokenIdsByRow, count_common_prefix
from usd.models import hf_compat, signatures
from usd.models.length_limits import LengthLimits

MAX_RECOMPUTED_TOKENS = 16  # Accepted tokens after the last snapshot, recomputed with each draft.
MAX_SNAPSHOTS = 3
# A chat template may render a prompt's last tokens differently in the next turn. Uncroppable state
# is therefore saved `PROMPT_TAIL` tokens earlier, if that covers `MIN_SNAPSHOT_TOKENS` new tokens.
PROMPT_TAIL, MIN_SNAPSHOT_TOKENS = 16, 64
CHUNK_SIZE = 512  # Tokens per pass after a cached prefix, which needs a [new, all tokens] mask.
_STATE_KEYWORDS = (*signatures.CACHE_KEYWORDS, "mems", "past_buckets_states")  # XLNet, Reformer.


def create_hf_cache(model: Any) -> Any:
    """Return the empty cache that `generate` would create, or None if `model` creates its own."""
    if not hf_compat.supports_dynamic_cache(model):
        return None
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        return EncoderDecoderCache(DynamicCache(config=config), DynamicCache(config=config))
    return DynamicCache(config=config)


class HFCacheModelRunner:
    """Runs a synchronized batch. KV rolls back by cropping, and other state from a snapshot.

    `inputs` are the model kwargs that `generate` prepared for the padded `prompts`. Their cache
    already holds `cached_length` positions. The methods take sequences without that padding, which
    start with their `prompt_lengths` prompt tokens.
    """

    supports_trees = False

    def __init__(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        prompts: Sequence[list[int]] = ([],),
        prompt_lengths: Sequence[int] = (0,),
        cached_length: int = 0,
        allow_drafts: bool = True,
        *,
        supports_chains: bool = True,
    ) -> None:
        self._model, self._limits = model, LengthLimits.from_model(model)
        self._prompts, self._prompt_lengths = prompts, prompt_lengths
        self._supports_chains, self._can_draft = supports_chains, supports_chains and allow_drafts
        self._cache_keyword = signatures.get_cache_keyword(model)
        # A model that doesn't support chains may also have no working cache.
        use_cache = supports_chains or inputs.get("use_cache", True)
        self._inputs = {**inputs, "use_cache": use_cache}
        cache = self._inputs.pop(self._cache_keyword, None)
        self._cache = create_hf_cache(model) if cache is None and use_cache else cache
        self._trims_logits = signatures.accepts_keyword(model, "logits_to_keep")
        self._input_length = len(prompts[0])  # Of the masks and positions in `_inputs`.
        self._per_token_inputs: set[str] = set()
        self._cached_ids = [prompt[:cached_length] for prompt in prompts]
        self._is_first_pass, self._was_cache_dropped = True, False
        self._snapshots: dict[int, Any] = {cached_length: _copy_cache(self._cache)}  # By length.
        self.cached_token_count = 0  # Prompt tokens that an earlier call left in the cache.
        self._pinned_length = 0  # Of the snapshot that is kept for the next call.
        self._is_prompt_pending = False  # From `reuse_cache` to the first `execute_model`.
        self._has_previous_cache = False  # Until it is rolled back to the prompt's prefix.
        self.cache_tags: CacheTags = {}

    @property
    def _length(self) -> int:
        return len(self._cached_ids[0])

    def reuse_cache(self, previous: "HFCacheModelRunner | None") -> None:
        """Enable prefix caching for a single row, starting from the cache of `previous`."""
        self._is_prompt_pending = True
        if previous is not None:
            self._cache, self._cache_keyword = previous._cache, previous._cache_keyword
            self._cached_ids, self._snapshots = previous._cached_ids, previous._snapshots
            self._is_first_pass, self._has_previous_cache = previous._is_first_pass, True
            # At once, or a cancellation would save another client's tokens under these tags.
            length = count_shared_positions(self.cache_tags, previous.cache_tags, self._length)
            self._roll_back(length)

    def get_max_draft_depth(self, length: int) -> int:
        can_draft = self._can_draft and not self._was_cache_dropped
        return self._limits.get_max_draft_depth(length) if can_draft else 0

    def prefill_chunk(self, prompt: list[int]) -> bool:
        """Compute `CHUNK_SIZE` tokens of `prompt` and return True, if too many remain for one pass.

        Only a runner with prefix caching is known to give the same logits in several passes.
        """
        if not self._is_prompt_pending:
            return False
        self._reuse_prefix(prompt)
        if is_long := len(prompt) - self._length > CHUNK_SIZE + PROMPT_TAIL:
            self._run_forward([prompt[: self._length + CHUNK_SIZE]], 1)
        return is_long

    def reset_cache(self) -> None:
        """Restore the initial cache, whatever state a forward pass has left it in."""
        self._restore_snapshot(min(self._snapshots))

    def execute_model(self, sequences: TokenIdsByRow, trees: Sequence[DraftTree]) -> Tensor:
        """Return the logits [rows, 1 + depth, vocabulary] after each sequence and draft token."""
        if self._is_prompt_pending:
            self._start_prompt(*sequences.values())
        rows, depth = self._align_cache(sequences), max(map(len, trees))
        if depth:
            if len(rows[0]) - self._length > MAX_RECOMPUTED_TOKENS and not _can_crop(self._cache):
                self._extend_cache([row[:-1] for row in rows])
            self._save_snapshot()
        for row, tree in zip(rows, trees, strict=True):
            row += [*tree.tokens, *[0] * (depth - len(tree))]
        logits = self._extend_cache(rows, 1 + depth)
        if not depth:
            self._save_snapshot()
        return logits

    def extend_chains(self, token_ids: Tensor) -> Tensor:
        """Append `token_ids` [rows, 1] to the chains, and return the logits after them."""
        rows = zip(self._cached_ids, token_ids.tolist(), strict=True)
        return self._extend_cache([cached_ids + new_ids for cached_ids, new_ids in rows])

    def fill_cache(self, cache: Any, sequences: TokenIdsByRow, paddings: Sequence[int]) -> Any:
        """Return the cache of all but the last tokens: `cache` itself, if `inputs` held it."""
        rows = [row[:-1] for row in self._align_cache(sequences)]
        if len(rows[0]) > self._length:
            self._extend_cache(rows)
        return self._cache

    def _start_prompt(self, prompt: list[int]) -> None:
        self._is_prompt_pending = False
        self._reuse_prefix(prompt)
        is_long = len(prompt) - PROMPT_TAIL - self._length >= MIN_SNAPSHOT_TOKENS
        if is_long and not _can_crop(self._cache):
            self._extend_cache([prompt[:-PROMPT_TAIL]])
        self._pinned_length = self._length
        self._save_snapshot()

    def _reuse_prefix(self, prompt: list[int]) -> None:
        if self._has_previous_cache:
            shared_length = count_common_prefix(self._cached_ids[0], prompt)
            self._roll_back(min(len(prompt) - 1, shared_length))
            self.cached_token_count, self._has_previous_cache = self._length, False

    def _align_cache(self, sequences: TokenIdsByRow) -> list[list[int]]:
        """Roll the cache back to a proper prefix of `sequences`, and return them padded."""
        items = zip(self._prompts, self._prompt_lengths, sequences.values(), strict=True)
        rows = [prompt + token_ids[length:] for prompt, length, token_ids in items]
        shared_length = min(map(count_common_prefix, self._cached_ids, rows))
        self._roll_back(max(0, min(len(rows[0]) - 1, shared_length)))
        return rows

    def _roll_back(self, length: int) -> None:
        if length == self._length:
            return
        if _can_crop(self._cache):
            self._cache.crop(length - self._length)
            self._cached_ids = [row[:length] for row in self._cached_ids]
        else:
            self._restore_snapshot(length)

    def _restore_snapshot(self, max_length: int) -> None:
        self._snapshots = {key: item for key, item in self._snapshots.items() if key <= max_length}
        length, snapshot = list(self._snapshots.items())[-1]
        self._is_first_pass = len(self._snapshots) == 1
        if type(snapshot) is not type(self._cache) or not hasattr(snapshot, "__dict__"):
            self._cache = _copy_cache(snapshot)
        else:  # In place, since the caller may hold this cache.
            vars(self._cache).update(vars(_copy_cache(snapshot)))
        self._cached_ids = [row[:length] for row in self._cached_ids]

    def _save_snapshot(self) -> None:
        if _can_crop(self._cache) or self._length in self._snapshots:
            return
        for length in list(self._snapshots)[1:-MAX_SNAPSHOTS]:
            if length != self._pinned_length:
                del self._snapshots[length]
        self._snapshots[self._length] = _copy_cache(self._cache)

    def _extend_cache(self, rows: list[list[int]], logits_to_keep: int = 1) -> Tensor:
        """Compute the uncached tokens of `rows`, and return the last `logits_to_keep` logits."""
        if self._length and not self._is_first_pass and self._cache is not None:
            step = CHUNK_SIZE if self._supports_chains else 1
            for end in range(self._length + step, len(rows[0]) - logits_to_keep + 1, step):
                self._run_forward([row[:end] for row in rows], 1)
        return self._run_forward(rows, logits_to_keep)

    def _run_forward(self, rows: list[list[int]], logits_to_keep: int) -> Tensor:
        has_prefix = self._cache is not None and self._length > 0
        inputs = self._model.prepare_inputs_for_generation(
            torch.tensor(rows, dtype=torch.long, device=signatures.get_input_device(self._model)),
            next_sequence_length=len(rows[0]) - self._length if has_prefix else None,
            is_first_iteration=self._is_first_pass,
            **self._resize_inputs(len(rows[0])) | {self._cache_keyword: self._cache},
        )
        if self._trims_logits:  # Not earlier, since models such as Bamba overwrite it above.
            inputs["logits_to_keep"] = logits_to_keep
        output, cache = self._model(**inputs, return_dict=True), inputs.get(self._cache_keyword)
        # Phi-3 starts a new cache at its longrope switch.
        self._was_cache_dropped = self._cache is not None and cache is None
        if self._inputs["use_cache"]:
            self._update_cache(output, cache)
        self._cached_ids, self._is_first_pass = rows, False
        return signatures.get_last_logits(output, len(rows), logits_to_keep)

    def _update_cache(self, output: Any, input_cache: Any) -> None:
        next_inputs = hf_compat.update_model_inputs(self._model, output, {}, encodes=False)
        if names := [name for name in _STATE_KEYWORDS if next_inputs.get(name) is not None]:
            self._cache_keyword, self._cache = names[0], next_inputs[names[0]]
        else:  # RecurrentGemma fills its cache without returning it, and OpenAI GPT has none.
            keys = (getattr(layer, "keys", None) for layer in _get_layers(input_cache))
            self._cache = input_cache if any(key is not None for key in keys) else None

    def _resize_inputs(self, length: int) -> dict[str, Any]:
        """Return the model kwargs, with masks, positions and token types of `length` tokens."""
        # Only extending shows which inputs are per-token, so they must grow before a truncation.
        prompt_length = len(self._prompts[0])
        while self._input_length < (length if length >= prompt_length else prompt_length + 1):
            old = self._inputs
            self._inputs = hf_compat.update_model_inputs(
                self._model, {}, dict(old), encodes=self._model.config.is_encoder_decoder
            )
            self._per_token_inputs |= {name for name in old if self._inputs[name] is not old[name]}
            self._input_length += 1
        end = length - self._input_length or None
        truncated = {name: self._inputs[name][..., :end] for name in self._per_token_inputs}
        return self._inputs | truncated


def _get_layers(cache: Any) -> list[Any]:
    if isinstance(cache, EncoderDecoderCache):
        return [*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers]
    return getattr(cache, "layers", [])


def _can_crop(cache: Any) -> bool:
    # A subclass, such as MiniMax's, may keep further state outside its layers.
    layers = _get_layers(cache) if type(cache) in (DynamicCache, EncoderDecoderCache) else []
    return bool(layers) and all(type(layer) is DynamicLayer for layer in layers)


def _copy_cache(cache: Any) -> Any:
    """Return a deep copy that shares the KV of dynamic layers, which is never overwritten."""
    layers = [layer for layer in _get_layers(cache) if isinstance(layer, DynamicLayer)]
    shared = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in shared})
