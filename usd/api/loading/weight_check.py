"""Rejects a checkpoint that lacks weights, which transformers would initialize at random."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any
from unittest.mock import patch

import torch
from transformers import modeling_utils
from transformers.integrations import peft
from transformers.utils.loading_report import log_state_dict_report

MAX_LISTED_TENSORS = 8


@contextmanager
def require_complete_weights() -> Iterator[None]:
    """Raise a ValueError if a model or adapter loaded in this block has incomplete weights.

    This intercepts transformers' load report. `output_loading_info` is not enough: it omits
    conversion errors, and the base model's keys if an adapter is saved in the same directory.
    """
    loading_infos = []

    def record_report(*, loading_info: Any, **arguments: Any) -> None:
        loading_infos.append(loading_info)
        try:
            log_state_dict_report(loading_info=loading_info, **arguments)
        except RuntimeError:  # Its message only refers to the log, which may be turned off.
            _check_loading_info(loading_info)
            raise

    name = "log_state_dict_report"
    with patch.object(modeling_utils, name, record_report), patch.object(peft, name, record_report):
        yield
    # Not in `record_report`: that also runs after an unrelated error, which it must not mask.
    for loading_info in loading_infos:
        _check_loading_info(loading_info)


def check_shapes(model: Any) -> None:
    """Compare float weights with the config, which transformers 5.17 omits for a GGUF file."""
    with torch.device("meta"):
        expected = type(model)(deepcopy(model.config)).state_dict()
    mismatches = [
        (name, weight.shape, expected[name].shape)
        for name, weight in model.named_parameters()
        if name in expected and weight.is_floating_point() and weight.shape != expected[name].shape
    ]
    _raise_for_problems(mismatches)


def _check_loading_info(loading_info: Any) -> None:
    unconverted_names = loading_info.conversion_errors.keys()
    missing_names = loading_info.missing_keys - unconverted_names
    _raise_for_problems(loading_info.mismatched_keys, missing_names, unconverted_names)


def _raise_for_problems(
    mismatches: Collection[tuple[str, torch.Size, torch.Size]],
    missing_names: Collection[str] = (),
    unconverted_names: Collection[str] = (),
) -> None:
    problems = {
        "missing from the checkpoint": missing_names,
        "with the wrong shape": [
            f"{name} is {list(actual_shape)} instead of {list(expected_shape)}"
            for name, actual_shape, expected_shape in mismatches
        ],
        "whose parts in the checkpoint are missing or mismatched": unconverted_names,
    }
    if sentences := [_format_problem(text, names) for text, names in problems.items() if names]:
        raise ValueError(" ".join(sentences))


def _format_problem(description: str, names: Collection[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_TENSORS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"Tensors {description}: {', '.join(sorted(names)[:MAX_LISTED_TENSORS])}{suffix}."
