"""A distillation run: generate the target's outputs, train a copy of the drafter, and evaluate."""

import math
import os
import random
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from usd.api.options import uses_sampling
from usd.api.pair import Pair
from usd.api.prompt_encoding import Prompt
from usd.api.proposer_factory import unwrap_model
from usd.core.process_group import ProcessGroup
from usd.core.prompt_lists import check_prompts
from usd.tools.adapt.dataset_split import DatasetSplit
from usd.tools.adapt.output_directory import OutputDirectory
from usd.tools.adapt.teacher_data import PromptSample, generate_teacher_outputs, split_response
from usd.tools.adapt.trainer import Trainer
from usd.tools.adapt.training_examples import ExampleBuilder, TrainingExample
from usd.tools.model_digest import digest_model
from usd.tools.prompts.reader import ProgressCallback, ignore_progress
from usd.tools.simulation import RecordedOutput, simulate_decoding

GENERATION_TIME_FRACTION = 0.65  # Of the time budget. Generation stops there.
EPOCHS = 3  # More would overfit.
BATCH_SIZE_PER_RANK = 4
CHECKPOINT_INTERVAL_SECONDS = 120


@dataclass(frozen=True)
class EvalMetrics:
    tokens_per_pass: float  # On the validation set.
    speedup: float  # Predicted, over method="plain", after prefill.


@dataclass(frozen=True)
class DistillationResult:
    before: EvalMetrics
    after: EvalMetrics  # Of the drafter in the output directory.
    gained: bool  # If False, the output directory contains the original drafter.
    kept_back: int  # The size of the validation set.
    answers: int  # The number of the target's outputs in the training set.
    answer_tokens: int
    minutes: float  # Of all runs on this output directory.


def adapt(
    pair: Pair,
    prompts: Sequence[Prompt],
    output: str | os.PathLike[str],
    minutes: float = 30,
    *,
    report: ProgressCallback = ignore_progress,
    **options: Any,
) -> DistillationResult:
    """Distill the pair's target into a copy of its drafter, and save it in the directory `output`.

    `options` are the target's generation options. `minutes` includes earlier runs on `output`.
    Under `torchrun`, each rank calls this with its own unsharded pair.
    """
    if pair.draft_model is None:
        raise ValueError("adapt needs a drafter.")
    check_prompts(prompts)
    if not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise ValueError(f"minutes must be a number above 0, not {minutes!r}.")
    if reserved := options.keys() & {"seed", "logprobs"}:
        raise TypeError(f"adapt sets {min(reserved)} itself.")
    _check_models(pair)
    defaults = {"max_new_tokens": 256} | ({} if "do_sample" in options else {"temperature": 0.7})
    options = defaults | options
    for number, prompt in enumerate(prompts, start=1):
        try:
            pair.encode(split_response(prompt)[0], **options)
        except ValueError as error:
            raise ValueError(f"Prompt {number}: {error}") from None
    split = DatasetSplit(prompts, uses_sampling(options, pair.model.generation_config))
    run_config = {
        "target": digest_model(pair.model, pair.tokenizer),
        "drafter": digest_model(pair.draft_model, pair.draft_tokenizer or pair.tokenizer),
        "prompts": split.digest,
        "options": options,
    }
    run = _DistillationRun(pair, split, options, budget_seconds=60 * minutes, report=report)
    with ExitStack() as stack:
        if run.group.is_main_process:
            run.directory = OutputDirectory(Path(output), run_config, stack)
        return run.execute()


def _check_models(pair: Pair) -> None:
    target, drafter = pair.get_workers()
    if any(worker.model.config.is_encoder_decoder for worker in (target, drafter)):
        raise ValueError("adapt needs a target and a drafter that are decoder-only models.")
    can_verify = target.capabilities.supports_trees(1) or target.capabilities.supports_chains
    if target.process_group.world_size > 1 or not can_verify:
        raise ValueError("adapt needs an unsharded target that can verify draft tokens.")
    model = unwrap_model(pair.draft_model)
    is_plain = all(type(w) is nn.Parameter and w.is_floating_point() for w in model.parameters())
    is_quantized = not is_plain or hasattr(model.config, "quantization_config")
    if is_quantized or hasattr(model, "peft_config"):
        raise ValueError("A drafter that is quantized or has an adapter can't be trained.")


