"""Speculative decoding across tokenizers: any small model drafts for any large one."""

# Imported on first use, so that `usd --help` doesn't import torch.
__lazy_modules__ = [
    "usd.api.output_processor",
    "usd.api.hf_generate",
    "usd.api.request_handle",
    "usd.api.loading.loader",
    "usd.api.pair",
]

import os
import sys

from usd.api.hf_generate import generate
from usd.api.loading.loader import load
from usd.api.output_processor import Completion, Progress, Stats
from usd.api.pair import Pair
from usd.api.request_handle import Submitted

__all__ = ["Completion", "Pair", "Progress", "Stats", "Submitted", "generate", "load"]

_MAX_ETAG_TIMEOUT_SECONDS = 86_400


def _clamp_etag_timeout() -> None:
    """httpcore2 2.19 passes its connect timeout to epoll, which overflows at 2**31 milliseconds."""
    seconds = os.environ.get("HF_HUB_ETAG_TIMEOUT", "").strip()
    if seconds.isdecimal() and int(seconds) > _MAX_ETAG_TIMEOUT_SECONDS:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_MAX_ETAG_TIMEOUT_SECONDS)
        # huggingface_hub reads the variable once, and may have been imported already.
        if constants := sys.modules.get("huggingface_hub.constants"):
            vars(constants)["HF_HUB_ETAG_TIMEOUT"] = _MAX_ETAG_TIMEOUT_SECONDS


_clamp_etag_timeout()
