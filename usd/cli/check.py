"""`usd check`: verify that a pair's output on this device equals the target's."""

from typing import TYPE_CHECKING

from typer import Exit

from usd.cli.display import print_json, print_text, show_progress
from usd.cli.options import ChatArgs, Draft, Json, ModelArgs, Prompts, Raw, SamplingArgs
from usd.tools.prompts.reader import read_prompts

if TYPE_CHECKING:
    from usd.tools.check import CheckReport, TokenMismatch

DISTANCE_HELP = """\
  The distance, from 0 to 1, is the deviation of the sampled tokens from the
  target's distribution: at 0.1, its more probable tokens were over- or
  undersampled by up to 10 percentage points. False positive rate: 1 in 10,000."""
BATCH_INVARIANCE_MESSAGES = {
    True: "Batch invariant: yes. Drafts and batches leave the logits bitwise identical.",
    False: "Batch invariant: no. Drafts and batches may change the rounding of the logits.",
}


def check(
    model_args: ModelArgs,
    draft: Draft = None,
    prompts: Prompts = None,
    *,
    sampling_args: SamplingArgs,
    chat_args: ChatArgs,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """List the fast paths and test that the output is unchanged. Exits with 1 on failure."""
    texts, options = read_prompts(prompts), sampling_args.to_options() | chat_args.to_options(raw)
    from usd.tools.check import check as run_check

    pair = model_args.load_pair(draft, optimize=False)
    chats = chat_args.build_chats(texts, pair.tokenizer, raw)
    with show_progress("Checking") as report:
        result = run_check(pair, chats, report=report, **options)
    if as_json:
        print_json(result)
    else:
        _print_report(result)
    if not result.passed:
        raise Exit(1)


def _print_report(result: "CheckReport") -> None:
    for model in result.models:
        print(f"The {model.role}: {model.architecture} in {model.dtype}, on {model.device}")
        for path in model.fast_paths:
            print_text(f"  {path.name}: {'on' if path.on else f'off ({path.reason})'}")
    equal_count = result.outputs_compared - len(result.differences)
    print(f"{equal_count} of {result.outputs_compared} greedy and seeded outputs are equal.")
    for mismatch in result.differences:
        location = f"prompt {mismatch.prompt + 1}, {mismatch.test}"
        print(f"  {mismatch.cause}: {location}, {_describe_mismatch(mismatch)}")
    print(BATCH_INVARIANCE_MESSAGES[result.same_bits])
    for test in result.distributions:
        print(
            f"Distribution under {test.method}: {'passed' if test.passed else 'FAILED'} "
            f"(distance {test.distance:.3f}, limit {test.limit:.3f}, {test.tokens} tokens)"
        )
    print(DISTANCE_HELP)
    print("Passed." if result.passed else "FAILED: the output differs from the target's.")


def _describe_mismatch(mismatch: "TokenMismatch") -> str:
    position, expected, actual = mismatch.position, mismatch.expected, mismatch.got
    if actual is None:
        return f"stops after {position} tokens, where the target continues with {expected!r}"
    if expected is None:
        return f"continues with {actual!r}, where the target stops after {position} tokens"
    return (
        f"token {position + 1} is {actual!r}, expected {expected!r}; "
        f"logit gap {mismatch.logit_gap:.4f}, rounding tolerance {mismatch.tolerance:.4f}"
    )
