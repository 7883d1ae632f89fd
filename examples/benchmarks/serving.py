"""`usd serve` beside the pair that it wraps and beside other servers, in turn on each batch.

python examples/benchmarks/serving.py TARGET DRAFT PROMPTS_FILE --case CLIENTS TURNS MODES ...

MODES is a list such as `pair,llama`. `pair` is built in. `--other NAME URL JSON` adds a server that
you have started on this machine with the same target, and further fields for its requests.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path

import openai

import usd
from usd.tools.prompts.reader import read_prompts, to_chat

SAMPLING = {"temperature": 0.7, "top_p": 1.0, "seed": 0}


def create_stream_function(url, model, extra):
    client = openai.OpenAI(base_url=url, api_key="-", max_retries=0)
    fields = {"model": model, "stream": True, "stream_options": {"include_usage": True}, **SAMPLING}
    return lambda chat, tokens, **more: client.chat.completions.create(
        messages=chat, max_tokens=tokens, extra_body=extra, **fields, **more
    )


def create_server_runner(stream):
    def count(chat, tokens):
        return [item.usage for item in stream(chat, tokens) if item.usage][-1].completion_tokens

    def run(chats, tokens):
        with ThreadPoolExecutor(len(chats)) as clients:
            return sum(clients.map(count, chats, [tokens] * len(chats)))

    return run


def create_pair_runner(pair):
    def run(chats, tokens):
        options = SAMPLING | {"max_new_tokens": tokens, "top_k": 0, "seed": [0] * len(chats)}
        return sum(len(item.step.tokens) for item in pair.progress(chats, **options))

    return run


def measure_longest_pause(stream, tokenizer, texts):
    long = tokenizer.decode(tokenizer(" ".join(texts), verbose=False).input_ids[:3970])
    endless = {"logit_bias": {str(tokenizer.eos_token_id): -100}}
    with stream(to_chat("Tell a story.", tokenizer), 2000, **endless) as chunks:
        next(chunks)
        with ThreadPoolExecutor(1) as other:
            times = [time.perf_counter()]
            prefill = other.submit(lambda: list(stream(to_chat(long, tokenizer), 1)))
            while not prefill.done():
                next(chunks)
                times.append(time.perf_counter())
    pause, whole = max(b - a for a, b in pairwise(times)), times[-1] - times[0]
    print(
        f"While {prefill.result()[-1].usage.prompt_tokens} tokens are prefilled in {whole:.1f} s, "
        f"another stream pauses for {pause:.2f} s at most: {pause / whole:.1%}"
    )


def compare(modes, prompts, clients, turns, tokens):
    totals = defaultdict(lambda: [0, 0.0])
    for turn in range(turns):
        chats = list(islice(prompts, clients))  # New ones, which no server has in its cache.
        for name in list(modes)[:: -1 if turn % 2 else 1]:
            started = time.perf_counter()
            totals[name][0] += modes[name](chats, tokens)
            totals[name][1] += time.perf_counter() - started
    rates = {name: count / seconds for name, (count, seconds) in totals.items()}
    for name, rate in rates.items():
        ratio = rates["usd serve"] / rate
        print(
            f"{clients} clients, {name}: {rate:.1f} tokens/s, usd serve is {ratio:.2f}x", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("target", "draft", "prompts"):
        parser.add_argument(name)
    parser.add_argument("--case", nargs=3, action="append", default=[])
    parser.add_argument("--other", nargs=3, action="append", default=[])
    parser.add_argument("--pause", action="store_true", help="Time a stream beside a long prompt.")
    parser.add_argument("--first", type=int, default=15, help="The first prompt's number.")
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()

    pair, texts = usd.load(arguments.target, arguments.draft), read_prompts(Path(arguments.prompts))
    prompts = (to_chat(item, pair.tokenizer) for item in texts[arguments.first - 1 :])
    command = [sys.executable, "-m", "usd", "serve", "--target", arguments.target]
    command += ["--draft", arguments.draft, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            stream = create_stream_function(url, arguments.target, {})
            modes = {"usd serve": create_server_runner(stream), "pair": create_pair_runner(pair)}
            for name, address, extra in arguments.other:
                modes[name] = create_server_runner(
                    create_stream_function(address, arguments.target, json.loads(extra))
                )
            for run in modes.values():
                run([to_chat("Count to twenty.", pair.tokenizer)], 8)
            for clients, turns, names in arguments.case:
                chosen = {name: modes[name] for name in ("usd serve", *names.split(","))}
                compare(chosen, prompts, int(clients), int(turns), arguments.tokens)
            if arguments.pause:
                measure_longest_pause(stream, pair.tokenizer, texts)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
