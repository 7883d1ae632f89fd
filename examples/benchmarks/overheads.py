"""A pair's overheads beyond its forward passes: memory, engine time, and time to start a call.

python examples/benchmarks/overheads.py TARGET DRAFT [PROMPTS_FILE]
"""

import resource
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch

import usd
from usd.api.loading.loader import ModelLoader
from usd.tools.prompts.reader import read_prompts, to_chat
from usd.worker.layer_replacement import count_weight_bytes
from usd.worker.packed_forward import PackedForward

passes, kv_caches = [], set()
forward = PackedForward.__call__


def time_forward(self, kv_cache, batch):
    started = time.perf_counter()
    logits = forward(self, kv_cache, batch)
    passes.append((started, time.perf_counter() - started))
    kv_caches.add(kv_cache)
    return logits


target, draft = sys.argv[1:3]
file = Path(sys.argv[3]) if sys.argv[3:] else None
imports = psutil.Process().memory_info().rss
pair = usd.load(target, draft)
pair.complete("Warm up", max_new_tokens=4)
PackedForward.__call__ = time_forward
prompts = [to_chat(item, pair.tokenizer) for item in read_prompts(file)]
all_stats = [
    pair.complete(item, max_new_tokens=128, temperature=0.7, seed=0).stats for item in prompts
]
total, prefill = (
    sum(item.seconds for item in all_stats),
    sum(item.first_token_seconds for item in all_stats),
)
outside = total - sum(seconds for _, seconds in passes)
print(f"Time outside the passes: {outside / total:.1%}, with {prefill / total:.0%} in prefill")

peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - imports
held = count_weight_bytes(pair.model) + count_weight_bytes(pair.draft_model)
held += sum(buffer.nbytes for kv_cache in kv_caches for buffer in kv_cache.buffers)
print(f"Peak memory: {peak / 1e9:.2f} GB, {peak / held:.2f}x its weights and KV caches")

filler = " ".join(map(str, read_prompts(None)))
ids = pair.tokenizer(filler * 20, verbose=False).input_ids
for length in (20, min(4000, pair.get_workers()[0].limits.max_model_len - 256)):
    passes.clear()
    text = pair.tokenizer.decode(ids[:length]) + "\n\nOnce upon a time"
    ends = [pair.tokenizer.eos_token_id]
    called = time.perf_counter()
    stats = pair.complete(
        text, max_new_tokens=192, temperature=0.7, seed=0, suppress_tokens=ends
    ).stats
    inside = sum(seconds for start, seconds in passes if start > called + stats.first_token_seconds)
    outside = stats.seconds - stats.first_token_seconds - inside
    print(
        f"Outside the passes after {length} tokens: {outside / 192 * 1e3:.1f} ms a token, "
        f"{outside / stats.passes * 1e3:.1f} ms a step"
    )

tokenizers = {"tokenizer": pair.tokenizer, "assistant_tokenizer": pair.draft_tokenizer}
del pair
model, drafter = ModelLoader(target).load_model(), ModelLoader(draft).load_model()
waits, target_passes = [], []
for _ in range(8):
    passes.clear()
    called = time.perf_counter()
    usd.generate(
        model, torch.tensor([[9]]), assistant_model=drafter, max_new_tokens=1, **tokenizers
    )
    waits.append(passes[-1][0] - called)
    target_passes.append(passes[-1][1])
wait, one = statistics.median(waits[1:]), statistics.median(target_passes[1:])
print(f"A later usd.generate call waits {wait * 1e3:.0f} ms; a pass takes {one * 1e3:.0f} ms")
