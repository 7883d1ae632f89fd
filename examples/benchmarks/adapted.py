"""Adapted drafters beside the one that they started from, in turn on each prompt, after prefill.

python examples/benchmarks/adapted.py TARGET PROMPTS_FILE DRAFT ADAPTED ...

The file is JSON Lines with the keys `task` and `prompt`.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import usd
from usd.api.loading.loader import ModelLoader
from usd.tools.prompts.reader import to_chat

target, file, *drafts = sys.argv[1:]
target_pair, pairs = usd.load(target), {}
for name in drafts:
    drafter = ModelLoader(name)
    drafter_parts = (drafter.load_optimized_model("drafter"), drafter.load_tokenizer())
    pairs[name] = usd.Pair(target_pair.model, target_pair.tokenizer, *drafter_parts)
    pairs[name].prepare()
    pairs[name].complete("Once upon a time", max_new_tokens=48)

totals = defaultdict(lambda: np.zeros(3))  # Tokens, passes and seconds, by task and drafter.
for seed, row in enumerate(map(json.loads, Path(file).read_text(encoding="utf-8").splitlines())):
    chat, texts = to_chat(row["prompt"], target_pair.tokenizer), set()
    for name in drafts[:: -1 if seed % 2 else 1]:
        completion = pairs[name].complete(chat, max_new_tokens=128, temperature=0.7, seed=seed)
        stats = completion.stats
        texts.add(completion.text)
        for task in (row["task"], "all"):
            totals[task, name] += (
                stats.tokens,
                stats.passes,
                stats.seconds - stats.first_token_seconds,
            )
    if len(texts) > 1:
        print(f"The texts for line {seed + 1} differ.")
for (task, name), (tokens, passes, seconds) in sorted(totals.items()):
    first = totals[task, drafts[0]]
    ratio = tokens / seconds / (first[0] / first[2])
    print(f"{task}, {name}: {tokens / passes:.2f} tokens per pass, {ratio:.2f}x")
