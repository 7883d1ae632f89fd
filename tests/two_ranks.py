"""Run by test_scaling_out.py under torchrun. Rank 1 is delayed, and is killed at the end."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

import usd

PROMPTS = ["Hi", "A longer prompt, to make the rows unequal", "One two one two one"]


def generate_seeded(pair, **drafting):
    options = {"max_new_tokens": 10, **drafting}
    ids = torch.tensor([[5, 6, 7]])
    output_ids = usd.generate(pair.model, ids, assistant_model=pair.draft_model, **options)
    batches = [
        pair.complete_many(PROMPTS, **options, **sampling)
        for sampling in ({}, {"top_k": 9, "seed": 1})
    ]
    return [output_ids.tolist(), *([result.token_ids for result in batch] for batch in batches)]


def generate_by_rejection(pair):
    options = {"method": "intersection", "num_assistant_tokens": 3, "temperature": 0.5, "seed": 1}
    return [
        result.token_ids for result in pair.complete_many(PROMPTS, max_new_tokens=10, **options)
    ]


def main(target, draft, output_directory):
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    pair = usd.load(target, draft, tensor_parallel=True)

    def delay_by_rank(ids, scores):
        time.sleep(0.02 * rank)
        return scores

    def kill_second_rank(ids, scores):
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)
        return scores

    unseeded = pair.complete("Hi", temperature=0.2, max_new_tokens=20, num_assistant_tokens=3)
    results = {
        "seeded": generate_seeded(pair, logits_processor=[delay_by_rank], num_assistant_tokens=3),
        "by_rejection": generate_by_rejection(pair),
        "unseeded": unseeded.token_ids,
        "accepted": unseeded.stats.accepted,
        "ragged": [result.token_ids for result in pair.complete_many(PROMPTS, max_new_tokens=10)],
    }
    Path(output_directory, f"{rank}.json").write_text(json.dumps(results))
    pair.complete("Hi", logits_processor=[kill_second_rank])
    Path(output_directory, "survived").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
