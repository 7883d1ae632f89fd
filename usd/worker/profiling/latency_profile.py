"""A model's forward latency on this machine: its estimate, its measurement and its cache file."""

import hashlib
import json
import math
import os
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import platformdirs

from usd.core.files import replace_atomically

TOKEN_COUNTS = (1, 6, 12, 16, 32, 128, 512)  # The CPU's GEMM has tiles of 12 tokens, or of 6.
LARGE_TOKEN_COUNT = 128  # From here on, a pass is long enough to average out timing noise.
MAX_SWEEPS = 8
PROFILING_TIMEOUT_SECONDS = 7.0  # Checked after each sweep, from the second on.


@dataclass(frozen=True)
class LatencyProfile:
    """The `seconds` of a forward pass at each of `token_counts`, which are summed over rows."""

    token_counts: tuple[int, ...]
    seconds: tuple[float, ...]
    kv_size_ratio: float = 0.0  # The size of one token's KV, relative to the weights.
    is_batched: bool = True  # False if each row takes a separate pass.
    attention_time_ratio: float = 0.0  # A token's time per cached token, relative to its matmuls.

    def __call__(self, rows: int, tokens: np.ndarray | float, context: int = 0) -> np.ndarray:
        """Return the seconds for `tokens` new tokens after `context` cached ones, in each row."""
        counts, seconds = self.token_counts, self.seconds
        batch_size = rows if self.is_batched else 1
        total = batch_size * np.asarray(tokens, dtype=float)
        slope = (seconds[-1] - seconds[-2]) / (counts[-1] - counts[-2])
        matmul_time = np.interp(total, counts, seconds) + slope * np.maximum(0, total - counts[-1])
        # Attention reads each row's KV once, and multiplies it by each token.
        kv_read_time = self.kv_size_ratio * batch_size * seconds[0]
        attention_time = context * (kv_read_time + self.attention_time_ratio * slope * total)
        return (matmul_time + attention_time) * rows / batch_size


def profile_forward_latency(
    run_forward: Callable[[int], None], max_token_count: int, broadcast: Callable[[float], float]
) -> dict[int, float]:
    """Return the smoothed median seconds by token count, up to where the latency is linear.

    `broadcast` returns rank 0's value, so that all ranks stop at the same iteration.
    """
    sizes = sorted({min(size, max_token_count) for size in TOKEN_COUNTS})
    times: dict[int, list[float]] = {}
    profiling_start = time.perf_counter()
    for sweep in range(MAX_SWEEPS):
        for size in sizes:
            if sweep >= 2 and size >= LARGE_TOKEN_COUNT:
                break
            pass_start = time.perf_counter()
            run_forward(size)
            times.setdefault(size, []).append(broadcast(time.perf_counter() - pass_start))
            if size >= LARGE_TOKEN_COUNT and min(times[size]) > 2 * min(map(min, times.values())):
                break
        if sweep and broadcast(time.perf_counter() - profiling_start) > PROFILING_TIMEOUT_SECONDS:
            break
    # Not the minimum: on a shared machine, one pass without contention would skew the profile.
    # The first pass of each size is a warm-up.
    medians = {size: statistics.median(values[1:] or values) for size, values in times.items()}
    return _smooth_latencies(medians)


def _smooth_latencies(times: dict[int, float]) -> dict[int, float]:
    """Return the monotonic convex hull: latency steepens from memory-bound to compute-bound."""
    sizes = sorted(times)
    floor = {size: min(times[larger] for larger in sizes if larger >= size) for size in sizes}

    def get_lowest_chord(size: int) -> float:
        chords = ((low, high) for low in sizes for high in sizes if low <= size <= high)
        return min(float(np.interp(size, ends, [floor[end] for end in ends])) for ends in chords)

    return {size: get_lowest_chord(size) for size in sizes}


def _get_path(key: str) -> Path:
    directory = os.environ.get("USD_CACHE_DIR") or platformdirs.user_cache_dir("usd-decoding")
    return Path(directory, f"costs-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json")


def load_latencies(key: str) -> dict[int, float] | None:
    """Return the latencies that are stored under `key`, or None if they are missing or invalid."""
    try:
        stored = json.loads(_get_path(key).read_bytes())
        times = {int(size): float(seconds) for size, seconds in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    is_monotonic = all(low < high and times[low] <= times[high] for low, high in pairwise(times))
    is_in_range = all(0 < seconds < math.inf for seconds in times.values())
    return times if len(times) >= 2 and is_monotonic and is_in_range else None


def save_latencies(key: str, times: dict[int, float]) -> None:
    path = _get_path(key)
    with suppress(OSError):  # An unwritable directory only means profiling again next time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(times))
