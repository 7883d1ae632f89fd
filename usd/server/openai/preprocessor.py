"""Converts a validated request body to engine requests and their output parsers."""

import inspect
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from usd.api.generate_arguments import ContextLengthError
from usd.api.pair import Pair
from usd.api.prompt_encoding import TokenizedPrompt
from usd.core.seeds import derive_row_seed
from usd.models.length_limits import LengthLimits, get_vocab_size
from usd.server.engine_client import EngineRequest
from usd.server.errors import ApiError, FieldError
from usd.server.openai import protocol
from usd.server.openai.choice_stream import ChoiceStream
from usd.server.openai.protocol import BaseRequest, ChatCompletionRequest, CompletionRequest
from usd.server.parsers.output_parser import OutputParser, RequiredToolCallParser
from usd.server.parsers.tool_call_format import ToolCallFormat, build_call_schema
from usd.tokenization.stop_strings import resolve_stop_strings

MAX_NEW_TOKENS = 1 << 20  # Bounds a model whose config has no context length.
_SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "min_p"}
_PENALTY_FIELDS = {"repetition_penalty", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True)
class PreparedRequest:
    body: BaseRequest
    engine_requests: list[EngineRequest]  # One per choice: `n` per prompt.
    streams: list[ChoiceStream]
    schema_field: str  # The field that a JSON schema error is reported for.


