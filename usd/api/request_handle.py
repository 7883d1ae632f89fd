"""Consumes the engine's outputs, for one submitted request or for a list of prompts."""

from collections.abc import Iterator
from contextlib import suppress

from usd.api.input_processor import InputProcessor
from usd.api.output_processor import Completion, OutputProcessor, Progress
from usd.core.request import Request
from usd.engine.engine import Engine
from usd.engine.scheduler import Scheduler


def _subscribe_to_outputs(inputs: InputProcessor, request: Request) -> OutputProcessor:
    outputs = OutputProcessor(request, inputs.decoder, inputs.start_time)
    request.on_output = outputs.process_step
    return outputs


class Submitted:
    """The thread-safe handle of a request, which runs while any thread waits for any request.

    The request is cancelled when its handle is garbage-collected.
    """

    def __init__(self, engine: Engine, inputs: InputProcessor, scheduler: Scheduler) -> None:
        self._engine, self._request = engine, scheduler.requests[0]
        self._outputs = _subscribe_to_outputs(inputs, self._request)
        engine.submit(scheduler)

    def __del__(self) -> None:
        self._request.cancelled = True  # The garbage collector calls this, so it takes no lock.

    def __iter__(self) -> Iterator[Progress]:
        """Yield each step's output. From then on, unconsumed outputs pause the request."""
        request, queue = self._request, self._outputs.queue
        while queue or not request.is_released:
            self._engine.run_until(self._poll_stream)
            with suppress(IndexError):  # The request has failed, or another thread took the output.
                yield queue.popleft()
        if request.error:
            raise request.error

    def result(self) -> Completion:
        """Wait for the completion. Raise any error of the request's processors or the models."""
        self._request.waiters.append(None)
        try:
            self._engine.run_until(lambda: self._request.is_released)
        finally:
            self._request.waiters.pop()
        if self._request.error:
            raise self._request.error
        assert self._outputs.completion is not None
        return self._outputs.completion

    def poll(self) -> list[Progress]:
        """Return the outputs that have not been consumed yet, without blocking."""
        queue = self._outputs.queue
        if self._request.error and not queue:
            raise self._request.error
        return [queue.popleft() for _ in range(len(queue))]

    def cancel(self) -> None:
        """Finish the request before its next step. Its result then has the text so far."""
        self._request.cancelled = True
        self._engine.remove_finished()

    def _poll_stream(self) -> bool:
        """Enable backpressure, and return whether there is an output or there will be no more."""
        self._request.count_pending_outputs = self._outputs.queue.__len__
        return bool(self._outputs.queue) or self._request.is_released


def stream_outputs(engine: Engine, inputs: InputProcessor, batch_size: int) -> Iterator[Progress]:
    """Return the outputs of all prompts in `inputs`, of which at most `batch_size` run at once."""
    schedulers = inputs.create_schedulers(batch_size)
    running: dict[Request, OutputProcessor] = {}

    def generate_outputs(waiting: Scheduler | None) -> Iterator[Progress]:
        try:
            while running or waiting:
                while waiting and len(running) + len(waiting.requests) <= batch_size:
                    for request in waiting.requests:
                        running[request] = _subscribe_to_outputs(inputs, request)
                        request.count_pending_outputs = running[request].queue.__len__
                    engine.submit(waiting)
                    waiting = next(schedulers, None)
                engine.run_until(lambda: any(running[r].queue or r.is_released for r in running))
                for request, outputs in list(running.items()):
                    if request.is_released:  # Checked before draining, so that no output is lost.
                        del running[request]
                    while outputs.queue:
                        yield outputs.queue.popleft()
                    if request.error:
                        raise request.error
        finally:
            for request in running:
                request.cancelled = True

    return generate_outputs(next(schedulers, None))  # Eagerly, so that invalid input raises here.
