"""The command queue from the HTTP thread to the engine thread, which runs the engine steps.

Tensor-parallel ranks must execute the same operations in the same order, so each operation on the
pair is a command that rank 0 broadcasts before a step. A job (the choices of one HTTP request) is
prepared in a thread pool, since compiling a schema or indexing a long prompt can take seconds.
"""

import itertools
import queue
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from usd.api.output_processor import Progress
from usd.api.pair import Pair
from usd.api.prompt_encoding import TokenizedPrompt
from usd.api.request_handle import Submitted

MAX_NEW_JOBS_PER_STEP = 16  # Keeps a burst of new jobs from stalling the running ones.
HEARTBEAT_SECONDS = 1.0  # Idle broadcast interval, so that the other ranks do not time out.

# A job's callback receives an empty list on submission, then each step's (choice index, progress)
# pairs. An exception, which may also come first, is the last value.
EngineOutputs = list[tuple[int, Progress]] | Exception
_Callback = Callable[[EngineOutputs], None]
_Submitters = list[Callable[[], Submitted]]  # One per prepared choice.


class EngineRequest(NamedTuple):
    """One choice. The choices of a job differ only in `prompt`, `seed` and `max_new_tokens`."""

    prompt: TokenizedPrompt
    options: dict[str, Any]


class _Command(NamedTuple):
    action: Literal["prepare", "start", "cancel"]
    job_id: int
    requests: Sequence[EngineRequest] = ()
    seed: int = 0  # For unseeded choices, which must sample identically on all ranks.


class EngineClient:
    def __init__(self, pair: Pair) -> None:
        self._pair, self._workers = pair, pair.get_workers()
        self._process_group = self._workers[0].process_group
        self._commands: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()
        self._job_ids = itertools.count()
        self._callbacks: dict[int, _Callback] = {}
        self._executor = ThreadPoolExecutor(thread_name_prefix="usd-prepare")
        self._pending_jobs: dict[int, Future[Callable[[], _Submitters]]] = {}
        self._running_jobs: dict[int, dict[int, Submitted]] = {}  # Unfinished choices by index.

    def submit(self, requests: Sequence[EngineRequest], callback: _Callback) -> int:
        job_id = next(self._job_ids)
        self._callbacks[job_id] = callback
        command = _Command("prepare", job_id, requests, seed=secrets.randbits(62))
        self._commands.put(command)
        future = self._prepare_in_background(command)
        future.add_done_callback(lambda _: self._commands.put(_Command("start", job_id)))
        return job_id

    def cancel(self, job_id: int) -> None:
        self._commands.put(_Command("cancel", job_id))

    def stop(self) -> None:
        self._commands.put(None)

    def run(self) -> None:
        """Execute commands and engine steps until `stop`. Every rank must call this."""
        while True:
            commands = self._dequeue_commands() if self._process_group.is_main_process else []
            for command in self._process_group.broadcast_object(commands):
                if command is None:
                    return self._executor.shutdown(wait=False, cancel_futures=True)
                self._execute_command(command)
            if self._running_jobs:
                self._pair.step()
                for job_id in list(self._running_jobs):
                    self._poll_job(job_id)

    def _dequeue_commands(self) -> list[_Command | None]:
        commands: list[_Command | None] = []
        new_job_count = 0
        with suppress(queue.Empty):
            while new_job_count < MAX_NEW_JOBS_PER_STEP:
                is_idle = not (self._running_jobs or commands)
                commands.append(command := self._commands.get(is_idle, HEARTBEAT_SECONDS))
                new_job_count += command is not None and command.action == "start"
        return commands

    def _execute_command(self, command: _Command) -> None:
        if command.action == "prepare" and not self._process_group.is_main_process:
            self._prepare_in_background(command)
        elif command.action == "start" and command.job_id in self._pending_jobs:
            self._start_job(command.job_id)
        elif command.action == "cancel":
            if future := self._pending_jobs.pop(command.job_id, None):
                future.cancel()
                self._callbacks.pop(command.job_id, None)
            for handle in self._running_jobs.get(command.job_id, {}).values():
                handle.cancel()

    def _prepare_in_background(self, command: _Command) -> Future[Any]:
        """Return a future of a function that the engine thread calls to get the submitters."""

        def prepare_or_defer() -> Callable[[], _Submitters]:
            if self._process_group.world_size > 1 and self._pair.model.config.is_encoder_decoder:
                # A sharded encoder runs collectives, which only the engine thread may issue.
                return partial(self._prepare_job, command)
            submitters = self._prepare_job(command)
            return lambda: submitters

        future = self._pending_jobs[command.job_id] = self._executor.submit(prepare_or_defer)
        return future

    def _prepare_job(self, command: _Command) -> _Submitters:
        prompts, choice_options = zip(*command.requests, strict=True)
        seeds = [
            command.seed + index if options["seed"] is None else options["seed"]
            for index, options in enumerate(choice_options)
        ]
        lengths = [options["max_new_tokens"] for options in choice_options]
        options = choice_options[0] | {"seed": seeds, "max_new_tokens": max(lengths)}
        with self._pair.pin_models(self._workers):
            processor = self._pair.create_input_processor(
                prompts, cache_whole_segments=True, length_limits=lengths, **options
            )
        submit = partial(self._pair.submit_prepared, processor)
        return [partial(submit, *processor.create_request(index)) for index in range(len(prompts))]

    def _start_job(self, job_id: int) -> None:
        handles = self._running_jobs[job_id] = {}
        try:
            future = self._pending_jobs.pop(job_id)
            # A schema near the limit on compile time may fail on only some of the ranks.
            if not self._process_group.all_true(future.exception() is None):
                raise future.exception() or RuntimeError("Another rank rejected the request.")
            for index, submit in enumerate(future.result()()):
                handles[index] = submit()
        except Exception as error:  # Fails only this job.
            return self._finish_job(job_id, error)
        self._send_outputs(job_id, [])

    def _poll_job(self, job_id: int) -> None:
        handles = self._running_jobs[job_id]
        try:
            outputs = [(index, output) for index in handles for output in handles[index].poll()]
        except Exception as error:
            return self._finish_job(job_id, error)
        for index, progress in outputs:
            if progress.completion:
                del handles[index]
        if outputs:
            self._send_outputs(job_id, outputs)
        if not handles:
            self._finish_job(job_id)

    def _finish_job(self, job_id: int, error: Exception | None = None) -> None:
        for handle in self._running_jobs.pop(job_id).values():
            handle.cancel()
        if error:
            self._send_outputs(job_id, error)
        self._callbacks.pop(job_id, None)

    def _send_outputs(self, job_id: int, outputs: EngineOutputs) -> None:
        if callback := self._callbacks.get(job_id):  # Only rank 0 has callbacks.
            callback(outputs)