class RequestPreprocessor:
    """Thread-safe, and never blocks a forward pass."""

    def __init__(self, pair: Pair) -> None:
        self._pair, self._config = pair, pair.model.generation_config
        self._tool_format = ToolCallFormat(pair.model, pair.tokenizer)
        # These names, such as `chat_template`, would bind to parameters, not template variables.
        names = inspect.signature(pair.tokenizer.apply_chat_template).parameters
        self._reserved = {*names, "self", "messages", "conversations"} - {"documents", "kwargs"}

    def prepare_completion(self, body: CompletionRequest) -> PreparedRequest:
        prompts: Any = body.prompt
        if isinstance(prompts, str) or isinstance(prompts[0], int):
            prompts = [prompts]
        if len(prompts) * body.n > protocol.MAX_CHOICES:
            raise FieldError("n", f"n times the prompt count exceeds {protocol.MAX_CHOICES}.")
        prompts = [self._encode_prompt("prompt", prompt) for prompt in prompts]
        options = self._build_options(body) | {"logprobs": body.logprobs}
        return self._create_choices(body, prompts, options | {"max_new_tokens": body.max_tokens})

    def prepare_chat(self, body: ChatCompletionRequest) -> PreparedRequest:
        if names := self._reserved & body.chat_template_kwargs.keys():
            raise FieldError("chat_template_kwargs", f"{min(names)} is not a template variable.")
        if body.top_logprobs and not body.logprobs:
            raise FieldError("top_logprobs", "requires logprobs to be true.")
        options = self._build_options(body)
        options["logprobs"] = body.top_logprobs if body.logprobs else None
        options["max_new_tokens"] = body.max_completion_tokens or body.max_tokens
        call_schema = _build_required_schema(body, "json_schema" in options)
        tools = [
            tool.model_dump(exclude_none=True, exclude={"function": {"strict"}})
            for tool in ([] if body.tool_choice == "none" else body.tools)
        ]
        messages, template_tools = self._tool_format.convert_chat(body.messages, tools)
        ends_in_call = bool(body.messages[-1].tool_calls)
        prompt = self._encode_prompt(
            "messages",
            messages,
            tools=template_tools,
            chat_template_kwargs=body.chat_template_kwargs,
            continue_final_message=False if ends_in_call else body.continue_final_message,
            sanitize_control_tokens=True,
        )
        if call_schema:
            options["json_schema"] = call_schema
            return self._create_choices(
                body, [prompt], options, create_parser=RequiredToolCallParser, schema_field="tools"
            )
        if "json_schema" in options:
            return self._create_choices(body, [prompt], options)
        max_calls = math.inf if body.parallel_tool_calls else 1
        create_parser = partial(self._tool_format.create_parser, prompt.ids, tools, max_calls)
        return self._create_choices(body, [prompt], options, create_parser=create_parser)

    def _encode_prompt(self, field: str, prompt: Any, **options: Any) -> TokenizedPrompt:
        try:
            return self._pair.encode(prompt, **options)
        except (ValueError, TypeError) as error:
            code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
            raise FieldError(field, str(error), code) from None

    def _build_options(self, body: BaseRequest) -> dict[str, Any]:
        options = body.model_dump(include=_SAMPLING_FIELDS | _PENALTY_FIELDS, exclude_none=True)
        if options.keys() & _SAMPLING_FIELDS or self._config.do_sample:
            # Always set top_k, or transformers' default of 50 would apply.
            options["top_k"] = max(0, options.get("top_k", self._config.top_k or 0))
        vocab_size = get_vocab_size(self._pair.model)
        if max(map(int, body.logit_bias), default=0) >= vocab_size:
            raise FieldError("logit_bias", f"token ids must be at most {vocab_size - 1}.")
        if biases := body.logit_bias:
            options["sequence_bias"] = {(int(key),): float(bias) for key, bias in biases.items()}
        if any(cache_scope := [body.cache_salt, body.user, body.safety_identifier]):
            options["cache_salt"] = json.dumps(cache_scope)
        if body.prediction:
            options["prediction"] = protocol.get_content_text(body.prediction.content)
        format_type, schema = body.response_format.type, body.response_format.json_schema
        if (format_type == "json_schema") != bool(schema):
            raise FieldError(
                "response_format", 'json_schema and type "json_schema" require each other.'
            )
        if format_type != "text":
            options["json_schema"] = schema.body if schema else {"type": "object"}
        return options

    def _create_choices(
        self,
        body: BaseRequest,
        prompts: Sequence[TokenizedPrompt],
        options: dict[str, Any],
        create_parser: Callable[[], OutputParser] = OutputParser,
        schema_field: str = "response_format",
    ) -> PreparedRequest:
        stop_strings = resolve_stop_strings(body.stop, self._config)
        requests: list[EngineRequest] = []
        streams: list[ChoiceStream] = []
        for prompt in prompts:
            length = self._resolve_max_new_tokens(prompt, options["max_new_tokens"])
            prompt_options = options | {"stop_strings": stop_strings, "max_new_tokens": length}
            for sample_index in range(body.n):
                seed = None if body.seed is None else derive_row_seed(body.seed, sample_index)
                requests.append(EngineRequest(prompt, prompt_options | {"seed": seed}))
                streams.append(ChoiceStream(len(streams), stop_strings, create_parser()))
        return PreparedRequest(body, requests, streams, schema_field=schema_field)

    def _resolve_max_new_tokens(self, prompt: TokenizedPrompt, requested: int | None) -> int:
        """Return `requested` or the config's value, capped by the context and the KV cache size."""
        model, config, cache_tokens = self._pair.model, self._config, self._pair.cache_tokens
        prompt_length = 1 if model.config.is_encoder_decoder else len(prompt.ids)
        context_limit = LengthLimits.from_model(model).get_max_new_tokens(prompt_length)
        limit = min(context_limit, (cache_tokens or math.inf) - prompt_length)
        if limit < 1:
            message = f"The prompt has {prompt_length} tokens, and cache_tokens is {cache_tokens}."
            raise ApiError(400, message, code="context_length_exceeded")
        default = config.max_new_tokens or max(0, (config.max_length or 0) - prompt_length)
        return int(min(requested or default or limit, limit, MAX_NEW_TOKENS))


def _build_required_schema(body: ChatCompletionRequest, has_schema: bool) -> dict[str, Any] | None:
    """Return the JSON schema of the tool call that `tool_choice` requires, or None."""
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if isinstance(choice, protocol.NamedToolChoice):
        functions = [function for function in functions if function.name == choice.function.name]
    if choice == "auto" and functions and has_schema:
        raise FieldError("response_format", 'with tools, tool_choice must not be "auto".')
    if choice == "auto" and any(function.strict for function in functions):
        raise FieldError("tools", 'strict requires tool_choice to be "required" or a named tool.')
    if choice in ("auto", "none"):
        return None
    if not functions:
        raise FieldError("tool_choice", "matches no entry of tools.")
    return build_call_schema(functions)
