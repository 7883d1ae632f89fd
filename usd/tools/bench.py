"""Benchmark of usd's methods and transformers' generation modes, interleaved by batch."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from usd.api.options import uses_sampling
from usd.api.pair import Pair
from usd.api.prompt_encoding import Prompt
from usd.tools.benchmark_backends import RunResult, create_backend, get_available_modes
from usd.tools.prompts.reader import ProgressCallback, ignore_progress

WARM_UP_TOKENS = 4

_Runs = dict[str, list[RunResult | str]]  # By mode, the result or error message of each batch.


@dataclass(frozen=True)
class ModeResult:
    """The rates cover the batches that the mode finished. They are None if it finished none."""

    mode: str
    tokens_per_second: float | None
    tokens_per_second_after_prefill: float | None
    first_token_seconds: float | None
    tokens_per_pass: float | None
    setup_seconds: float
    peak_memory_bytes: int  # Of the whole process, or of the GPU, while this mode ran.
    failures: list[str]
    greedy_agreement: float | None  # The fraction of outputs that equal the reference mode's.
    text_speedup: float | None  # Of usd-text over this mode, on the batches that both finished.


@dataclass(frozen=True)
class BenchmarkReport:
    results: list[ModeResult]
    reference: str  # The mode that greedy outputs are compared with.
    gain_from_speculation: float | None  # The speedup of usd-text over usd-plain.
    gain_from_passes: float | None  # The speedup of usd-plain over transformers-plain.


def bench(
    pair: Pair,
    prompts: Sequence[Prompt],
    modes: Sequence[str] | None = None,
    *,
    batch_size: int = 1,
    seed: int = 0,
    report: ProgressCallback = ignore_progress,
    **options: Any,
) -> BenchmarkReport:
    """Time `modes` on `prompts`. Pass unoptimized models, as transformers' modes use them too."""
    lengths = [len(pair.encode(prompt, **options).ids) for prompt in prompts]
    modes = list(dict.fromkeys(modes or get_available_modes(pair, batch_size)))
    backends = {mode: create_backend(mode, pair) for mode in modes}
    batches = [prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)]
    runs: _Runs = {mode: [] for mode in modes}
    setup_seconds, peak_bytes = dict.fromkeys(modes, 0.0), dict.fromkeys(modes, 0)

    def run_batch(mode: str, index: int, seed: int, **overrides: Any) -> RunResult | str:
        try:
            return backends[mode](batches[index], seed, options | overrides)
        except Exception as error:  # A mode's failures are part of its result.
            return f"{type(error).__name__}: {error}".splitlines()[0]

    # A GPU compiles and captures for each new shape, so its warm-up has the full length.
    warm_up = {} if pair.model.device.type == "cuda" else {"max_new_tokens": WARM_UP_TOKENS}
    first_usd_mode = next((mode for mode in modes if mode.startswith("usd")), None)
    longest_index = lengths.index(max(lengths)) // batch_size
    for mode in modes:
        start_time = time.perf_counter()
        if mode == first_usd_mode:
            pair.prepare(measure=True)
        # A static cache is recompiled whenever it grows, so it starts with the longest prompt.
        run_batch(mode, longest_index if mode == "transformers-static" else 0, seed, **warm_up)
        setup_seconds[mode] = time.perf_counter() - start_time
    for index in range(len(batches)):
        # The order alternates, since the first mode bears the cost of new memory and new shapes.
        for mode_index, mode in enumerate(modes[::-1] if index % 2 else modes):
            report(index * len(modes) + mode_index, len(batches) * len(modes))
            with _sample_memory(pair.model.device) as samples:
                runs[mode].append(run_batch(mode, index, seed + index))
            peak_bytes[mode] = max(peak_bytes[mode], *samples)
    reference = next(mode for mode in ("transformers-plain", "usd-plain", *modes) if mode in runs)
    baseline = None if uses_sampling(options, pair.model.generation_config) else reference
    results = [
        _summarize_mode(runs, mode, baseline, setup_seconds=seconds, peak_bytes=peak_bytes[mode])
        for mode, seconds in setup_seconds.items()
    ]
    return BenchmarkReport(
        results=results,
        reference=reference,
        gain_from_speculation=_compute_speedup(runs, "usd-text", "usd-plain"),
        gain_from_passes=_compute_speedup(runs, "usd-plain", "transformers-plain"),
    )


def _summarize_mode(
    runs: _Runs, mode: str, reference: str | None, *, setup_seconds: float, peak_bytes: int
) -> ModeResult:
    finished = [run for run in runs[mode] if isinstance(run, RunResult)]
    token_count = sum(run.token_count for run in finished)
    decode_token_count = token_count - sum(len(run.outputs) for run in finished)
    seconds = sum(run.seconds for run in finished)
    prefill_seconds = sum(run.first_token_seconds for run in finished)
    matches = [
        actual == expected
        for run, reference_run in _zip_finished(runs, mode, reference)
        for actual, expected in zip(run.outputs, reference_run.outputs, strict=True)
    ]
    return ModeResult(
        mode=mode,
        tokens_per_second=_divide(token_count, seconds),
        tokens_per_second_after_prefill=_divide(decode_token_count, seconds - prefill_seconds),
        first_token_seconds=_divide(prefill_seconds, len(finished)),
        tokens_per_pass=_divide(token_count, sum(run.pass_count for run in finished)),
        setup_seconds=setup_seconds,
        peak_memory_bytes=peak_bytes,
        failures=[run for run in runs[mode] if isinstance(run, str)],
        greedy_agreement=_divide(sum(matches), len(matches)),
        text_speedup=_compute_speedup(runs, "usd-text", mode),
    )


def _compute_speedup(runs: _Runs, mode: str, baseline: str) -> float | None:
    rates = [
        sum(run.token_count for run in mode_runs) / sum(run.seconds for run in mode_runs)
        for mode_runs in zip(*_zip_finished(runs, mode, baseline), strict=True)
    ]
    return rates[0] / rates[1] if rates else None


def _zip_finished(runs: _Runs, mode: str, other: str | None) -> list[tuple[RunResult, RunResult]]:
    """Return the results of `mode` and `other` for each batch that both finished."""
    pairs = zip(runs.get(mode, []), runs.get(other or "", []), strict=False)
    return [(a, b) for a, b in pairs if isinstance(a, RunResult) and isinstance(b, RunResult)]


def _divide(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator > 0 else None


@contextmanager
def _sample_memory(device: torch.device) -> Iterator[list[int]]:
    """Yield a list of byte counts. After the block, its maximum is the peak memory usage."""
    samples: list[int] = []
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield samples
        samples.append(torch.cuda.max_memory_allocated(device))
        return
    process, stop_event = psutil.Process(), threading.Event()

    def poll_rss() -> None:
        samples.append(process.memory_info().rss)
        while not stop_event.wait(0.25):
            samples.append(process.memory_info().rss)

    thread = threading.Thread(target=poll_rss)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()
