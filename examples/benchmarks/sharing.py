"""What requests gain by sharing a pair: passes between threads, a prefix, and memory.

python examples/benchmarks/sharing.py TARGET DRAFT PROMPTS_FILE
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import usd
from usd.tools.prompts.reader import read_prompts, to_chat

pair, texts = usd.load(*sys.argv[1:3]), read_prompts(Path(sys.argv[3]))
short = sorted(texts, key=len)[:60]
filler = pair.tokenizer(" ".join(texts), verbose=False).input_ids
options = {"max_new_tokens": 64, "temperature": 0.7, "seed": 0}
pair.complete("Warm up", max_new_tokens=8)


def timed(work):
    pair.clear_cache()
    started = time.perf_counter()
    stats = [item.stats for item in work()]
    return stats, time.perf_counter() - started


rates = {"threads": 0.0, "list": 0.0}
with ThreadPoolExecutor(8) as threads:
    ways = {
        "threads": lambda chats: threads.map(lambda chat: pair.complete(chat, **options), chats),
        "list": lambda chats: pair.complete_many(chats, **options | {"seed": [0] * 8}),
    }
    # Several sets of prompts, since a set takes as many rounds as its unluckiest request.
    for turn in range(7):
        chats = [to_chat(item, pair.tokenizer) for item in short[turn::7][:8]]
        for name in list(ways)[:: -1 if turn % 2 else 1]:
            stats, seconds = timed(partial(ways[name], chats))
            rates[name] += sum(item.tokens for item in stats) / seconds
print(f"8 threads over complete_many: {rates['threads'] / rates['list']:.2f}x")

system = pair.tokenizer.decode(filler[:600])
chats = [to_chat(item, pair.tokenizer, system=system) for item in short]
stats, seconds = timed(lambda: pair.complete_many(chats, max_new_tokens=16))
encoded = pair.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
distinct = len({tuple(ids[: end + 1]) for ids in encoded for end in range(len(ids))})
read = sum(item.prompt_tokens - item.cached_tokens for item in stats)
print(f"60 prompts after 600 shared tokens: {seconds:.1f} s, {read / distinct:.2f}x distinct read")


def megabytes(prompts):
    timed(lambda: pair.complete_many(prompts, max_new_tokens=16))
    kv_caches = (item.runners.get_paged_runner(None).kv_cache for item in pair.get_workers())
    return sum(buffer.nbytes for store in kv_caches for buffer in store.buffers) / 1e6


long, rest = [filler[:4000]], short[:31]
alone, together = megabytes(long) + megabytes(rest), megabytes(long + rest)
print(f"1 long and 31 short prompts: {together:.0f} MB, {together / alone:.2f}x the two alone")