@dataclass
class _DistillationRun:
    """Only rank 0 has `directory`. It broadcasts what it reads there, and its timing decisions."""

    pair: Pair
    split: DatasetSplit
    options: dict[str, Any]
    budget_seconds: float
    report: ProgressCallback
    group: ProcessGroup = field(default_factory=ProcessGroup.init_world)
    directory: OutputDirectory = field(init=False)

    def execute(self) -> DistillationResult:
        manifest = self._run_on_main(lambda: self.directory.manifest)
        self._start_time = time.perf_counter() - manifest["seconds"]
        result = previous = manifest.get("result")
        if not previous or self.budget_seconds > previous["budget"]:
            self._generate_outputs(self.split.validation_set, math.inf)
            eval_start = self._report_elapsed()
            before = self._run_on_main(lambda: self._evaluate(self.pair))
            eval_seconds = self.group.broadcast_object(self._report_elapsed() - eval_start)
            used = 60 * previous["minutes"] if previous else 0
            deadline = used + GENERATION_TIME_FRACTION * (self.budget_seconds - used)
            self._generate_outputs(self.split.iterate_training_set(), deadline)
            model = self._train(self.budget_seconds - 1.5 * eval_seconds)
            result = self._run_on_main(lambda: self._save_best(model, before, previous))
        values = {name: value for name, value in result.items() if name != "budget"}
        values |= {name: EvalMetrics(**values[name]) for name in ("before", "after")}
        return DistillationResult(**values)

    def _generate_outputs(self, samples: Iterable[PromptSample], deadline: float) -> None:
        group, stored = self.group, set(self._run_on_main(lambda: self.directory.list_indices()))
        pending = (sample for sample in samples if sample.index not in stored)
        shard = islice(pending, group.rank, None, group.world_size)
        outputs = generate_teacher_outputs(
            self.pair, shard, self.options, should_stop=lambda: self._report_elapsed() >= deadline
        )
        with self.pair.pin_models():
            while gathered := list(filter(None, group.all_gather(next(outputs, None)))):
                if group.is_main_process:
                    for output in gathered:
                        self.directory.add_output(output)
                    self.directory.update_manifest(seconds=self._report_elapsed())

    def _train(self, deadline: float) -> Any:
        """Return a trained copy of the original drafter, so that a longer budget adds no epochs."""
        pair, group, builder = self.pair, self.group, ExampleBuilder(self.pair, self.options)
        indices = self._run_on_main(self._list_training_indices)
        pair.clear_cache()
        state = {"answers": (count := len(indices)), "steps": 0, "progress": 0.0}
        order = [i for epoch in range(EPOCHS) for i in random.Random(epoch).sample(indices, count)]
        batch_size = BATCH_SIZE_PER_RANK * group.world_size

        def load_checkpoint(weights: Any) -> None:
            state.update(self._run_on_main(lambda: self.directory.load_checkpoint(weights, count)))

        def build_batch(start: int) -> list[TrainingExample]:
            examples = (
                builder.build_example(sample.prompt, self.directory.load_output(sample.index))
                for sample in map(self.split.get_training_sample, order[start : start + batch_size])
            )
            return [example for example in examples if example]

        detach_prompt = pair.get_workers()[1].capabilities.supports_trees(1)
        trainer = Trainer(unwrap_model(pair.draft_model), detach_prompt, load_checkpoint)
        start_time = checkpoint_time = self._report_elapsed()
        initial_progress, duration = state["progress"], max(deadline - start_time, 1e-9)
        for start in range(int(state["steps"]) * batch_size, len(order), batch_size):
            elapsed = self._report_elapsed() - start_time
            time_progress = initial_progress + (1 - initial_progress) * elapsed / duration
            if (progress := group.broadcast_object(max(start / len(order), time_progress))) >= 1:
                break
            if batch := self._run_on_main(partial(build_batch, start)):
                shard = range(group.rank, batch_size, group.world_size)
                trainer.step([batch[index % len(batch)] for index in shard], progress)
            checkpoint_age = self._report_elapsed() - checkpoint_time
            if group.is_main_process and checkpoint_age > CHECKPOINT_INTERVAL_SECONDS:
                state |= {"steps": start // batch_size + 1, "progress": progress}
                self.directory.save_checkpoint(trainer.weights, state)
                self.directory.update_manifest(seconds=(checkpoint_time := self._report_elapsed()))
        return trainer.finalize_model()

    def _save_best(self, model: Any, before: EvalMetrics, previous: Any) -> dict[str, Any]:
        """Save `model` if it is the best drafter so far. Return the manifest's new `result`."""
        pair, directory, config = self.pair, self.directory, asdict(self.pair.compilation_config)
        tokenizer = pair.draft_tokenizer or pair.tokenizer
        adapted_pair = Pair(pair.model, pair.tokenizer, model, pair.draft_tokenizer, **config)
        after, indices = self._evaluate(adapted_pair), self._list_training_indices()
        best = EvalMetrics(**previous["after"]) if previous else before
        if is_better := after.speedup > best.speedup:
            directory.save_model(model, tokenizer)
        elif not previous:
            directory.save_model(unwrap_model(pair.draft_model), tokenizer)
        result = DistillationResult(
            before=before,
            after=after if is_better else best,
            gained=is_better or bool(previous and previous["gained"]),
            kept_back=len(self.split.validation_set),
            answers=len(indices),
            answer_tokens=sum(len(directory.load_output(index).ids) for index in indices),
            minutes=self._report_elapsed() / 60,
        )
        stored_result = asdict(result) | {"budget": self.budget_seconds}
        directory.update_manifest(seconds=self._report_elapsed(), result=stored_result)
        directory.delete_checkpoint()
        return stored_result

    def _evaluate(self, pair: Pair) -> EvalMetrics:
        outputs = []
        for sample in self.split.validation_set:
            token_ids = self.directory.load_output(sample.index).ids
            output = RecordedOutput(
                sample.prompt, sample.index, text="", token_ids=token_ids, prefill_seconds=0.0
            )
            outputs.append(output)
        plain = simulate_decoding(pair, outputs, **self.options, method="plain").profiled_seconds
        speculative = simulate_decoding(pair, outputs, **self.options)
        speedup = plain / speculative.profiled_seconds if plain else 1.0
        return EvalMetrics(speculative.tokens_per_pass, speedup)

    def _list_training_indices(self) -> list[int]:
        return self.directory.list_indices()[len(self.split.validation_set) :]

    def _run_on_main(self, function: Callable[[], Any]) -> Any:
        """Call `function` on rank 0, and return its result on all ranks."""
        return self.group.broadcast_object(function() if self.group.is_main_process else None)

    def _report_elapsed(self) -> float:
        """Return the seconds used, earlier runs included, and pass them to `report`."""
        elapsed = time.perf_counter() - self._start_time
        self.report(min(int(elapsed), int(self.budget_seconds)), int(self.budget_seconds))
        return elapsed
