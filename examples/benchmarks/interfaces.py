"""Tokens a second through each interface, on short and long prompts and outputs, and in a batch.

python examples/benchmarks/interfaces.py TEXT_FILE [PROMPT,OUTPUT,BATCH ...]
"""

import subprocess
import sys
import time
from itertools import product
from pathlib import Path

from transformers import pipeline

import usd
from usd.api.loading.loader import ModelLoader

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"

target_loader, draft_loader = ModelLoader(TARGET), ModelLoader(DRAFT)
pair = usd.Pair(
    target_loader.load_model(),
    target_loader.load_tokenizer(),
    draft_loader.load_model(),
    draft_loader.load_tokenizer(),
)
pair.complete("Warm up", max_new_tokens=4)
pipe = pipeline("text-generation", model=pair.model, tokenizer=pair.tokenizer, device="cpu")
ids = pair.tokenizer(Path(sys.argv[1]).read_text(encoding="utf-8"), verbose=False).input_ids


def encode_texts(texts):
    return pair.tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")


def run_transformers(texts, options):
    pair.model.generate(**encode_texts(texts), **{k: v for k, v in options.items() if k != "seed"})


def run_usd_generate(texts, options):
    inputs = encode_texts(texts)
    drafting = {"assistant_model": pair.draft_model, "assistant_tokenizer": pair.draft_tokenizer}
    usd.generate(pair.model, **inputs, tokenizer=pair.tokenizer, **drafting, **options)


INTERFACES = {
    "transformers": run_transformers,
    "plain": lambda texts, options: pair.complete_many(texts, method="plain", **options),
    "complete": lambda texts, options: pair.complete_many(texts, **options),
    "stream": lambda texts, options: list(pair.stream(texts[0], **options)),
    "generate": run_usd_generate,
    "pipeline": lambda texts, options: pipe(
        texts, custom_generate=pair, batch_size=len(texts), **options
    ),
}

sizes = [tuple(map(int, argument.split(","))) for argument in sys.argv[2:]]
for prompt, output, rows in sizes or [
    *product((20, 4000), (8, 1000), (1,)),
    (20, 8, 32),
    (20, 128, 32),
]:
    texts = [pair.tokenizer.decode(ids[row * prompt :][:prompt]) for row in range(rows)]
    options = {"max_new_tokens": output, "do_sample": True, "temperature": 0.7, "top_k": 50}
    options |= {"suppress_tokens": [pair.tokenizer.eos_token_id], "seed": 0}
    rates = {}
    for name, call in INTERFACES.items():
        if rows == 1 or name != "stream":
            pair.clear_cache()
            started = time.perf_counter()
            call(texts, options)
            rates[name] = round(rows * output / (time.perf_counter() - started), 1)
    print(f"prompt {prompt}, output {output}, batch {rows}: {rates}", flush=True)

# The command has no way to rule out an EOS, so its output may end early.
command = [sys.executable, "-m", "usd", "generate", "--target", TARGET, "--draft", DRAFT, "--raw"]
for prompt, output in ((20, 8), (4000, 1000)):
    options = ["--max-new-tokens", str(output), "--temperature", "0.7", "--seed", "0"]
    text, started = pair.tokenizer.decode(ids[:prompt]), time.perf_counter()
    process = subprocess.run([*command, *options], input=text, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    print(f"command line, prompt {prompt}: {process.stderr.strip()}; {seconds:.1f} s in all")
