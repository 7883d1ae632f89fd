"""The `settings` that each result row stores, and their comparison when a run resumes."""

import json
import os
from collections.abc import Mapping
from typing import Any

from usd.api.pair import Pair
from usd.tools.model_digest import digest_model

Settings = dict[str, Any]

FORMAT = 2
_NAME_KEYS = ("target", "draft")  # Informational: the digests identify a model.
_DIGEST_KEYS = ("weights", "config", "generation_config", "chat_template", "tokenizer")


def build_settings(pair: Pair, options: Mapping[str, Any]) -> Settings:
    """Return all that determines the output but the seed. Only `intersection` adds the drafter."""
    explicit = {name: value for name, value in options.items() if value is not None}
    if "json_schema" in explicit:  # As a string, since its property order affects the output.
        explicit["json_schema"] = json.dumps(explicit["json_schema"], default=dict)
    settings = {"format": FORMAT, "target": _normalize_name(pair.model.name_or_path)}
    settings |= digest_model(pair.model, pair.tokenizer)
    if explicit.get("method") != "intersection":
        explicit.pop("method", None)
        explicit.pop("num_assistant_tokens", None)
    elif pair.draft_model is not None:  # With a sharded target, only rank 0 has a drafter.
        settings["draft"] = _normalize_name(pair.draft_model.name_or_path)
        draft_digests = digest_model(pair.draft_model, pair.draft_tokenizer)
        settings |= {f"draft_{name}": value for name, value in draft_digests.items()}
    return json.loads(json.dumps(settings | explicit))


def describe_mismatch(stored: Settings, expected: Settings) -> str | None:
    """Return the first difference, as the end of a sentence about `stored`, or None."""
    if stored["format"] not in (1, FORMAT):
        return f"format {stored['format']!r}, which this release of usd doesn't support."
    if stored["format"] == 1:  # It identifies models only by name.
        stored = stored | {
            name: _normalize_name(stored[name]) for name in _NAME_KEYS if name in stored
        }
        missing = {*_DIGEST_KEYS, *(f"draft_{name}" for name in ("dtype", *_DIGEST_KEYS))}
        ignored = {"format", "revision", *missing}
    else:
        ignored = {*_NAME_KEYS}
    for name in dict.fromkeys([*stored, *expected]):
        if name in ignored or stored.get(name) == expected.get(name):
            continue
        if (component := name.removeprefix("draft_")) in _DIGEST_KEYS:
            role = "target" if component == name else "drafter"
            return f"a {role} that differs from this run's in its {component.replace('_', ' ')}."
        return f"{name}={stored.get(name)!r}, and this run has {expected.get(name)!r}."
    return None


def _normalize_name(name: Any) -> str:
    return os.path.normpath(name) if name else ""
