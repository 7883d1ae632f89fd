"""The FastAPI application and its routes."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from usd.api.pair import Pair
from usd.server.auth import authorize_request, parse_json, read_body
from usd.server.engine_client import EngineClient
from usd.server.errors import ApiError, log_internal_error
from usd.server.metrics import Metrics
from usd.server.openai.generation_response import GenerationResponse
from usd.server.openai.preprocessor import PreparedRequest, RequestPreprocessor
from usd.server.openai.protocol import ChatCompletionRequest, CompletionRequest, parse_request
from usd.server.openai.response_builder import Json, ResponseBuilder
from usd.tokenization.token_decoder import TokenDecoder

MAX_QUEUE_LENGTH = 1024  # A request counts as 1 during preprocessing, then as 1 per choice.


class Routes:
    def __init__(self, pair: Pair, engine: EngineClient, model_name: str) -> None:
        self._engine, self._model_name = engine, model_name
        self._preprocessor = RequestPreprocessor(pair)
        self._decoder = TokenDecoder(pair.tokenizer, pair.model.generation_config, False)
        now = int(time.time())
        self._model_card = {"id": model_name, "object": "model", "created": now, "owned_by": "usd"}
        self._queue_length, self._metrics = 0, Metrics()
        self._metrics.queue_length.set_function(lambda: self._queue_length)

    async def create_chat_completion(self, request: Request) -> Response:
        return await self._generate(request, ChatCompletionRequest, self._preprocessor.prepare_chat)

    async def create_completion(self, request: Request) -> Response:
        prepare = self._preprocessor.prepare_completion
        return await self._generate(request, CompletionRequest, prepare)

    async def list_models(self) -> Json:
        return {"object": "list", "data": [self._model_card]}

    async def get_model(self, name: str) -> Json:
        self._check_model_name(name)
        return self._model_card

    async def get_metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def get_health(self) -> Json:
        return {"status": "ok"}

    async def _generate(
        self, request: Request, schema: Any, prepare: Callable[[Any], PreparedRequest]
    ) -> Response:
        def preprocess_body(body: bytes) -> PreparedRequest:
            parsed_body = parse_request(schema, parse_json(body))
            self._check_model_name(parsed_body.model or self._model_name)
            try:
                return prepare(parsed_body)
            except ApiError:
                raise
            except Exception as error:  # uvicorn would log the message, which may quote a prompt.
                raise log_internal_error(error) from None

        arrival_time = time.perf_counter()
        self._update_queue_length(1)
        try:
            prepared = await run_in_threadpool(preprocess_body, await read_body(request))
        finally:
            self._update_queue_length(-1)
        self._update_queue_length(len(prepared.streams))
        is_chat = schema is ChatCompletionRequest
        has_logprobs = prepared.engine_requests[0].options["logprobs"] is not None
        return GenerationResponse(
            prepared,
            ResponseBuilder(is_chat, self._model_name, self._decoder, has_logprobs=has_logprobs),
            engine=self._engine,
            metrics=self._metrics,
            arrival_time=arrival_time,
            on_close=lambda: self._update_queue_length(-len(prepared.streams)),
        )

    def _update_queue_length(self, increment: int) -> None:
        if self._queue_length + increment > MAX_QUEUE_LENGTH:
            message = f"The queue is full (limit: {MAX_QUEUE_LENGTH} choices). Retry later."
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._queue_length += increment

    def _check_model_name(self, name: str) -> None:
        if name != self._model_name:
            message = f"This server serves only the model {self._model_name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")


def create_app(pair: Pair, engine: EngineClient, model_name: str, api_key: str | None) -> FastAPI:
    async def check_access(request: Request) -> None:
        if api_key is None or request.scope["endpoint"] != routes.get_health:
            authorize_request(request, api_key)

    routes = Routes(pair, engine, model_name)
    app = FastAPI(openapi_url=None, dependencies=[Depends(check_access)])
    app.post("/v1/chat/completions")(routes.create_chat_completion)
    app.post("/v1/completions")(routes.create_completion)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.get_model)
    app.get("/metrics")(routes.get_metrics)
    app.get("/health")(routes.get_health)
    for error_type in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error_type, _build_error_response)
    return app


async def _build_error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}.")
    elif not isinstance(error, ApiError):
        error = ApiError(400, "The request body is truncated.")
    return JSONResponse(error.body, error.status)
