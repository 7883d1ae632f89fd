"""Every GPU check and benchmark. Run it from a checkout, with the test extra installed.

    python examples/benchmarks/gpu.py TARGET DRAFT [PROMPTS_FILE]

TARGET and DRAFT are hub names or directories; for models that are in memory, call `measure`.
Without a CUDA device it rehearses the same steps at toy sizes.
"""

import copy
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import torch

import usd
from usd.api.loading.loader import ModelLoader
from usd.core.sampling_transform import SamplingTransform
from usd.sampling import dispatch, sampler
from usd.tools.bench import bench
from usd.tools.check import check
from usd.tools.prompts.reader import read_prompts, to_chat

GPU = torch.cuda.is_available()
TOKENS, CONTEXT, REPEATS, PROMPTS = (256, 8000, 200, 4) if GPU else (4, 100, 1, 1)
# These need no hub.
TESTS = [
    "tests/api/test_hf_generate.py",
    "tests/sampling/test_distribution.py",
    "tests/sampling/test_triton_kernels.py",
    "tests/kernels/triton/test_attention.py",
]
TESTS += ["tests/worker/test_real_gpu.py", "tests/worker/test_paged_model_runner.py"]
TESTS += ["tests/models/test_families.py", "tests/layers/test_rms_norm.py"]
WITHOUT_HUB = "not (pipeline or whisper or across_tokenizers)"


def run_tests():
    command = [sys.executable, "-m", "pytest", "-q", *TESTS, "-k", WITHOUT_HUB, "-m", "not slow"]
    environment = os.environ | {"USD_TEST_DEVICE": "cuda" if GPU else "cpu"}
    return subprocess.run(command if GPU else [*command, "--co", "-qq"], env=environment).returncode


def time_sampler(device):
    logits = 3 * torch.randn(32, 131072 if GPU else 999, dtype=torch.bfloat16).to(device)
    metadata = [
        sampler.SamplingMetadata(SamplingTransform(temperature=0.8, top_p=0.9), True, row, row)
        for row in range(32)
    ]

    def measure_seconds(select_tokens):
        select_tokens(metadata, logits, None).tolist()
        started = time.perf_counter()
        for _ in range(REPEATS):
            tokens = select_tokens(metadata, logits, None)
        tokens.tolist()  # Synchronizes with the device.
        return (time.perf_counter() - started) / REPEATS

    kernel_seconds = measure_seconds(dispatch.select_tokens)
    speedup = measure_seconds(sampler.select_tokens) / kernel_seconds
    print(f"Sampling 32 nodes: {kernel_seconds * 1e3:.3f} ms, {speedup:.1f}x torch")


def compare(name, pair, prompts, others, rows=1):
    batches = [prompts[index % len(prompts)] for index in range(max(rows, PROMPTS))]
    options = {"max_new_tokens": TOKENS, "temperature": 0.8, "batch_size": rows}
    for result in bench(pair, batches, ["usd-text", *others], **options).results:
        crashes = f"; failed: {set(result.failures)}" if result.failures else ""
        rates = (
            result.tokens_per_second or 0,
            result.tokens_per_pass or 0,
            result.text_speedup or 0,
        )
        figures = "{:.1f} tokens/s, {:.2f} tokens per pass, usd is {:.2f}x".format(*rates)
        print(f"{name}, {result.mode}: {figures}{crashes}", flush=True)


def measure(model, tokenizer, draft_model, draft_tokenizer, texts):
    """Prints the figures, and returns whether all checks passed."""
    print(torch.cuda.get_device_name() if GPU else "No CUDA device: these figures mean nothing.")
    failed = run_tests()
    time_sampler(model.device)
    parts = (model, tokenizer, draft_model, draft_tokenizer)
    pair = usd.Pair(*parts)
    prompts = [to_chat(text, tokenizer) for text in texts]
    first = pair.complete(prompts[0], max_new_tokens=TOKENS).stats.first_token_seconds
    print(f"First token, {first:.1f} s after loading")
    check_report = check(
        pair, prompts[: 2 * PROMPTS], max_new_tokens=max(4, TOKENS // 4), top_p=0.9
    )
    for report in check_report.models:
        for path in report.fast_paths:
            print(f"The {report.role}'s {path.name}: {path.reason or 'on'}")
    causes = Counter(result.cause for result in check_report.differences)
    print(f"Mismatches in {check_report.outputs_compared} outputs in {model.dtype}: {dict(causes)}")
    compare("Batch 1", pair, prompts, ["usd-plain", "transformers-assisted", "transformers-static"])
    compare("Batch 8", pair, prompts, ["usd-plain", "transformers-static"], rows=8)
    compare("Batch 64", pair, prompts, ["usd-plain"], rows=64 if GPU else 3)
    long = tokenizer(" ".join(map(str, texts)) * 50, verbose=False).input_ids[: CONTEXT - TOKENS]
    compare("Long context", pair, [tokenizer.decode(long)], ["usd-plain"])
    compiled = usd.Pair(*parts, compile=True)
    compare("Compiled, batch 1", compiled, prompts, ["usd-plain", "transformers-static"])
    compare("Compiled, batch 8", compiled, prompts, ["transformers-static"], rows=8)
    split_pair = usd.Pair(model, tokenizer, copy.deepcopy(draft_model).cpu(), draft_tokenizer)
    split = check(split_pair, prompts[:2], max_new_tokens=max(4, TOKENS // 4))
    print(f"A drafter on the CPU passes the check: {split.passed}")
    return not failed and check_report.passed and split.passed


def main(target, draft, prompts_file=None):
    target_loader, draft_loader = ModelLoader(target), ModelLoader(draft)
    texts = read_prompts(prompts_file and Path(prompts_file))
    return not measure(
        target_loader.load_model(),
        target_loader.load_tokenizer(),
        draft_loader.load_model(),
        draft_loader.load_tokenizer(),
        texts,
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
