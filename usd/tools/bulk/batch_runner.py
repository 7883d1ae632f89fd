"""Decodes the prompt records of a bulk run, and builds a result row for each."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from usd.api.pair import Pair
from usd.core.rng import derive_key
from usd.core.seeds import derive_row_seed, is_integer
from usd.server.errors import ApiError
from usd.tokenization.stop_strings import add_stop_criterion, resolve_stop_strings
from usd.tools.bulk.result_writer import Row
from usd.tools.bulk.task_execution import DecodeTask, decode_tasks
from usd.tools.prompts.reader import has_system_message, to_chat
from usd.tools.prompts.records import PromptRecord

if TYPE_CHECKING:
    from usd.tools.bulk.openai_requests import RequestPlanner

_PER_ROW_OPTIONS = ("seed", "system", "raw")  # Records that differ only in these share a batch.
_NON_ENCODING_OPTIONS = ("seed", "method", "num_assistant_tokens")  # `Pair.encode` rejects these.


@dataclass(frozen=True)
class _RecordPlan:
    record: PromptRecord
    tasks: list[DecodeTask]  # One for each choice.
    build_response: Callable[[], Row] | None = None  # For an OpenAI request.

    def build_row(self) -> Row:
        """Return the result row. All `tasks` must have finished."""
        if error := next((task.error for task in self.tasks if task.error), None):
            return _build_error_row(self.record, error)
        completion = self.tasks[0].progress[-1].completion
        assert completion is not None
        row = build_row_header(self.record)
        row |= {name: getattr(completion, name) for name in ("text", "token_ids", "finish_reason")}
        if completion.logprobs is not None:  # JSON has no -Infinity, so it becomes null.
            text = json.dumps([asdict(logprobs) for logprobs in completion.logprobs])
            row["logprobs"] = json.loads(text, parse_constant=lambda _: None)
        return row | ({"response": self.build_response()} if self.build_response else {})


@dataclass(frozen=True)
class BatchRunner:
    pair: Pair
    seed: int
    options: Mapping[str, Any]  # With `raw` and `system`. A record's options override them.
    format: int

    def reproduces_error(self, record: PromptRecord, failed_row: Row) -> bool:
        """Return whether validation rejects `record` with exactly the row `failed_row`."""
        if build_row_header(record) | {"error": failed_row["error"]} != failed_row:
            return False
        try:
            task = self._plan_record(record).tasks[0]
            processor = self.pair.create_input_processor([task.prompt], **task.options)
            processor.create_request(0, run_encoder=False)
        except Exception as error:
            return _build_error_row(record, error) == failed_row
        return False

    def generate_rows(self, records: Sequence[PromptRecord], batch_size: int) -> Iterator[Row]:
        """Yield each record's row as soon as it finishes. An error fails only its own record."""
        plans: dict[DecodeTask, _RecordPlan] = {}
        for record in records:
            try:
                plan = self._plan_record(record)
            except Exception as error:
                yield _build_error_row(record, error)
            else:
                plans |= dict.fromkeys(plan.tasks, plan)
        for task in decode_tasks(self.pair, list(plans), batch_size):
            plan = plans.pop(task)
            if not any(other in plans for other in plan.tasks):
                yield plan.build_row()
                for finished in plan.tasks:  # Release the draft trees, and a traceback's tensors.
                    finished.progress, finished.error = [], None

    def _plan_record(self, record: PromptRecord) -> _RecordPlan:
        if record.error:
            raise ValueError(record.error)
        tokenizer = self.pair.tokenizer
        options = {"seed": self._derive_seed(record), **self.options, **_validate_options(record)}
        prompt = to_chat(record.prompt, tokenizer, options.pop("raw"), options.pop("system"))
        options = {name: value for name, value in options.items() if value is not None}
        if record.request_fields is not None:
            tasks, build = self._planner.plan_request(prompt, options, record.request_fields)
            return _RecordPlan(record, tasks, build)
        if self.format == 1:
            options |= self._format_1_options
            if isinstance(prompt, str):  # Format 1 adds a BOS even if the text starts with one.
                prompt = tokenizer(prompt, verbose=False).input_ids or prompt
        kwargs = {name: options[name] for name in options if name not in _NON_ENCODING_OPTIONS}
        return _RecordPlan(record, [DecodeTask(self.pair.encode(prompt, **kwargs), options)])

    def _derive_seed(self, record: PromptRecord) -> int:
        if record.request_fields is None:
            return derive_row_seed(self.seed, record.number - 1)
        # `derive_row_seed` gives line 1 the run's seed, so its choice k would repeat line k + 1.
        return derive_key(self.seed, record.number - 1)

    @cached_property
    def _planner(self) -> "RequestPlanner":
        from usd.tools.bulk.openai_requests import RequestPlanner

        return RequestPlanner(self.pair)

    @cached_property
    def _format_1_options(self) -> dict[str, Any]:
        """The behaviour of format 1, in which a stop string may also start in the prompt."""
        options: dict[str, Any] = {"skip_special_tokens": True, "continue_final_message": False}
        config = self.pair.model.generation_config
        if strings := resolve_stop_strings(self.options.get("stop_strings") or None, config):
            options["stopping_criteria"] = add_stop_criterion(None, self.pair.tokenizer, strings)
        return options


def build_row_header(record: PromptRecord) -> Row:
    """Return the fields that a row copies from `record`, as they are after a JSON round trip."""
    row = {"line": record.number, "prompt": record.prompt}
    row |= {} if record.id is None else {"id": record.id}
    row |= {"options": dict(record.options)} if record.options else {}
    row |= {} if record.request_fields is None else {"request_fields": dict(record.request_fields)}
    return json.loads(json.dumps(row))


def _build_error_row(record: PromptRecord, error: Exception) -> Row:
    is_input_error = isinstance(error, ValueError | TypeError | ApiError)
    message = str(error) if is_input_error else f"{type(error).__name__}: {error}"
    return build_row_header(record) | {"error": message}


def get_batching_key(record: PromptRecord) -> tuple[str, int]:
    """Return a sort key that groups equal options, and similar lengths to minimize padding."""
    shared = {name: value for name, value in record.options.items() if name not in _PER_ROW_OPTIONS}
    return repr((shared, record.request_fields)), len(str(record.prompt))


def _validate_options(record: PromptRecord) -> dict[str, Any]:
    """Return the record's options, after checking those that would fail a whole batch."""
    options = dict(record.options)
    if not is_integer(options.get("seed", 0)):
        raise ValueError(f"seed must be an integer, not {options['seed']!r}.")
    if not isinstance(options.get("system", ""), str):
        raise ValueError(f"system must be a string, not {options['system']!r}.")
    if options.get("system") and has_system_message(record.prompt):
        raise ValueError('Got both "system" and a system message among the "messages".')
    if "stop" in options:
        options["stop_strings"] = options.pop("stop")
    return options
