"""Decodes sequences that each have their own options, and isolates the errors among them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from usd.api.options import get_generate_options
from usd.api.output_processor import Progress
from usd.api.pair import Pair
from usd.api.prompt_encoding import TokenizedPrompt
from usd.api.request_handle import Submitted


@dataclass(eq=False)
class DecodeTask:
    """One sequence. When it ends, it has an `error`, or its last `progress` has a completion.

    Tasks that share one `prompt` object are choices, whose `options` differ only in `seed`.
    """

    prompt: TokenizedPrompt
    options: dict[str, Any]  # For `Pair.submit`, with an integer `seed`.
    progress: list[Progress] = field(default_factory=list)
    error: Exception | None = None

    @property
    def is_finished(self) -> bool:
        return self.error is not None or bool(self.progress and self.progress[-1].completion)


def decode_tasks(pair: Pair, tasks: Sequence[DecodeTask], batch_size: int) -> Iterator[DecodeTask]:
    """Yield each task as soon as it ends. At most `batch_size` tasks run at a time."""
    target, continuous = pair.get_workers()[0], []
    static_groups: dict[str, list[DecodeTask]] = {}
    for task in tasks:
        if target.capabilities.supports_trees(_estimate_length(pair, task)):
            continuous.append(task)
        else:  # A static batch has one set of options, apart from its seeds.
            static_groups.setdefault(repr(task.options | {"seed": None}), []).append(task)
    yield from _decode_continuously(pair, continuous, batch_size)
    for group in static_groups.values():
        group.sort(key=lambda task: len(task.prompt.ids))  # This minimizes padding.
        for start in range(0, len(group), batch_size):
            yield from _decode_static_batch(pair, group[start : start + batch_size])


def _estimate_length(pair: Pair, task: DecodeTask) -> int:
    """Return the maximum sequence length. It affects only how `task` is batched."""
    config = pair.model.generation_config
    limits = {name: task.options.get(name) for name in ("max_new_tokens", "max_length")}
    limits = get_generate_options(limits, config)
    if new_token_count := limits.get("max_new_tokens", config.max_new_tokens):
        return len(task.prompt.ids) + new_token_count
    return limits.get("max_length", config.max_length)


def _decode_continuously(
    pair: Pair, tasks: Sequence[DecodeTask], batch_size: int
) -> Iterator[DecodeTask]:
    """Each task is its own request, whose handle raises only that request's error."""
    submissions, running = _submit_lazily(pair, tasks), dict[DecodeTask, Submitted]()
    try:
        while True:
            while len(running) < batch_size and (submission := next(submissions, None)):
                task, handle = submission
                if handle is None:
                    yield task
                else:
                    running[task] = handle
            if not running:
                return
            pair.step()
            for task, handle in list(running.items()):
                try:
                    task.progress += handle.poll()
                except Exception as error:
                    task.error = error
                if task.is_finished:
                    del running[task]
                    yield task
    finally:
        for handle in running.values():
            handle.cancel()


def _submit_lazily(
    pair: Pair, tasks: Sequence[DecodeTask]
) -> Iterator[tuple[DecodeTask, Submitted | None]]:
    """Submit one task per iteration. A rejected task has an `error` instead of a handle."""
    for _, group in groupby(tasks, key=lambda task: id(task.prompt)):
        choices, processor = list(group), None  # One processor prepares the shared prompt once.
        prompts = [task.prompt for task in choices]
        for index, task in enumerate(choices):
            handle = None
            try:
                if processor is None:
                    processor = pair.create_input_processor(prompts, **_merge_options(choices))
                handle = pair.submit_prepared(processor, *processor.create_request(index))
            except Exception as error:
                task.error = error
            yield task, handle


def _merge_options(tasks: Sequence[DecodeTask]) -> dict[str, Any]:
    """Return the options of one call for `tasks`, which differ only in `seed`."""
    return tasks[0].options | {"seed": [task.options["seed"] for task in tasks]}


def _decode_static_batch(pair: Pair, tasks: Sequence[DecodeTask]) -> Iterator[DecodeTask]:
    """An error ends the whole batch, so its unfinished tasks are bisected to find the cause."""
    prompts, unfinished = [task.prompt for task in tasks], list(tasks)
    try:
        for progress in pair.progress(prompts, batch_size=len(tasks), **_merge_options(tasks)):
            task = tasks[progress.step.row]
            task.progress.append(progress)
            if task.is_finished:
                unfinished.remove(task)
                yield task
    except Exception as error:
        if len(tasks) == 1 and unfinished:
            tasks[0].error = error
            yield unfinished.pop()
    for task in unfinished:
        task.progress.clear()
    middle = len(unfinished) // 2
    for half in filter(None, (unfinished[:middle], unfinished[middle:])):
        yield from _decode_static_batch(pair, half)
