"""Prompt records that are OpenAI requests: the server's code validates and formats them."""

from collections.abc import Callable, Mapping
from typing import Any

from usd.api.pair import Pair
from usd.server.openai.preprocessor import RequestPreprocessor
from usd.server.openai.protocol import ChatCompletionRequest, CompletionRequest, parse_request
from usd.server.openai.response_builder import Json, ResponseBuilder, build_usage
from usd.tokenization.token_decoder import TokenDecoder
from usd.tools.bulk.task_execution import DecodeTask
from usd.tools.prompts.records import is_chat

_SAMPLING_FIELDS = ("seed", "temperature", "top_k", "top_p", "min_p")
_PENALTY_FIELDS = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_CHAT_FIELDS = ("tools", "chat_template_kwargs", "continue_final_message")
_SAME_NAMES = (*_SAMPLING_FIELDS, *_PENALTY_FIELDS, "logprobs", *_CHAT_FIELDS, "cache_salt")
_FIELD_BY_OPTION = {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
_FIELD_BY_OPTION |= {name: name for name in _SAME_NAMES}


class RequestPlanner:
    def __init__(self, pair: Pair) -> None:
        self._preprocessor, self._model = RequestPreprocessor(pair), str(pair.model.name_or_path)
        self._decoder = TokenDecoder(pair.tokenizer, pair.model.generation_config, False)

    def plan_request(
        self, prompt: Any, options: Mapping[str, Any], request_fields: Mapping[str, Any]
    ) -> tuple[list[DecodeTask], Callable[[], Json]]:
        """Return a task for each choice, and a function that builds the response after they end.

        `request_fields` override `options`. Options without an OpenAI field go to the pair.
        """
        body, chat = _build_body(prompt, options, request_fields), is_chat(prompt)
        request: Any = parse_request(ChatCompletionRequest if chat else CompletionRequest, body)
        if request.stream:
            raise ValueError("stream: a row contains a whole response, so it must be false.")
        prepare = self._preprocessor.prepare_chat if chat else self._preprocessor.prepare_completion
        prepared = prepare(request)
        converted = {*_FIELD_BY_OPTION, "json_schema"}
        extra = {name: value for name, value in options.items() if name not in converted}
        tasks = [DecodeTask(item.prompt, extra | item.options) for item in prepared.engine_requests]
        if "max_length" in options and "max_tokens" not in body:
            for task in tasks:
                del task.options["max_new_tokens"]  # The server's default would override it.

        def build_response() -> Json:
            has_logprobs = tasks[0].options["logprobs"] is not None
            builder = ResponseBuilder(chat, self._model, self._decoder, has_logprobs=has_logprobs)
            deltas = [
                stream.add_progress(progress)
                for stream, task in zip(prepared.streams, tasks, strict=True)
                for progress in task.progress
            ]
            stats = [stream.stats for stream in prepared.streams if stream.stats]
            return builder.build_response(deltas, build_usage(stats, request.n))

        return tasks, build_response


def _build_body(prompt: Any, options: Mapping[str, Any], request_fields: Mapping[str, Any]) -> Json:
    body = {field: options[name] for name, field in _FIELD_BY_OPTION.items() if name in options}
    if isinstance(body.get("stop"), tuple):
        body["stop"] = list(body["stop"])
    if "json_schema" in options:
        schema = {"schema": options["json_schema"]}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if is_chat(prompt) and type(body.get("logprobs")) is int:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    body |= request_fields
    if "max_tokens" in request_fields and "max_new_tokens" in options:
        # The record also has `max_completion_tokens`, which is in `options` and has precedence.
        body["max_tokens"] = options["max_new_tokens"]
    return body | {"messages" if is_chat(prompt) else "prompt": prompt}
