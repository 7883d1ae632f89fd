"""`Pair`, the entry point for text: a target, a drafter and the engine that runs them."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from usd.api.generate_arguments import GenerateArguments
from usd.api.hf_generate import CallOptions, closing_streamer, run_generation
from usd.api.input_processor import InputProcessor
from usd.api.options import check_options
from usd.api.output_processor import Completion, Progress
from usd.api.prompt_encoding import Prompt, TokenizedPrompt, encode_prompt
from usd.api.proposer_factory import ProposerFactory, check_model, unwrap_model
from usd.api.request_handle import Submitted, stream_outputs
from usd.core.prompt_lists import check_prompts
from usd.core.request import Method, Request, SpeculativeParams
from usd.core.seeds import Seed, is_integer
from usd.engine.engine import Engine
from usd.tokenization.stop_strings import add_stop_criterion, resolve_stop_strings
from usd.worker.layer_replacement import CompilationConfig
from usd.worker.model_worker import ModelWorker
from usd.worker.worker_cache import clear_prefix_caches

DEFAULT_BATCH_SIZE = 32


class Pair:
    """`draft_tokenizer` defaults to `tokenizer`. Without `draft_model`, n-gram lookup drafts.

    A prompt is a string, which is continued without a template, a list of chat messages, or a list
    of token ids. The options are usd's own and those of transformers' `GenerationConfig`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        draft_model: Any = None,
        draft_tokenizer: Any = None,
        *,
        compile: bool = False,
        graphs: bool = True,
        cache_tokens: int | None = None,
    ) -> None:
        check_model(model, "target")
        if not callable(tokenizer):
            raise TypeError(f"A pair needs the target's tokenizer, not {type(tokenizer).__name__}.")
        check_cache_tokens(cache_tokens)
        self.model, self.tokenizer, self.cache_tokens = model, tokenizer, cache_tokens
        self.draft_model, self.draft_tokenizer = draft_model, draft_tokenizer
        self.compilation_config = CompilationConfig(compile, graphs)
        self._proposer_factory = ProposerFactory(
            tokenizer, draft_model, draft_tokenizer, self.compilation_config, cache_tokens
        )
        self._engine = Engine()

    def submit(self, prompt: Prompt, **options: Any) -> Submitted:
        """Add a request to the engine and return its handle. Invalid input raises at once."""
        inputs = self.create_input_processor([prompt], **options)
        return self.submit_prepared(inputs, *inputs.create_request(0))

    def submit_prepared(
        self, inputs: InputProcessor, arguments: GenerateArguments, request: Request
    ) -> Submitted:
        """Submit a result of `inputs.create_request`, which may have run on another thread."""
        return Submitted(self._engine, inputs, inputs.create_scheduler(arguments, request))

    def complete(self, prompt: Prompt, **options: Any) -> Completion:
        handle = self.submit(prompt, **options)
        try:
            return handle.result()
        finally:
            handle.cancel()  # In case `result` was interrupted.

    def complete_many(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """Return the completions of `prompts` in order. Each equals `complete` with its seed."""
        last = {output.step.row: output.completion for output in self.progress(prompts, **options)}
        return [completion for _, completion in sorted(last.items()) if completion is not None]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Yield the text as it is generated, in whole characters."""
        return (output.text for output in self.progress([prompt], **options) if output.text)

    def progress(
        self, prompts: Sequence[Prompt], *, batch_size: int = DEFAULT_BATCH_SIZE, **options: Any
    ) -> Iterator[Progress]:
        """Yield each engine step's output for each of `prompts`. Invalid input raises at once."""
        check_prompts(prompts)
        if not (is_integer(batch_size) and batch_size >= 1):
            raise ValueError(f"batch_size must be an integer of at least 1, not {batch_size!r}.")
        inputs = self.create_input_processor(list(prompts), **options)
        return stream_outputs(self._engine, inputs, batch_size)

    def step(self) -> None:
        """Run one engine step for all submitted requests, for a caller that polls them."""
        self._engine.step()

    def encode(self, prompt: Prompt, **options: Any) -> TokenizedPrompt:
        """Return `prompt` validated and tokenized. Every method accepts the result as a prompt."""
        check_options(options)
        return encode_prompt(prompt, self.model, self.tokenizer, options)

    def create_input_processor(self, prompts: Sequence[Prompt], **options: Any) -> InputProcessor:
        return InputProcessor(self.model, self._proposer_factory, prompts, **options)

    def prepare(self, measure: bool = False) -> None:
        """Optimize, self-test and capture graphs now. `measure` refreshes the latency profiles."""
        for worker in self.get_workers():
            worker.runners.capture_graphs()
            worker.profiler.get_profile(worker.capabilities.supports_trees(1), refresh=measure)
        self._proposer_factory.build_tables()

    def clear_cache(self) -> None:
        """Clear the prefix caches of both models, and free their memory."""
        clear_prefix_caches(unwrap_model(self.model), "target")
        if self.draft_model is not None:
            clear_prefix_caches(unwrap_model(self.draft_model), "drafter")

    def get_workers(self) -> list[ModelWorker]:
        """Return the target's worker, followed by the drafter's if there is a drafter."""
        return self._proposer_factory.get_workers(self.model)

    def pin_models(self, models: list[ModelWorker] | None = None) -> AbstractContextManager[None]:
        """Fingerprint the models once for all of this thread's calls within the block.

        `models` is an earlier result of `get_workers`, which avoids that fingerprint too.
        """
        return self._proposer_factory.pin_models(models or self.get_workers())

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor | None = None,
        seed: Seed = None,
        method: Method = "text",
        num_assistant_tokens: int | None = None,
        stop_strings: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        """Act as the `custom_generate` of a `pipeline` or of `model.generate`."""
        streamer = _find_streamer()
        with closing_streamer(streamer):
            stop_strings = resolve_stop_strings(stop_strings)
            criteria = add_stop_criterion(stopping_criteria, self.tokenizer, stop_strings)
            options = CallOptions(SpeculativeParams(method, num_assistant_tokens), seed, streamer)
            fields = (logits_processor, criteria, generation_config, model_kwargs, inputs_tensor)
            arguments = GenerateArguments(model, input_ids, *fields)
            return run_generation(self._proposer_factory, self._engine, arguments, options)


def check_cache_tokens(count: Any) -> None:
    if not (count is None or (is_integer(count) and count >= 2)):
        raise ValueError(f"cache_tokens must be an integer of at least 2, not {count!r}.")


def _find_streamer() -> Any:
    """Return the streamer of the calling `generate`, which neither passes it on nor ends it."""
    code, frame = inspect.unwrap(GenerationMixin.generate).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame and frame.f_locals["streamer"]
