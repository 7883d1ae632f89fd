"""Deferring signal handlers while one thread changes the state of other threads' requests."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# Their handlers usually raise, in the main thread and between any two of its instructions.
_SIGNALS = [int(sig) for sig in signal.Signals if sig.name in ("SIGINT", "SIGTERM", "SIGALRM")]


@contextmanager
def defer_signals() -> Iterator[None]:
    """Run the handler of the first signal after the block. A second signal is handled at once."""
    process_id = os.getpid()  # A child that another thread forks never leaves the block.
    handlers: dict[int, Any] = {}
    pending: list[tuple[int, FrameType | None]] = []
    is_deferring = threading.current_thread() is threading.main_thread()

    def run_pending_handlers() -> None:
        while pending:
            signal_number, frame = pending.pop(0)
            handlers[signal_number](signal_number, frame)

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        pending.append((signal_number, frame))
        if len(pending) > 1 or not is_deferring or os.getpid() != process_id:
            run_pending_handlers()

    try:
        for signal_number in _SIGNALS if is_deferring else ():
            if callable(handler := signal.getsignal(signal_number)):
                handlers[signal_number] = handler
                signal.signal(signal_number, handle_signal)
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        is_deferring = False
        run_pending_handlers()
