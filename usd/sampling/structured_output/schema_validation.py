"""Validation of a caller's JSON schema, and its conversion to the JSON text that is compiled."""

import json
import math
from collections.abc import Mapping
from typing import Any

MAX_NESTING = 120  # Of objects and arrays. llguidance's JSON parser stops at 128, with its wrapper.
# The cost of a decoding step is quadratic in the number of properties that may come next.
MAX_OPTIONAL_PROPERTIES = 1000
# llguidance reads numbers as float64, and builds its ranges from int64.
_MAX_EXACT_INTEGER, _MAX_BOUND = 2**53, 2**63 - 1024
_BOUND_SIGNS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class SchemaError(ValueError):
    """A schema that can't be enforced."""

    def __str__(self) -> str:
        return f"json_schema can't be enforced: {super().__str__()}"


def serialize_schema(schema: Mapping[str, Any]) -> str:
    """Return `schema` as JSON, without the root's `x-guidance`, which sets compiler options."""
    document = _copy_json(schema, depth=1)
    document.pop("x-guidance", None)
    _normalize_schema(document)
    return json.dumps(document)


def _copy_json(value: Any, depth: int) -> Any:
    """Return a copy made of dicts and lists. The limit on `depth` also rejects cycles."""
    if isinstance(value, Mapping | list | tuple) and depth > MAX_NESTING:
        raise SchemaError(f"its objects and arrays are nested more than {MAX_NESTING} deep.")
    if isinstance(value, list | tuple):
        return [_copy_json(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise SchemaError("it has a key that is not a string.")
        return {key: _copy_json(item, depth + 1) for key, item in value.items()}
    if not isinstance(value, str | int | float | None):
        raise SchemaError(f"it has a value of type {type(value).__name__}, which is not JSON.")
    if isinstance(value, int | float) and not abs(value) < 2**1024 - 2**970:
        raise SchemaError("it has a number that is NaN or outside the range of float64.")
    return value


def _normalize_schema(value: Any) -> None:
    """Normalize in place. A `$ref` may point anywhere, so every object counts as a schema."""
    if isinstance(value, list):
        for item in value:
            _normalize_schema(item)
    elif isinstance(value, dict):
        _check_optional_properties(value)
        for keyword, item in value.items():
            if keyword in ("const", "enum"):
                _check_literal(item)
            elif keyword in _BOUND_SIGNS and isinstance(item, int | float):
                value[keyword] = _tighten_bound(keyword, item)
            elif keyword in _NAMED_SUBSCHEMAS and isinstance(item, dict):
                _normalize_schema(list(item.values()))
            else:
                _normalize_schema(item)


def _check_optional_properties(schema: dict[str, Any]) -> None:
    properties, required = schema.get("properties"), schema.get("required")
    if isinstance(properties, dict):
        required_names = map(str, required) if isinstance(required, list) else ()
        optional_count = len(properties.keys() - required_names)
        if optional_count > MAX_OPTIONAL_PROPERTIES:
            raise SchemaError(
                f"an object has {optional_count} properties that are not in its `required`, "
                f"and the limit is {MAX_OPTIONAL_PROPERTIES}."
            )


def _check_literal(value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_literal(item)
    elif isinstance(value, int) and (abs(value) > _MAX_BOUND or float(value) != value):
        raise SchemaError(f"the integer {value} in a `const` or `enum` would be rounded.")


def _tighten_bound(keyword: str, bound: float) -> float:
    """Return a bound that llguidance represents exactly, at least as strict as `bound`."""
    if abs(bound) < _MAX_EXACT_INTEGER:
        return bound
    sign = _BOUND_SIGNS[keyword]
    upper = min(math.nextafter(sign * bound, -math.inf), _MAX_BOUND)
    if upper < -_MAX_BOUND:
        raise SchemaError(f"`{keyword}` of {bound} admits only numbers outside the range of int64.")
    return sign * int(upper)  # Its JSON parser may round the text of a float.
