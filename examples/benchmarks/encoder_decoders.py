"""BART with a drafter of another family, and Whisper with a smaller Whisper, beside `generate`.

python examples/benchmarks/encoder_decoders.py ARTICLES_FILE SPEECH.wav    (16 kHz, mono, 16 bits)
"""

import sys
import time
import wave
from pathlib import Path

import numpy as np
from transformers import AutoProcessor, WhisperForConditionalGeneration

import usd
from usd.api.loading.loader import ModelLoader
from usd.tools.bench import bench
from usd.tools.prompts.reader import read_prompts
from usd.worker.hf_cache_model_runner import HFCacheModelRunner

target_loader, draft_loader = (
    ModelLoader("facebook/bart-large-cnn"),
    ModelLoader("distilbert/distilgpt2"),
)
pair = usd.Pair(
    target_loader.load_model(),
    target_loader.load_tokenizer(),
    draft_loader.load_model(),
    draft_loader.load_tokenizer(),
)
modes = ["usd-text", "usd-plain", "transformers-plain"]
for result in bench(pair, read_prompts(Path(sys.argv[1])), modes, max_new_tokens=128).results:
    print(
        f"BART, {result.mode}: {result.tokens_per_second:.1f} tokens/s, "
        f"{result.tokens_per_pass:.2f} per pass, usd-text {result.text_speedup:.2f}x, "
        f"{result.greedy_agreement:.0%} agree"
    )

model, drafter = (
    WhisperForConditionalGeneration.from_pretrained(f"openai/whisper-{size}")
    for size in ("small", "tiny")
)
with wave.open(sys.argv[2]) as file:
    audio = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
processor = AutoProcessor.from_pretrained("openai/whisper-small")
features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
usd.generate(model, features, assistant_model=drafter, language="en", max_new_tokens=4)

runners, run = [], HFCacheModelRunner.execute_model
HFCacheModelRunner.execute_model = lambda self, *arguments: (
    runners.append(self) or run(self, *arguments)
)
times = [time.perf_counter()]
expected = model.generate(features, language="en")
times.append(time.perf_counter())
actual = usd.generate(model, features, assistant_model=drafter, language="en")
times.append(time.perf_counter())
plain, usd_seconds = np.diff(times)
print(
    f"Whisper: {plain / usd_seconds:.2f}x ({plain:.1f} s and {usd_seconds:.1f} s), "
    f"{actual.shape[1]} tokens, "
    f"{actual.shape[1] / runners.count(runners[0]):.2f} per pass, equal: {actual.equal(expected)}"
)
