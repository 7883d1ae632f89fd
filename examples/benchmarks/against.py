"""usd beside its own plain decoding and another checkout of usd, in turn on each batch of prompts.

python examples/benchmarks/against.py TARGET DRAFT PROMPTS_FILE [--checkout DIRECTORY] ...

Each checkout runs in a process of its own. Times include prefill.
`--llama NAME=URL` adds a llama-server that you have started on this machine, with the same target.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

REPOSITORY_ROOT = Path(__file__).parents[2]


def serve(target, draft):
    """Uses only what every checkout has."""
    import usd

    pair = usd.load(target, draft)
    pair.complete("Warm up", max_new_tokens=8)
    print(flush=True)
    for line in sys.stdin:
        prompts, options = json.loads(line)
        pair.clear_cache()
        started = time.perf_counter()
        stats = [item.stats for item in pair.complete_many(prompts, **options)]
        seconds, first = time.perf_counter() - started, max(s.first_token_seconds for s in stats)
        counts = [sum(item.tokens for item in stats), sum(item.passes for item in stats)]
        print(json.dumps([*counts, seconds, first]), flush=True)


def start_checkout(directory, target, draft):
    command, pipe = [sys.executable, __file__, "--serve", target, draft], subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": str(directory)}
    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
    worker.stdout.readline()

    def run(prompts, options):
        print(json.dumps([prompts, options]), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    return run


def connect_llama_server(url, tokenizer):
    """Gets the ids that usd computes, and samples as usd does by default: from the top 50."""
    opener = build_opener(ProxyHandler({}))  # The server is local, whatever the environment says.

    def encode(prompt):
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)

    def complete(prompt, options):
        body = {
            "prompt": encode(prompt),
            "n_predict": options["max_new_tokens"],
            "temperature": options["temperature"],
            "seed": options["seed"],
            "top_k": 50,
            "samplers": ["top_k", "temperature"],
            "cache_prompt": False,
        }
        headers = {"Content-Type": "application/json"}
        request = Request(f"{url.rstrip('/')}/completion", json.dumps(body).encode(), headers)
        with opener.open(request) as response:
            return json.load(response)["timings"]

    def run(prompts, options):
        started = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            timings = list(pool.map(lambda item: complete(item, options), prompts))
        seconds, tokens = time.perf_counter() - started, sum(t["predicted_n"] for t in timings)
        passes = tokens - sum(item.get("draft_n_accepted", 0) for item in timings)
        return [tokens, passes, seconds, max(item["prompt_ms"] for item in timings) / 1000]

    run(["Warm up"], {"max_new_tokens": 8, "temperature": 0, "seed": 0})
    return run


def parse_named_url(text):
    name, _, url = text.partition("=")
    if not (name and url.startswith(("http://", "https://"))):
        raise argparse.ArgumentTypeError(f"expected NAME=http://HOST:PORT, not {text!r}")
    return name, url


def main():
    from transformers import AutoTokenizer

    from usd.tools.prompts.reader import read_prompts, to_chat

    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("target", "draft", "prompts"):
        parser.add_argument(name)
    parser.add_argument("--checkout", help="The directory of another version of usd.")
    parser.add_argument(
        "--llama", type=parse_named_url, action="append", default=[], metavar="NAME=URL"
    )
    parser.add_argument("--no-plain", action="store_true")
    parser.add_argument("--first", type=int, default=15, help="The first prompt's number.")
    parser.add_argument("--count", type=int, default=7)
    parser.add_argument("--together", type=int, default=1, help="Prompts in one call.")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, action="append")
    arguments = parser.parse_args()

    tokenizer, texts = (
        AutoTokenizer.from_pretrained(arguments.target),
        read_prompts(Path(arguments.prompts)),
    )
    prompts = [to_chat(item, tokenizer) for item in texts[arguments.first - 1 :][: arguments.count]]
    modes = {"usd": (run_usd := start_checkout(REPOSITORY_ROOT, arguments.target, arguments.draft))}
    if not arguments.no_plain:
        modes["plain"] = lambda batch, options: run_usd(batch, options | {"method": "plain"})
    if arguments.checkout:
        modes["checkout"] = start_checkout(arguments.checkout, arguments.target, arguments.draft)
    modes |= {
        f"llama.cpp {name}": connect_llama_server(url, tokenizer) for name, url in arguments.llama
    }
    for temperature in arguments.temperature or [0.7]:
        runs = defaultdict(list)
        for turn, start in enumerate(range(0, len(prompts), arguments.together)):
            options = {
                "max_new_tokens": arguments.tokens,
                "temperature": temperature,
                "seed": start,
            }
            for name in list(modes)[:: -1 if turn % 2 else 1]:
                runs[name].append(modes[name](prompts[start : start + arguments.together], options))
        totals = {name: list(map(sum, zip(*item, strict=True))) for name, item in runs.items()}
        usd_rate = totals["usd"][0] / totals["usd"][2]
        for name, (tokens, passes, seconds, first) in totals.items():
            print(
                f"T={temperature} {name}: {tokens / seconds:.1f} tokens/s, usd is "
                f"{usd_rate * seconds / tokens:.2f}x; {tokens / passes:.2f} tokens per pass; "
                f"{first:.1f} of {seconds:.1f} s before first tokens",
                flush=True,
            )


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
