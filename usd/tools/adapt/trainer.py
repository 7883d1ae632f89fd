"""Training of a float32 copy of the drafter, with cross-entropy on soft labels."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.optim import AdamW

from usd.core.platform import copy_to_device
from usd.models.signatures import accepts_keyword, get_cache_keyword
from usd.tools.adapt.training_examples import TrainingExample

LEARNING_RATE, WARM_UP_STEPS = 2e-4, 8


class Trainer:
    """Under `torchrun`, each rank has one, and all must pass `step` equally many examples."""

    def __init__(self, drafter: Any, detach_prompt: bool, restore: Callable[[Any], None]) -> None:
        """`detach_prompt` prefills prompts without gradients, which needs a standard KV cache.

        `restore` may overwrite rank 0's `weights` before they are broadcast.
        """
        self._dtype, self._detach_prompt, self._step_count = drafter.dtype, detach_prompt, 0
        # In eval mode: for so few epochs, dropout isn't worth its time.
        self.model = copy.deepcopy(drafter).float().eval().requires_grad_()
        for embedding in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
            embedding.requires_grad_(False)  # The training set covers too little of the vocabulary.
        self.weights = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        restore(self.weights)
        self._optimizer = AdamW(self.weights.values(), LEARNING_RATE, (0.9, 0.98), fused=True)
        self._accelerator = Accelerator(cpu=self.model.device.type == "cpu", device_placement=False)
        self._ddp_model = self._accelerator.prepare_model(self.model)

    def step(self, examples: Sequence[TrainingExample], progress: float) -> None:
        """Run one optimizer step. The learning rate decays to 0 as `progress` goes from 0 to 1."""
        self._step_count += 1
        scale = min(self._step_count / WARM_UP_STEPS, 1 - progress)
        self._optimizer.param_groups[0]["lr"] = LEARNING_RATE * scale
        label_count, device = sum(len(example.labels) for example in examples), self.model.device
        # Gradient accumulation avoids padding. The ranks all-reduce after the last example.
        for remaining, example in reversed(list(enumerate(examples))):
            with self._accelerator.no_sync(self._ddp_model) if remaining else nullcontext():
                with torch.autocast(device.type, torch.bfloat16, _has_fast_bf16(device)):
                    logits = self._compute_logits(example)
                labels = copy_to_device(example.labels, device)
                logprobs = logits.float().log_softmax(-1).gather(1, labels)
                loss = -(logprobs * copy_to_device(example.weights, device)).sum() / label_count
                self._accelerator.backward(loss)
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def finalize_model(self) -> Any:
        """Return the model in the drafter's dtype. `step` must not be called afterwards."""
        self._optimizer.state.clear()
        return self.model.to(self._dtype)

    def _compute_logits(self, example: TrainingExample) -> Tensor:
        model, count = self.model, len(example.labels)
        ids, cache_keyword = copy_to_device([example.ids], model.device), get_cache_keyword(model)
        kwargs = {"logits_to_keep": count} if accepts_keyword(model, "logits_to_keep") else {}
        if use_cache := self._detach_prompt and count < ids.shape[1]:
            with torch.no_grad():
                prefill = model(ids[:, :-count], use_cache=True, **dict.fromkeys(kwargs, 1))
            torch.clear_autocast_cache()  # Its copies of the weights have no gradients.
            ids, kwargs[cache_keyword] = ids[:, -count:], prefill[cache_keyword]
        return self._ddp_model(ids, use_cache=use_cache, **kwargs).logits[0, -count:]


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
