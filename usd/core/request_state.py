"""The per-request state of the scheduler and the proposers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # These are higher layers, so only their types may be imported.
    from torch import Tensor

    from usd.kv_cache.prefix_cache import BlockTable
    from usd.spec_decode.cost_model import ThroughputEMA
    from usd.spec_decode.draft_model.context import DraftContext
    from usd.spec_decode.draft_model.runner import DraftChainState, TaggedPrefix
    from usd.spec_decode.draft_model_proposer import DraftModelState
    from usd.spec_decode.intersection_proposer import AcceptanceCounts
    from usd.spec_decode.ngram_proposer import NgramState
    from usd.spec_decode.policy import DraftUtilityStats


@dataclass(slots=True)
class RequestState:
    """Each field is created on first use, and can be dropped without changing the output."""

    block_table: BlockTable | None = None
    throughput: ThroughputEMA | None = None
    ngram: NgramState | None = None
    draft_utility: DraftUtilityStats | None = None
    draft_context: DraftContext | None = None
    draft_prefix: TaggedPrefix | None = None
    draft_block_table: BlockTable | None = None
    draft_chain: DraftChainState | None = None
    draft_model: DraftModelState | None = None
    draft_logit_bias: Tensor | None = None
    acceptance_counts: AcceptanceCounts | None = None
