"""Stop strings: where they are configured, and how they are matched."""

from collections.abc import Sequence
from typing import Any

from transformers import StoppingCriteriaList, StopStringCriteria

from usd.tokenization.token_decoder import TokenDecoder


def resolve_stop_strings(value: Any, *configs: Any) -> list[str]:
    """Return `value` as a list, or if it is None, the first `stop_strings` among `configs`."""
    candidates = (value, *(getattr(config, "stop_strings", None) for config in configs))
    value = next((candidate for candidate in candidates if candidate is not None), [])
    strings = value if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop_strings must be non-empty strings, not {value!r}.")
    return list(strings)


def find_stop_string[T: (str, bytes)](text: T, stop_strings: Sequence[T]) -> int | None:
    """Return the index in `text` at which the earliest match starts, or None."""
    return min((index for stop in stop_strings if (index := text.find(stop)) >= 0), default=None)


def add_stop_criterion(criteria: Any, tokenizer: Any, stop_strings: list[str]) -> Any:
    """Return `criteria` plus transformers' criterion, whose matches may start in the prompt."""
    if not stop_strings:
        return criteria or StoppingCriteriaList()
    if tokenizer is None:
        raise ValueError("stop_strings needs the target's tokenizer: pass tokenizer=.")
    return StoppingCriteriaList([*(criteria or []), StopStringCriteria(tokenizer, stop_strings)])


class StopStringChecker:
    """Matches the generated text only, on the host, including special tokens that are hidden."""

    def __init__(self, stop_strings: Sequence[str], decoder: TokenDecoder) -> None:
        self._stop_bytes, self._decoder = [string.encode() for string in stop_strings], decoder
        self._max_length = max(map(len, self._stop_bytes))

    def __call__(self, token_ids: list[int], prompt_length: int) -> bool:
        """Return whether the last of `token_ids` completes a stop string."""
        suffix = self._decoder.get_bytes(token_ids[-1])
        window_size, index = len(suffix) + self._max_length - 1, len(token_ids) - 1
        while index > prompt_length and len(suffix) < window_size:
            index -= 1
            suffix = self._decoder.get_bytes(token_ids[index]) + suffix
        return find_stop_string(suffix, self._stop_bytes) is not None
