"""Builds and caches the workers and proposers for a target and its drafter."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from usd.core.forking import unlock_after_fork
from usd.core.request import Method
from usd.engine.scheduler import SpecDecodeModels
from usd.spec_decode.draft_model.prompt_builder import DraftPromptBuilder
from usd.spec_decode.draft_model.runner import DraftModel
from usd.spec_decode.draft_model.vocab_mapping import VocabMapping
from usd.spec_decode.draft_model_proposer import DraftModelProposer
from usd.spec_decode.grammar_proposer import GrammarProposer
from usd.spec_decode.intersection_proposer import TokenIntersectionProposer
from usd.spec_decode.ngram_proposer import NgramProposer
from usd.spec_decode.proposer import Proposer
from usd.worker.layer_replacement import CompilationConfig
from usd.worker.model_worker import ModelWorker
from usd.worker.worker_cache import get_worker
from vocab_maps import Translator, get_translator

MAX_PADDING_ROWS = 512


@dataclass
class ProposerFactory:
    tokenizer: Any
    draft_model: Any
    draft_tokenizer: Any
    compilation_config: CompilationConfig
    cache_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.draft_model is None and self.draft_tokenizer is not None:
            raise ValueError("Got a tokenizer for the drafter, but no drafter.")
        if self.tokenizer is None and self.draft_tokenizer is not None:
            raise ValueError("Got the drafter's tokenizer, but not the target's: pass tokenizer=.")
        if self.draft_model is not None:
            check_model(self.draft_model, "drafter")
        self._cached: tuple[Any, SpecDecodeModels] | None = None  # With its key.
        self._lock = unlock_after_fork(threading.Lock())
        self._pinned = threading.local()

    @contextmanager
    def pin_models(self, workers: list[ModelWorker]) -> Iterator[None]:
        """Within this block, the calling thread gets `workers` without fingerprinting them."""
        previous_workers, self._pinned.workers = getattr(self._pinned, "workers", None), workers
        try:
            yield
        finally:
            self._pinned.workers = previous_workers

    def get_workers(self, model: Any, with_drafter: bool = True) -> list[ModelWorker]:
        """Return the worker of the target `model`, followed by the drafter's if there is one."""
        if pinned_workers := getattr(self._pinned, "workers", None):
            return pinned_workers
        target = get_worker(unwrap_model(model), "target", self.compilation_config)
        if self.draft_model is None or not with_drafter:
            return [target]
        drafter = get_worker(unwrap_model(self.draft_model), "drafter", self.compilation_config)
        size_difference = abs(target.id_count - drafter.id_count)
        if self.draft_tokenizer is None and size_difference > MAX_PADDING_ROWS:
            raise ValueError(
                f"The target has {target.id_count} tokens and the drafter {drafter.id_count}, so "
                "their vocabularies differ. Pass both tokenizers."
            )
        return [target, drafter]

    def get_models(self, model: Any, method: Method) -> SpecDecodeModels:
        """Return the target and its proposers, cached so that requests share forward passes."""
        target, *drafters = self.get_workers(model, with_drafter=method != "plain")
        if method == "plain":
            return SpecDecodeModels(target, ())
        drafter, translator = next(iter(drafters), None), self._get_translator()
        if method == "intersection":
            if target.process_group.broadcast_object(drafter is None):
                raise ValueError('method="intersection" needs a drafter.')
            if reason := target.process_group.broadcast_object(drafter and drafter.failure_reason):
                raise ValueError(f'method="intersection" needs a drafter that runs: {reason}')
        key = (target, drafter, translator)
        with self._lock:
            if self._cached is None or self._cached[0] != key:
                self._cached = (key, SpecDecodeModels(target, self._create_proposers(*key)))
            return self._cached[1]

    def build_tables(self) -> None:
        """Build the translator's lazy tables now, instead of during the first request."""
        if translator := self._get_translator():
            translator.draft.extensions(int(translator.target_token_count.argmax()))
            translator.target.extensions(int(translator.first_target_token.max()))

    def _create_proposers(
        self, target: ModelWorker, drafter: ModelWorker | None, translator: Translator | None
    ) -> list[Proposer]:
        proposers: list[Proposer] = [GrammarProposer(), NgramProposer(target.id_count)]
        if drafter is None or drafter.failure_reason or not target.process_group.is_main_process:
            return proposers
        has_encoder = target.model.config.is_encoder_decoder
        prompt_builder = DraftPromptBuilder(
            drafter.model, self.draft_tokenizer, translator, self.tokenizer, has_encoder
        )
        mapping = VocabMapping(translator, drafter.logit_count, target.id_count, drafter.device)
        draft_model = DraftModel(drafter, prompt_builder, mapping, self.cache_tokens)
        return [*proposers, DraftModelProposer(draft_model), TokenIntersectionProposer(draft_model)]

    def _get_translator(self) -> Translator | None:
        if self.draft_tokenizer is None:
            return None
        translator = get_translator(self.draft_tokenizer, self.tokenizer)
        return None if translator.identical else translator


def check_model(model: Any, role: str) -> None:
    if not hasattr(model, "generate"):
        actual = type(model).__name__
        raise TypeError(f"The {role} must be a transformers model with `generate`, not a {actual}.")


def unwrap_model(model: Any) -> Any:
    """Return the transformers model inside a `torch.compile` or PEFT wrapper, with its adapters."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model
