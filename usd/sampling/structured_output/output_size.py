"""An estimate of the bytes that a JSON schema can force.

llguidance computes all consecutive forced bytes at once and without a limit, possibly in the middle
of an output. A long `const` times a large `minItems` would stall the step and exhaust the memory.
"""

import math
import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote


def estimate_forced_bytes(root: dict[str, Any]) -> float:
    """Return the size of the required text, if every choice takes its largest alternative."""
    # By pointer segment, `$anchor` and `$id`. A `$ref` counts as the largest of that name.
    targets: dict[str, list[Any]] = defaultdict(list, {"": [root]})
    pending: list[Any] = [root]
    for node in pending:
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(child, dict | list):
                pending.append(child)
                targets[_get_last_segment(str(key))].append(child)
            elif key in ("$id", "$anchor"):
                targets[_get_last_segment(str(child))].append(node)
    sizes: dict[int, float] = {}

    def estimate(node: Any) -> float:
        if not isinstance(node, dict) or id(node) in sizes:
            return sizes.get(id(node), 0)
        sizes[id(node)] = 0  # A recursive `$ref` can't be forced indefinitely.
        literals = [node.get("const", ""), *_get(node, "enum", list)]
        size = 4.0 + max(len(str(value)) for value in literals) + _get(node, "minLength", int)
        pattern = _get(node, "pattern", str)
        counts = [max(1.0, float(count)) for count in re.findall(r"\{(\d+)", pattern)]
        size += len(pattern) * (math.prod(counts) if "){" in pattern else max(counts, default=1))
        alternatives = [*_get(node, "anyOf", list), *_get(node, "oneOf", list)]
        alternatives += targets[_get_last_segment(str(node["$ref"]))] if "$ref" in node else []
        alternatives += [node.get("additionalProperties")]
        alternatives += _get(node, "patternProperties", dict).values()
        parts = [*_get(node, "allOf", list), *_get(node, "prefixItems", list)]
        required = set(map(str, _get(node, "required", list)))
        for name, child in _get(node, "properties", dict).items():
            (parts if name in required else alternatives).append(child)
        # Recursing through `map` or a generator would use the native stack, which may be small.
        size += sum(map(len, required)) + sum([estimate(part) for part in parts])
        size += max(1, _get(node, "minItems", int)) * estimate(node.get("items"))
        sizes[id(node)] = size + max([estimate(child) for child in alternatives])
        return sizes[id(node)]

    return estimate(root)


def _get(schema: dict[str, Any], keyword: str, value_type: type) -> Any:
    value = schema.get(keyword)
    return value if isinstance(value, value_type) else value_type()


def _get_last_segment(reference: str) -> str:
    return re.split("[/#]|~1", unquote(reference))[-1].replace("~0", "~")
