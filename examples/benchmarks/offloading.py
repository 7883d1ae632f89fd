"""usd over plain `generate`, with the target mostly on disk under one device map. For Linux.

    python examples/benchmarks/offloading.py PROMPTS_FILE MAX_NEW_TOKENS

A machine with memory to spare serves "the disk" from its page cache. So the second run drops the
checkpoint from that cache before each pass, as a machine that has to offload does by itself.
"""

import os
import sys
import tempfile
from pathlib import Path

from transformers.utils import cached_file

import usd
from usd.api.loading.loader import ModelLoader
from usd.tools.bench import bench
from usd.tools.prompts.reader import read_prompts, to_chat

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "openai-community/gpt2"


def compare(name, pair, prompts):
    modes = ["usd-text", "transformers-plain"]
    speculative, plain = bench(pair, prompts, modes, max_new_tokens=int(sys.argv[2])).results
    print(
        f"{name}: {plain.text_speedup:.2f}x ({speculative.tokens_per_second:.2f} and "
        f"{plain.tokens_per_second:.2f} tokens/s), "
        f"{speculative.tokens_per_pass:.2f} tokens per pass, "
        f"peaks of {speculative.peak_memory_bytes / 1e9:.2f} and "
        f"{plain.peak_memory_bytes / 1e9:.2f} GB",
        flush=True,
    )


with (
    tempfile.TemporaryDirectory() as spill,
    open(cached_file(TARGET, "model.safetensors"), "rb") as weights,
):
    # The latency profiles of these runs are not the machine's own.
    os.environ["USD_CACHE_DIR"] = spill
    target_loader, draft_loader = ModelLoader(TARGET), ModelLoader(DRAFT)
    model = target_loader.load_model(
        device_map="auto", max_memory={"cpu": "1GiB"}, offload_folder=spill
    )
    pair = usd.Pair(
        model,
        target_loader.load_tokenizer(),
        draft_loader.load_optimized_model("drafter"),
        draft_loader.load_tokenizer(),
    )
    prompts = [to_chat(prompt, pair.tokenizer) for prompt in read_prompts(Path(sys.argv[1]))]
    compare("From the page cache", pair, prompts)
    model.register_forward_pre_hook(
        lambda *_: os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    )
    compare("From the disk", pair, prompts)
