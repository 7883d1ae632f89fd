"""`usd bench`: benchmark usd against transformers."""

from collections import Counter
from typing import Annotated

from typer import Option

from usd.cli.display import format_number, print_json, print_table, print_text, show_progress
from usd.cli.options import ChatArgs, Draft, Json, ModelArgs, Prompts, Raw, SamplingArgs
from usd.tools.prompts.reader import read_prompts


def bench(
    model_args: ModelArgs,
    draft: Draft = None,
    prompts: Prompts = None,
    *,
    sampling_args: SamplingArgs,
    chat_args: ChatArgs,
    mode: Annotated[
        list[str] | None, Option(help="Run only this mode, such as usd-text. Repeatable.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Prompts per batch.")] = 1,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """Benchmark usd and transformers (128 tokens per prompt) and refresh the latency profiles."""
    texts = read_prompts(prompts)
    options = {"max_new_tokens": 128} | sampling_args.to_options() | chat_args.to_options(raw)
    from usd.tools.bench import bench as run_bench
    from usd.tools.benchmark_backends import check_modes

    check_modes(mode or [], draft is not None)
    is_usd_only = bool(mode) and all(name.startswith("usd") for name in mode or [])
    pair = model_args.load_pair(draft, optimize=is_usd_only)
    chats = chat_args.build_chats(texts, pair.tokenizer, raw)
    with show_progress("Benchmarking") as report:
        benchmark = run_bench(pair, chats, mode, batch_size=batch_size, report=report, **options)
    if as_json:
        return print_json(benchmark)
    rows = [
        {
            "Mode": result.mode,
            "Tokens/s": format_number(result.tokens_per_second, "{:.1f}"),
            "After prefill": format_number(result.tokens_per_second_after_prefill, "{:.1f}"),
            "First token": format_number(result.first_token_seconds, "{:.2f} s"),
            "Per pass": format_number(result.tokens_per_pass, "{:.2f}"),
            "Setup": format_number(result.setup_seconds, "{:.1f} s"),
            "Peak memory": format_number(result.peak_memory_bytes, "{:.1f} GB", unit=1e9),
            "Failed": str(len(result.failures)),
            "Greedy match": format_number(result.greedy_agreement, "{:.0%}"),
            "usd-text speed-up": format_number(result.text_speedup, "{:.2f}x"),
        }
        for result in benchmark.results
    ]
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    print("\nGain from speculation:", format_number(benchmark.gain_from_speculation, "{:.2f}x"))
    print("Gain from faster passes:", format_number(benchmark.gain_from_passes, "{:.2f}x"))
    for result in benchmark.results:
        for failure, count in Counter(result.failures).items():
            print_text(f"{result.mode} failed {count}x with {failure}")
