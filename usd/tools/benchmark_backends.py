"""The generation modes that the benchmark compares, behind one interface."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria

from usd.api.options import get_generate_options
from usd.api.pair import Pair
from usd.api.prompt_encoding import Prompt, encode_prompt, pad_prompts

MODES = (
    "usd-text",
    "usd-intersection",
    "usd-plain",
    "transformers-plain",
    "transformers-lookup",
    "transformers-assisted",
    "transformers-static",
)
_DRAFTER_MODES = ("usd-intersection", "transformers-assisted")
_UNBATCHED_MODES = ("transformers-lookup", "transformers-assisted")


@dataclass(frozen=True)
class RunResult:
    outputs: list[list[int]]
    pass_count: int  # The target's forward passes, summed over the rows.
    seconds: float
    first_token_seconds: float

    @property
    def token_count(self) -> int:
        return sum(map(len, self.outputs))


# Generates one batch, given its prompts, a seed and the generation options.
BenchmarkBackend = Callable[[Sequence[Prompt], int, Mapping[str, Any]], RunResult]


def get_available_modes(pair: Pair, batch_size: int) -> list[str]:
    excluded = [
        *(_DRAFTER_MODES if pair.draft_model is None else ()),
        *(_UNBATCHED_MODES if batch_size > 1 else ()),
        *(() if pair.model.device.type == "cuda" else ("transformers-static",)),
    ]
    return [mode for mode in MODES if mode not in excluded]


def check_modes(modes: Sequence[str], has_drafter: bool) -> None:
    for mode in modes:
        if mode not in MODES:
            raise ValueError(f"Unknown mode {mode!r}. The modes are {', '.join(MODES)}.")
        if mode in _DRAFTER_MODES and not has_drafter:
            raise ValueError(f"The mode {mode} needs a drafter.")


def create_backend(mode: str, pair: Pair) -> BenchmarkBackend:
    check_modes([mode], pair.draft_model is not None)
    library, method = mode.split("-")
    if library == "usd":
        return _UsdBackend(pair, method).run
    kwargs: dict[str, Any] = {}
    if method == "lookup":
        kwargs = {"prompt_lookup_num_tokens": 10}
    elif method == "static":
        kwargs = {"cache_implementation": "static"}
    elif method == "assisted":
        # Assisted generation mutates its drafter and caches by tokenizer, so it gets copies.
        kwargs = {"assistant_model": copy.deepcopy(pair.draft_model)}
        models = (pair.model, pair.draft_model)
        if len({model.config.get_text_config().vocab_size for model in models}) > 1:
            kwargs["tokenizer"] = copy.deepcopy(pair.tokenizer)
            kwargs["assistant_tokenizer"] = copy.deepcopy(pair.draft_tokenizer)
    return _TransformersBackend(pair, kwargs).run


@dataclass(frozen=True)
class _UsdBackend:
    pair: Pair
    method: str

    def run(self, prompts: Sequence[Prompt], seed: int, options: Mapping[str, Any]) -> RunResult:
        self.pair.clear_cache()  # No mode reuses another's cached prefixes or KV allocation.
        options = {**options, "method": self.method, "batch_size": len(prompts), "seed": seed}
        completions = self.pair.complete_many(prompts, **options)
        all_stats = [completion.stats for completion in completions]
        return RunResult(
            outputs=[completion.token_ids for completion in completions],
            pass_count=sum(stats.passes for stats in all_stats),
            seconds=max(stats.seconds for stats in all_stats),
            first_token_seconds=max(stats.first_token_seconds for stats in all_stats),
        )


@dataclass
class _TimingStreamer:
    """`generate` calls `put` with the prompt, and then with the tokens of each forward pass."""

    times: list[float] = field(default_factory=list)
    prompt_length: int = 0  # With padding.

    def put(self, token_ids: Tensor) -> None:
        self.prompt_length = self.prompt_length or token_ids.shape[-1]
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@dataclass(frozen=True)
class _TransformersBackend:
    pair: Pair
    generate_kwargs: Mapping[str, Any]

    def run(self, prompts: Sequence[Prompt], seed: int, options: Mapping[str, Any]) -> RunResult:
        model, tokenizer, streamer = self.pair.model, self.pair.tokenizer, _TimingStreamer()
        kwargs = get_generate_options(options, model.generation_config)
        stop_strings = kwargs.get("stop_strings", model.generation_config.stop_strings)
        kwargs |= {"stop_strings": None, "streamer": streamer}
        if stop_strings:  # As in a pair, they match only in the generated text.
            criterion = StopStringCriteria(tokenizer, stop_strings)
            kwargs["stopping_criteria"] = StoppingCriteriaList(
                [lambda ids, scores, **_: criterion(ids[:, streamer.prompt_length :], scores)]
            )
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            start_time = time.perf_counter()
            input_ids = [encode_prompt(prompt, model, tokenizer, options).ids for prompt in prompts]
            inputs = pad_prompts(input_ids, model)
            sequences = model.generate(**inputs, **kwargs, **self.generate_kwargs).tolist()
            seconds = time.perf_counter() - start_time
        eos = kwargs.get("eos_token_id", model.generation_config.eos_token_id)
        eos_ids = set(eos) if isinstance(eos, list) else {eos}
        outputs = [_truncate_after_eos(ids[streamer.prompt_length :], eos_ids) for ids in sequences]
        pass_count = sum(min(len(ids), len(streamer.times) - 1) for ids in outputs)
        return RunResult(outputs, pass_count, seconds, streamer.times[1] - start_time)


def _truncate_after_eos(token_ids: list[int], eos_ids: set[Any]) -> list[int]:
    end = next((index + 1 for index, token in enumerate(token_ids) if token in eos_ids), None)
    return token_ids[:end]
