"""The engine that all calls of a `Pair` share.

It has no thread of its own: a caller that waits for output runs the next step for all requests.
So a single-threaded program is deterministic, and nothing runs while no caller waits.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from usd.core.draft_tree import DraftTree
from usd.core.forking import reset_after_fork
from usd.core.request import Request
from usd.core.step_output import StepOutput
from usd.engine.scheduler import Scheduler
from usd.engine.signals import defer_signals
from usd.engine.step import run_step

MAX_SCHEDULERS = 32  # Per step, since each static batch has its own KV cache.


class Engine:
    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._submitted: list[Scheduler] = []
        self._schedulers: list[Scheduler] = []  # During a step, only its thread accesses these.
        self._running_thread_id: int | None = None  # The thread that is running a step.
        self._step_count = 0
        reset_after_fork(self, Engine._reset_in_child)

    def submit(self, scheduler: Scheduler) -> None:
        with self._condition:
            self._submitted.append(scheduler)

    def run_until(self, is_ready: Callable[[], object]) -> None:
        """Run steps, or wait while another thread runs them, until `is_ready()` is true."""
        while True:
            with self._condition:
                if self._running_thread_id == threading.get_ident():
                    raise RuntimeError("A Pair can't be called from within its own engine step.")
                self._condition.wait_for(lambda: self._running_thread_id is None or is_ready())
                if self._running_thread_id is not None:
                    return
            with defer_signals():
                if self._step_unless_ready(is_ready):
                    return

    def step(self) -> None:
        """Return after one step, which this thread or another one runs."""
        initial_count = self._step_count
        self.run_until(lambda: self._step_count > initial_count)

    def remove_finished(self) -> None:
        """Release finished and cancelled requests. If a step is running, it does so at its end."""
        with defer_signals(), self._condition:
            if self._running_thread_id is None:
                self._update_schedulers()

    def _step_unless_ready(self, is_ready: Callable[[], object]) -> bool:
        """Return True if `is_ready()`. Otherwise run a step, unless another thread is doing so."""
        try:
            with self._condition:
                if self._running_thread_id is not None:
                    return False
                self._update_schedulers()
                if is_ready():
                    return True
                self._running_thread_id = threading.get_ident()
            self._run_schedulers()
            return False
        finally:
            with self._condition:
                if self._running_thread_id == threading.get_ident():
                    self._running_thread_id, self._step_count = None, self._step_count + 1
                    self._condition.notify_all()
                    self._update_schedulers()

    def _run_schedulers(self) -> None:
        # By the index within a call, so that a call with many choices can't starve later calls.
        runnable = sorted(filter(_is_runnable, self._schedulers), key=lambda s: s.requests[0].index)
        for scheduler in runnable[:MAX_SCHEDULERS]:
            try:
                run_step(scheduler)
            except BaseException as error:
                for request in scheduler.requests:
                    request.reset_state()  # It may be partly updated.
                scheduler.recover(error)
                if not isinstance(error, Exception):
                    raise

    def _reset_in_child(self) -> None:
        """A step that another thread was running at the fork never ends in the child."""
        self._condition = threading.Condition()
        if self._running_thread_id not in (None, threading.get_ident()):
            self._running_thread_id = None
            for request in (row for scheduler in self._schedulers for row in scheduler.requests):
                request.reset_state()
                request.error = RuntimeError("The process forked during a step of this request.")

    def _update_schedulers(self) -> None:
        """Admit the submitted schedulers, release finished requests and close empty schedulers."""
        for submitted in self._submitted:
            if not any(scheduler.merge(submitted) for scheduler in self._schedulers):
                self._schedulers.append(submitted)
        self._submitted = []
        for scheduler in self._schedulers:
            for request in scheduler.requests:
                if request.cancelled or request.is_finished:
                    _release_request(request, scheduler)
            scheduler.requests = [row for row in scheduler.requests if not row.is_released]
            if not scheduler.requests:
                scheduler.close()
        self._schedulers = [scheduler for scheduler in self._schedulers if scheduler.requests]


@contextmanager
def submit_scoped(engine: Engine, scheduler: Scheduler) -> Iterator[None]:
    """Submit `scheduler`, and cancel its unfinished requests when the block exits."""
    requests = list(scheduler.requests)
    engine.submit(scheduler)
    try:
        yield
    finally:
        for request in requests:
            request.cancelled = True
        engine.remove_finished()


def _is_runnable(scheduler: Scheduler) -> bool:
    return not all(request.is_paused for request in scheduler.requests)


def _release_request(request: Request, scheduler: Scheduler) -> None:
    if not request.is_finished:
        request.finish_reason = "cancelled"
        request.on_output(StepOutput(request.index, DraftTree(), []))
    for proposer in scheduler.models.proposers:
        proposer.release(request)
    request.release()
