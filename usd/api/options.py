"""Validates the per-request options of a `Pair`, and converts them to keywords of `generate`."""

from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any, TypedDict

from pydantic import BeforeValidator, Field, FiniteFloat, StrictBool, TypeAdapter, ValidationError
from transformers import GenerationConfig

from usd.core.seeds import is_integer
from usd.tokenization.stop_strings import resolve_stop_strings


def _require_type(*types: type) -> BeforeValidator:
    """Return a validator that replaces a value of any other type with None, which is invalid."""
    return BeforeValidator(lambda value: value if isinstance(value, types) else None)


# pydantic's lax mode would accept "1", and its strict mode would reject numpy's integers.
_Integer = Annotated[int, BeforeValidator(lambda value: int(value) if is_integer(value) else None)]
_Number = Annotated[FiniteFloat, _require_type(Real)]


class _TextOptions(TypedDict, total=False):
    """usd's options for a request's input and output. An invalid value raises `TypeError`."""

    tools: Annotated[list[Any], _require_type(list, tuple)]
    chat_template_kwargs: dict[Any, Any]
    continue_final_message: StrictBool
    skip_special_tokens: StrictBool
    json_schema: dict[Any, Any]
    sanitize_control_tokens: StrictBool
    prediction: Annotated[str, _require_type(str)]
    cache_salt: Annotated[str, _require_type(str)]


class _Options(_TextOptions, total=False):
    """Adds the numeric options, for which an invalid value raises `ValueError`."""

    max_new_tokens: Annotated[_Integer, Field(ge=1)]
    min_new_tokens: Annotated[_Integer, Field(ge=0)]
    top_k: Annotated[_Integer, Field(ge=0)]
    logprobs: Annotated[_Integer, Field(ge=0, le=1000)]
    temperature: Annotated[_Number, Field(ge=0)]
    top_p: Annotated[_Number, Field(gt=0, le=1)]
    min_p: Annotated[_Number, Field(ge=0, le=1)]
    repetition_penalty: Annotated[_Number, Field(gt=0)]
    presence_penalty: _Number
    frequency_penalty: _Number


# usd implements these itself. All others are passed to transformers' `generate`.
USD_OPTIONS = {*_TextOptions.__annotations__, "presence_penalty", "frequency_penalty", "logprobs"}
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
# These change the shape of `generate`'s result, whereas a `Completion` has a fixed shape.
_HF_ONLY = ("num_return_sequences", "return_dict_in_generate", "output_scores", "output_logits")
DEFAULT_MAX_NEW_TOKENS = 256
_SAMPLING_OPTIONS = {"temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"}
_VALIDATOR = TypeAdapter(_Options)


def check_options(options: Mapping[str, Any]) -> None:
    """Raise for an unknown name or an invalid value in `options`. None selects the default."""
    known_names = {*vars(GenerationConfig()), *_CALLBACKS, *USD_OPTIONS}
    for name, value in options.items():
        if name in _HF_ONLY:
            raise TypeError(f"{name} is an option of usd.generate, not of a pair.")
        if name not in known_names:
            raise TypeError(f"Unknown option {name!r}.")
        if name == "stop_strings":
            resolve_stop_strings(value)
        try:
            _VALIDATOR.validate_python({} if value is None else {name: value})
        except ValidationError as error:
            error_class = TypeError if name in _TextOptions.__annotations__ else ValueError
            requirement = error.errors()[0]["msg"].replace("Input should", "must")
            raise error_class(f"{name} {requirement}, not {value!r}.") from None


def get_generate_options(options: Mapping[str, Any], defaults: GenerationConfig) -> dict[str, Any]:
    """Return `generate`'s keywords. Sampling options imply `do_sample`, unless `temperature=0`."""
    check_options(options)
    kwargs = {k: v for k, v in options.items() if v is not None and k not in USD_OPTIONS}
    for name in kwargs.keys() & {"temperature", "repetition_penalty"}:
        kwargs[name] = float(kwargs[name])
    sampling_names = kwargs.keys() & _SAMPLING_OPTIONS
    if kwargs.get("temperature") == 0:
        # No truncation removes the most likely token, so greedy decoding satisfies all of them.
        kwargs = {k: v for k, v in kwargs.items() if k not in sampling_names} | {"do_sample": False}
    elif sampling_names and not kwargs.setdefault("do_sample", True):
        raise ValueError(f"{min(sampling_names)} requires sampling, but do_sample=False.")
    has_default_length = defaults.max_new_tokens or defaults.max_length
    if not (kwargs.keys() & {"max_new_tokens", "max_length"} or has_default_length):
        kwargs["max_new_tokens"] = DEFAULT_MAX_NEW_TOKENS
    return {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False} | kwargs


def uses_sampling(options: Mapping[str, Any], defaults: GenerationConfig) -> bool:
    return bool(get_generate_options(options, defaults).get("do_sample", defaults.do_sample))
