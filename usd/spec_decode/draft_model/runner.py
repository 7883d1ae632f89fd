"""Runs the draft model, on the paged KV cache or on transformers' own cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from usd.core.draft_tree import MAX_DEPTH, DraftTree
from usd.core.request import Request
from usd.kv_cache.prefix_cache import BlockTable
from usd.kv_cache.segments import BLOCK_SIZE, CacheTags, Segmentation
from usd.spec_decode.cost_model import StepCostModel
from usd.spec_decode.draft_model.context import DraftContext, get_window_size
from usd.spec_decode.draft_model.prompt_builder import DraftPromptBuilder
from usd.spec_decode.draft_model.vocab_mapping import VocabMapping
from usd.spec_decode.policy import SpeculationPolicy
from usd.spec_decode.proposer import DraftBuilder
from usd.worker.hf_cache_model_runner import HFCacheModelRunner
from usd.worker.model_worker import ModelWorker
from usd.worker.paged_model_runner import PagedModelRunner

UNSTABLE_TOKENS = 16  # Retokenization may still change this many at the end of a draft context.


class DraftModel:
    """What both draft model proposers use. Hold `lock` from `run` to the last `expand_tree`."""

    def __init__(
        self,
        worker: ModelWorker,
        prompt_builder: DraftPromptBuilder,
        vocab_mapping: VocabMapping,
        cache_tokens: int | None,
    ) -> None:
        self.vocab_mapping, self.lock = vocab_mapping, worker.lock
        self._worker, self._prompt_builder = worker, prompt_builder
        self._window_size = size = get_window_size(worker.limits.max_model_len, cache_tokens)
        self.runner: PagedDraftRunner | HFCacheDraftRunner = (
            PagedDraftRunner(worker.runners.get_paged_runner(cache_tokens))
            if worker.capabilities.supports_trees(size) and not prompt_builder.shares_encoder
            else HFCacheDraftRunner(worker, prompt_builder, size + MAX_DEPTH)
        )

    def plan_step(
        self, drafts: Sequence[DraftBuilder], cost_model: StepCostModel
    ) -> SpeculationPolicy | None:
        """Return a policy that has selected some of `drafts`, or None to skip the drafter."""
        if not drafts:
            return None
        pending = {d: self.get_context(d.request).count_pending_tokens(d.request) for d in drafts}
        profile = self._worker.profiler.get_profile(self.runner.supports_trees)
        policy = SpeculationPolicy(profile, cost_model)
        policy.select_drafts(pending)
        return policy if policy.drafts else None

    def get_context(self, request: Request) -> DraftContext:
        if (state := request.state).draft_context is None:
            prefix, id_count = self._prompt_builder.build_prefix(request), self._worker.id_count
            translator = self.vocab_mapping.translator
            state.draft_context = DraftContext(translator, prefix, id_count, self._window_size)
        return state.draft_context

    def get_max_depth(self, windows: Sequence[list[int]]) -> int:
        """Return the deepest level that fits after `windows`. The last needs no forward pass."""
        return 1 + self._worker.limits.get_max_draft_depth(max(map(len, windows)))


@dataclass
class TaggedPrefix:
    """The whole blocks at the start of a request's window, in draft tokens."""

    token_ids: list[int] | None = None
    tags: CacheTags = field(default_factory=dict)


def _get_cache_tags(request: Request, token_ids: list[int]) -> CacheTags:
    """Return the tags of the drafter's `token_ids`: the same object until its window moves."""
    prefix = request.state.draft_prefix = request.state.draft_prefix or TaggedPrefix()
    if request.segmentation and (
        prefix.token_ids is None or prefix.token_ids != token_ids[: len(prefix.token_ids)]
    ):
        block_count = max(0, len(token_ids) - UNSTABLE_TOKENS) // BLOCK_SIZE
        prefix.token_ids = token_ids[: block_count * BLOCK_SIZE]
        blocks = Segmentation(private_tag=request.segmentation.private_tag)
        prefix.tags = blocks.tag_prompt(prefix.token_ids)
    return prefix.tags


class PagedDraftRunner:
    supports_trees = True

    def __init__(self, runner: PagedModelRunner) -> None:
        self._runner, self.expand_tree = runner, runner.expand_trees

    def run(
        self, requests: Sequence[Request], windows: Sequence[list[int]], trees: Sequence[DraftTree]
    ) -> Tensor:
        """Return logits [requests, 1 + nodes, vocabulary], for `trees` of equal size."""
        sequences = dict(zip(map(self._get_block_table, requests, windows), windows, strict=True))
        return torch.stack(self._runner.execute_model(sequences, trees))

    def release(self, request: Request) -> None:
        """Do nothing: the sequence stays in the prefix cache until it is evicted."""

    def _get_block_table(self, request: Request, token_ids: list[int]) -> BlockTable:
        state, tags = request.state, _get_cache_tags(request, token_ids)
        table = state.draft_block_table or self._runner.create_block_table(request.cache_salt)
        state.draft_block_table = table
        if tags is not table.tags:
            table.tags, table.epoch = tags, None  # The prefix cache then matches from its root.
        return table


class DraftChainState(NamedTuple):
    runner: HFCacheModelRunner
    uses_prefix_cache: bool  # Whether its cache was restored, and is to be saved.


@dataclass
class HFCacheDraftRunner:
    """Uses one runner per request, since the lengths of their windows diverge."""

    worker: ModelWorker
    prompt_builder: DraftPromptBuilder
    max_length: int
    supports_trees: bool = False
    _runners: list[HFCacheModelRunner] = field(default_factory=list)  # Of the last `run`.

    def run(
        self, requests: Sequence[Request], windows: Sequence[list[int]], trees: Sequence[DraftTree]
    ) -> Tensor:
        self._runners = list(map(self._get_runner, requests, windows))
        rows = zip(self._runners, windows, trees, strict=True)
        return torch.cat([runner.execute_model({0: ids}, [tree]) for runner, ids, tree in rows])

    def expand_tree(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """Append [requests, 1] `tokens` to the chains, ignoring `parents`, and return logits."""
        rows = zip(self._runners, tokens.split(1), strict=True)
        return torch.cat([runner.extend_chains(token) for runner, token in rows])

    def release(self, request: Request) -> None:
        self._runners, chain = [], request.state.draft_chain
        if chain and chain.uses_prefix_cache:
            self.worker.runners.save_prefix_cache(chain.runner, request.cache_salt)

    def _get_runner(self, request: Request, token_ids: list[int]) -> HFCacheModelRunner:
        runners, tags = self.worker.runners, _get_cache_tags(request, token_ids)
        if (chain := request.state.draft_chain) is None:
            inputs, salt = self.prompt_builder.build_encoder_inputs(request), request.cache_salt
            runner = runners.create_hf_runner(inputs)
            runner.cache_tags = tags
            restored = not inputs and runners.restore_prefix_cache(runner, self.max_length, salt)
            chain = request.state.draft_chain = DraftChainState(runner, restored)
        chain.runner.cache_tags = tags
        return chain.runner
