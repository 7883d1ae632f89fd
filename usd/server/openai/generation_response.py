"""The ASGI response of one generation request, from submission to the last chunk."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from usd.sampling.structured_output.schema_validation import SchemaError
from usd.server.engine_client import EngineClient, EngineOutputs
from usd.server.errors import ApiError, FieldError, log_internal_error
from usd.server.metrics import Metrics
from usd.server.openai.choice_stream import ChoiceDelta
from usd.server.openai.preprocessor import PreparedRequest
from usd.server.openai.response_builder import Json, ResponseBuilder, build_usage


class GenerationResponse(Response):
    """Queues engine outputs without bound, so that a slow client never blocks the engine."""

    def __init__(
        self,
        request: PreparedRequest,
        builder: ResponseBuilder,
        engine: EngineClient,
        metrics: Metrics,
        arrival_time: float,
        on_close: Callable[[], None],
    ) -> None:
        super().__init__()
        self._request, self._builder = request, builder
        self._engine, self._metrics, self._on_close = engine, metrics, on_close
        self._arrival_time: float | None = arrival_time  # None after the first token.
        self._outputs: asyncio.Queue[EngineOutputs] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job_id = self._engine.submit(self._request.engine_requests, self._enqueue_outputs)
        coroutines = (self._send_response(scope, receive, send), _wait_for_disconnect(receive))
        tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        try:
            finished_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in finished_tasks:
                with suppress(ClientDisconnect):
                    task.result()
        finally:
            self._engine.cancel(job_id)
            self._on_close()
            for task in tasks:
                task.cancel()

    def _enqueue_outputs(self, outputs: EngineOutputs) -> None:
        """Record metrics and pass `outputs` to the event loop. Runs in the engine thread."""
        for _, progress in outputs if isinstance(outputs, list) else ():
            if self._arrival_time and progress.step.tokens:
                self._metrics.first_token_seconds.observe(time.perf_counter() - self._arrival_time)
                self._arrival_time = None
            if progress.completion:
                self._metrics.record_completion(progress.completion)
        with suppress(RuntimeError):  # The event loop is closed after shutdown.
            self._loop.call_soon_threadsafe(self._outputs.put_nowait, outputs)

    async def _send_response(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._dequeue_outputs()  # Raises submission errors before the status line is sent.
        response: Response
        if self._request.body.stream:
            response = StreamingResponse(self._stream_events(), media_type="text/event-stream")
        else:
            deltas = [delta async for delta in self._stream_deltas()]
            body = json.dumps(self._builder.build_response(deltas, self._build_usage()))
            response = Response(body, media_type="application/json")
        await response(scope, receive, send)

    async def _stream_events(self) -> AsyncIterator[str]:
        include_usage = self._request.body.stream_options.include_usage
        usage_field = {"usage": None} if include_usage else {}
        try:
            async for delta in self._stream_deltas():
                yield _format_event(self._builder.build_chunk([delta]) | usage_field)
            if include_usage:
                yield _format_event(self._builder.build_chunk([]) | {"usage": self._build_usage()})
        except ApiError as error:
            yield _format_event(error.body)
        yield "data: [DONE]\n\n"

    async def _stream_deltas(self) -> AsyncIterator[ChoiceDelta]:
        while not all(stream.stats for stream in self._request.streams):
            for index, progress in await self._dequeue_outputs():
                choice = self._request.streams[index].add_progress(progress)
                if choice.delta or choice.logprobs or choice.finish_reason:
                    yield choice

    async def _dequeue_outputs(self) -> list[Any]:
        outputs = await self._outputs.get()
        if isinstance(outputs, SchemaError):
            raise FieldError(self._request.schema_field, str(outputs))
        if isinstance(outputs, Exception):
            raise log_internal_error(outputs)
        return outputs

    def _build_usage(self) -> Json:
        stats = [stream.stats for stream in self._request.streams if stream.stats]
        return build_usage(stats, self._request.body.n)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _format_event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"
