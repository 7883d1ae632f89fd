"""A pass of the target over a tree, beside the time that it takes just to read its weights.

python examples/benchmarks/passes.py TARGET
"""

import statistics
import sys
import time
from collections import defaultdict
from functools import partial

import torch

import usd
from usd.core.draft_tree import DraftSource, DraftTree
from usd.core.memory import use_huge_pages
from usd.worker.layer_replacement import count_weight_bytes

CONTEXT, SIZES, REPEAT_COUNT = 300, (1, 6, 12, 16, 32), 15

target = usd.load(sys.argv[1]).get_workers()[0]
weights = torch.ones(
    count_weight_bytes(target.model) // 8, dtype=torch.int64
)  # As large, unpacked.
use_huge_pages(weights.data_ptr(), weights.nbytes)
runner = target.runners.get_paged_runner(None)
sequences = {runner.create_block_table(): list(range(100, 100 + CONTEXT))}

cases = {"one read": weights.sum}
for size in SIZES:
    nodes = range(size - 1)
    tree = DraftTree(
        tuple(nodes), tuple(n // 2 - 1 for n in nodes), (DraftSource.DRAFTER,) * len(nodes)
    )
    cases[f"{size} tokens"] = partial(runner.execute_model, sequences, [tree])
times = defaultdict(list)
for _ in range(REPEAT_COUNT):
    for name, run in cases.items():
        started = time.perf_counter()
        run()
        times[name].append(time.perf_counter() - started)
for name, seconds in times.items():
    ratio = statistics.median(a / b for a, b in zip(seconds, times["one read"], strict=True))
    print(f"{name}: {statistics.median(seconds) * 1e3:.1f} ms, {ratio:.2f}x one read")
