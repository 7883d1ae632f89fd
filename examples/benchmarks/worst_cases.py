"""usd's `text` method over its own `plain`, where speculation has little or nothing to gain.

python examples/benchmarks/worst_cases.py PROMPTS_FILE

The file should hold 32 prompts.
"""

import sys
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM

import usd
from usd.api.loading.loader import ModelLoader
from usd.tools.bench import bench
from usd.tools.prompts.reader import read_prompts, to_chat

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"

pair = usd.load(TARGET, DRAFT)
prompts = [to_chat(text, pair.tokenizer) for text in read_prompts(Path(sys.argv[1]))]
random = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DRAFT)).eval()
larger = ModelLoader("openai-community/gpt2-large").load_optimized_model("drafter")
cases = {
    "a random drafter": (random, 7, {"temperature": 0.7}),
    "a drafter larger than the target": (larger, 7, {"temperature": 0.7}),
    "temperature 1.5": (pair.draft_model, 7, {"temperature": 1.5, "top_k": 0}),
    "a batch of 32": (pair.draft_model, 32, {"temperature": 0.7, "batch_size": 32}),
}
for name, (drafter, count, options) in cases.items():
    case = usd.Pair(pair.model, pair.tokenizer, drafter, pair.draft_tokenizer)
    result = bench(case, prompts[:count], ["usd-text", "usd-plain"], max_new_tokens=128, **options)
    text, plain = result.results
    print(
        f"{name}: {result.gain_from_speculation:.2f}x "
        f"({text.tokens_per_second:.1f} and {plain.tokens_per_second:.1f} tokens/s, "
        f"{text.tokens_per_pass:.2f} tokens per pass)",
        flush=True,
    )
