"""The target's output for each prompt, with its top-k log-probabilities at each position."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from usd.api.output_processor import Completion
from usd.api.pair import DEFAULT_BATCH_SIZE, Pair
from usd.api.prompt_encoding import Prompt
from usd.api.request_handle import Submitted
from usd.core.draft_tree import DraftTree

TOP_K = 16
PREFILL_CHUNK_SIZE = 256  # The tokens of a given response whose logits are in memory at once.


@dataclass(frozen=True)
class PromptSample:
    index: int  # Also the seed.
    prompt: Prompt
    response: str | None = None  # If given, the target scores it instead of generating.


@dataclass(frozen=True)
class TeacherOutput:
    index: int
    ids: list[int]
    top_ids: np.ndarray  # [tokens, TOP_K]
    top_logprobs: np.ndarray


def split_response(prompt: Any) -> tuple[Prompt, str | None]:
    """Return `prompt` without a final assistant message, and that message's text or None."""
    match prompt:
        case [_, *_, {"role": "assistant", "content": str(text)} as last] if text:
            if not last.get("tool_calls"):
                return prompt[:-1], text
    return prompt, None


def generate_teacher_outputs(
    pair: Pair,
    samples: Iterator[PromptSample],
    options: Mapping[str, Any],
    should_stop: Callable[[], bool],
) -> Iterator[TeacherOutput]:
    """Yield outputs as they finish. Once `should_stop` returns True, running ones are truncated."""
    running: dict[Submitted, int] = {}
    while not should_stop():
        if len(running) < DEFAULT_BATCH_SIZE and (sample := next(samples, None)):
            if sample.response is not None:
                yield _score_response(pair, sample, options)
            else:
                handle = pair.submit(sample.prompt, **options, seed=sample.index, logprobs=TOP_K)
                running[handle] = sample.index
            continue
        if not running:
            return
        pair.step()
        for handle in [item for item in running if any(step.completion for step in item.poll())]:
            yield _convert_completion(running.pop(handle), handle.result())
    for handle in running:
        handle.cancel()
    for handle, index in running.items():
        if (completion := handle.result()).token_ids:
            yield _convert_completion(index, completion)


def _convert_completion(index: int, completion: Completion) -> TeacherOutput:
    top = np.array([logprobs.top for logprobs in completion.logprobs or ()])  # [tokens, TOP_K, 2]
    top_ids, top_logprobs = top[..., 0].astype(np.int32), top[..., 1].astype(np.float32)
    return TeacherOutput(index, completion.token_ids, top_ids, top_logprobs)


def _score_response(pair: Pair, sample: PromptSample, options: Mapping[str, Any]) -> TeacherOutput:
    """Prefill `sample.response` and an EOS token, truncated to `max_new_tokens`."""
    processor = pair.create_input_processor([sample.prompt], **options, seed=0, method="plain")
    arguments, request = processor.create_request(0)
    ids = pair.tokenizer(sample.response, add_special_tokens=False, verbose=False).input_ids
    eos_id, eos_ids = pair.tokenizer.eos_token_id, request.stopping.eos_ids
    ids += [eos_id] if eos_id in eos_ids else sorted(eos_ids)[:1]
    ids, target, chunks = ids[: request.max_new_tokens], pair.get_workers()[0], []
    with target.step_context():
        runner = target.runners.create_hf_runner(
            arguments.model_kwargs, [request.padded_prompt_ids], [request.prompt_length]
        )
        for start in range(0, len(ids), PREFILL_CHUNK_SIZE):
            chain = DraftTree.from_chain(ids[start : start + PREFILL_CHUNK_SIZE][:-1])
            logits = runner.execute_model({0: request.token_ids + ids[:start]}, [chain])
            chunks.append(logits[0].float().log_softmax(-1).topk(min(TOP_K, logits.shape[-1])))
    logprobs, top_ids = (torch.cat(tensors).cpu().numpy() for tensors in zip(*chunks, strict=True))
    return TeacherOutput(sample.index, ids, top_ids.astype(np.int32), logprobs)
