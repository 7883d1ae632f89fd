"""`usd rank`: rank drafters by predicted speed-up for a target and a set of prompts."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from usd.cli.display import format_number, print_json, print_table, print_text, show_progress
from usd.cli.options import ChatArgs, Json, ModelArgs, Prompts, Raw, SamplingArgs
from usd.tools.prompts.reader import read_prompts

HEADERS = ("Drafter", "Tokens per pass", "Draft latency", "Memory", "Overlap", "Speed-up")


def rank(
    model_args: ModelArgs,
    draft: Annotated[list[str], Option(help="A drafter to evaluate. Repeatable.")],
    prompts: Prompts = None,
    *,
    sampling_args: SamplingArgs,
    chat_args: ChatArgs,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """Predict each drafter's speed-up over plain decoding, from one run of the target."""
    texts = read_prompts(prompts)
    options = {"max_new_tokens": 128} | sampling_args.to_options() | chat_args.to_options(raw)
    from usd.tools.rank import rank as run_rank

    draft_loaders = [model_args.create_draft_loader(name) for name in draft]
    target_args = replace(model_args, draft_dtype=None, draft_device=None, draft_revision=None)
    pair = target_args.load_pair(draft=None)
    chats = chat_args.build_chats(texts, pair.tokenizer, raw)
    with show_progress("Ranking") as report:
        ranking = run_rank(pair, draft_loaders, chats, report=report, **options)
    if as_json:
        return print_json(ranking)
    rows = [
        (
            result.name,
            format_number(result.tokens_per_pass, "{:.2f}"),
            format_number(result.pass_seconds, "{:.1f} ms", unit=1e-3),
            format_number(result.memory_bytes, "{:.0f} MB", unit=1e6),
            format_number(result.overlap, "{:.0%}"),
            "failed" if result.error else format_number(result.speedup, "{:.2f}x"),
        )
        for result in ranking.candidates
    ]
    print_table(HEADERS, rows)
    failures = [f"{result.name}: {result.error}" for result in ranking.candidates if result.error]
    print_text("\n".join(["", *failures, ranking.advice]))
