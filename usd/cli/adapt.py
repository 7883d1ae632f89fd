"""`usd adapt`: distill the target into a drafter."""

from pathlib import Path
from typing import Annotated

from typer import Option

from usd.cli.display import is_main_process, print_json, print_table, print_text, show_progress
from usd.cli.options import ChatArgs, Json, ModelArgs, Raw, SamplingArgs
from usd.tools.prompts.reader import read_prompts


def adapt(
    model_args: ModelArgs,
    draft: Annotated[str, Option(help="The initial drafter, in the same forms as --target.")],
    prompts: Annotated[Path, Option(metavar="FILE", help="Representative prompts or chat logs.")],
    output: Annotated[Path, Option(metavar="DIR", help="A new directory, or a run to resume.")],
    minutes: Annotated[float, Option(min=0.01, help="Time budget, including earlier runs.")] = 30,
    *,
    sampling_args: SamplingArgs,
    chat_args: ChatArgs,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """Train a copy of a drafter on the target's responses to your prompts."""
    texts, options = read_prompts(prompts), sampling_args.to_options() | chat_args.to_options(raw)
    from usd.core.process_group import ProcessGroup
    from usd.tools.adapt import adapt as run_adapt
    from usd.tools.adapt.output_directory import read_manifest

    if ProcessGroup.init_world().is_main_process:  # Also assigns each rank its GPU.
        read_manifest(output)  # Validates `output` before the models load.
    pair = model_args.load_pair(draft)
    chats = chat_args.build_chats(texts, pair.tokenizer, raw)
    with show_progress("Adapting") as report:
        result = run_adapt(pair, chats, output, minutes=minutes, report=report, **options)
    if not is_main_process():
        return
    if as_json:
        return print_json(result)
    print(
        f"{result.answers} responses of {result.answer_tokens} tokens "
        f"in {result.minutes:.1f} minutes. On {result.kept_back} validation prompts:"
    )
    rows = [
        (name, f"{metrics.tokens_per_pass:.2f}", f"{metrics.speedup:.2f}x")
        for name, metrics in (("Before", result.before), ("After", result.after))
    ]
    print_table(("", "Tokens per pass", "Predicted speed-up"), rows)
    if result.gained:
        print_text(f"Use it with --draft {output}")
    else:
        print_text(f"No improvement, so {output} contains the original drafter.")
