"""The target generates once, and each drafter is simulated against that output."""

import usd
from usd.tools.rank import rank

target = usd.load("HuggingFaceTB/SmolLM2-1.7B-Instruct")
prompts = [[{"role": "user", "content": "Why is the sea salty?"}]]
drafts = ["openai-community/gpt2", "distilbert/distilgpt2"]
ranking = rank(target, drafts, prompts, max_new_tokens=64)

for candidate in ranking.candidates:
    print(candidate.name, candidate.error or f"{candidate.speedup:.2f}x")
print(ranking.advice)
