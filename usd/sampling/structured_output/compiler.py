"""Compiles a grammar with llguidance, without risk to the calling process.

llguidance recurses on the native stack for each `$ref` and each property, and a schema of a few
kilobytes can make it allocate gigabytes. Either ends the process, and no static check finds every
such schema. So a subprocess compiles the grammar first, under resource limits. It runs this file as
a script, which therefore imports nothing from the package.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

STACK_MIB, MEMORY_MIB, CPU_SECONDS = 3, 512, 5
TIMEOUT_SECONDS = 120  # For platforms that have no limit on CPU time.
MAX_ITEMS_IN_ROW = 5000  # Of the Earley parser. Each optional property takes 4.
_COMPILED = b"compiled"

_STACK_LIMIT = (
    f"{STACK_MIB} MiB of stack (about 300 levels of `$ref`, or 10000 properties in one object)"
)
_LIMITS_BY_SIGNAL = {
    "SIGSEGV": _STACK_LIMIT,
    "SIGBUS": _STACK_LIMIT,
    "SIGABRT": f"{MEMORY_MIB} MiB of memory",
    "SIGXCPU": f"{CPU_SECONDS} seconds of CPU time",
}
# `threading.stack_size` is a setting of the process. A forked child has a lock of its own.
_stack_size_locks: dict[int, threading.Lock] = {}


@lru_cache(maxsize=32)
def find_exceeded_limit(grammar: str) -> str | None:
    """Return the resource limit that compiling `grammar` exceeds, or None if it exceeds none."""
    try:
        process = subprocess.run(
            [sys.executable, "-P", __file__],
            input=grammar.encode(),
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the caller to handle.
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"{TIMEOUT_SECONDS} seconds"
    if process.stdout.endswith(_COMPILED):
        return None
    for name, limit in _LIMITS_BY_SIGNAL.items():
        if -process.returncode == getattr(signal, name, None):
            return limit
    if os.name == "nt" and process.returncode > 1:  # An exception code.
        return f"{_STACK_LIMIT} or the available memory"
    raise RuntimeError(
        f"The subprocess that compiles json_schema exited with status {process.returncode}: "
        f"{process.stderr.decode(errors='replace')[-500:]}"
    )


def compile_matcher(tokenizer: Any, grammar: str, stack_mib: int = 4 * STACK_MIB) -> Any:
    """Return an `LLMatcher` with its first mask computed on a stack of `stack_mib` MiB."""
    from llguidance import LLMatcher, LLParserLimits

    def build_matcher() -> Any:
        limits = LLParserLimits(max_items_in_row=MAX_ITEMS_IN_ROW, verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        return matcher

    return _call_with_stack(build_matcher, stack_mib)


def _call_with_stack(function: Callable[[], Any], stack_mib: int) -> Any:
    results: list[Any] = []

    def store_result() -> None:
        try:
            results.append(function())
        except BaseException as error:  # A Rust panic is not an `Exception`.
            results.append(error)

    thread = threading.Thread(target=store_result, name="usd-grammar-compiler")
    with _stack_size_locks.setdefault(os.getpid(), threading.Lock()):
        previous_size = threading.stack_size(stack_mib << 20)
        try:
            thread.start()
        finally:
            threading.stack_size(previous_size)
    thread.join()
    if isinstance(results[0], BaseException):
        raise results[0]
    return results[0]


def _limit_resources() -> None:
    if sys.platform != "win32":
        import resource

        limits = {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_AS: MEMORY_MIB << 20,
            resource.RLIMIT_CPU: CPU_SECONDS,
        }
        for resource_id, limit in limits.items():
            with suppress(ValueError, OSError):  # The hard limit is lower, or macOS refuses it.
                resource.setrlimit(resource_id, (limit, resource.getrlimit(resource_id)[1]))


def _compile_standard_input() -> None:
    from llguidance import LLTokenizer

    grammar = sys.stdin.buffer.read().decode()
    _limit_resources()
    compile_matcher(LLTokenizer("byte"), grammar, STACK_MIB).compute_ff_bytes()
    sys.stdout.buffer.write(_COMPILED)


if __name__ == "__main__":
    _compile_standard_input()
