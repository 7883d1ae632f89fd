"""Prompt lookup: proposes what followed the longest earlier occurrence of the sequence's suffix."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from usd.core.draft_tree import DraftSource
from usd.core.request import Request
from usd.spec_decode.cost_model import MIN_ACCEPTANCE_PROB, StepCostModel
from usd.spec_decode.proposer import DraftBuilder, LinearProposal, VerificationResult

NGRAM_SIZES = (12, 4, 2, 1)  # The longest distinguishes lines that have a common prefix.
MAX_OCCURRENCES = 8  # Only an n-gram's latest occurrences count, which bounds the time per step.
MAX_MATCHES = 2
PRIOR_WEIGHT = 8
# By match length, the prior probability that the next token matches too.
PRIOR_PROBS = (0.0, 0.15, 0.35, 0.5, 0.6, 0.68, 0.74, 0.78, 0.82, 0.85, 0.87, 0.89, 0.91)
MAX_MATCH_LENGTH = len(PRIOR_PROBS) - 1


@dataclass(frozen=True)
class NgramMatch:
    tokens: list[int]  # The continuation.
    length: int  # Of the matched suffix.
    rank: int


class NgramIndex:
    """An append-only index of one request's tokens, which follow `source_ids`."""

    def __init__(self, source_ids: Sequence[int]) -> None:
        self._ids: list[int] = []
        self._ends = defaultdict[tuple[int, ...], list[int]](list)
        self._layers = [self._ends]  # Those before the last belong to other indexes.
        self._extend(source_ids)
        self._offset = len(source_ids)

    def fork(self, source_ids: Sequence[int] = (), prompt_ids: Sequence[int] = ()) -> "NgramIndex":
        """Return an index of these further ids that shares this one, which must not grow."""
        index = NgramIndex([])
        index._ids, index._layers = self._ids.copy(), [*self._layers, index._ends]
        index._offset = self._offset + len(source_ids)
        index._extend([*source_ids, *prompt_ids])
        return index

    def find_matches(self, token_ids: list[int], depth: int) -> list[NgramMatch]:
        """Return the best `depth`-token continuations of `token_ids` with distinct first tokens."""
        self._extend(token_ids[len(self._ids) - self._offset :])
        ends = {end for size in NGRAM_SIZES for end in self._find_ends(tuple(self._ids[-size:]))}
        best: dict[int, tuple[int, int]] = {}
        for length, end in sorted(((self._count_matching(end), end) for end in ends), reverse=True):
            best.setdefault(self._ids[end], (length, end))
        matches = []
        for rank, (length, end) in enumerate(list(best.values())[:MAX_MATCHES]):
            period = self._ids[end : end + depth]  # If this reaches the end, the sequence repeats.
            tokens = [period[offset % len(period)] for offset in range(depth)]
            matches.append(NgramMatch(tokens, length, rank))
        return matches

    def _find_ends(self, ngram: tuple[int, ...]) -> list[int]:
        ends = [end for layer in self._layers for end in layer.get(ngram, [])[-MAX_OCCURRENCES:]]
        return ends[-MAX_OCCURRENCES:]

    def _extend(self, tokens: Sequence[int]) -> None:
        ids = self._ids
        for end, token in enumerate(tokens, start=len(ids)):
            for size in NGRAM_SIZES:
                if size <= end:
                    self._ends[tuple(ids[end - size :])].append(end)
            ids.append(token)

    def _count_matching(self, end: int) -> int:
        ids, length = self._ids, 1
        while length < min(end, MAX_MATCH_LENGTH) and ids[end - 1 - length] == ids[-1 - length]:
            length += 1
        return length


class NgramAcceptanceStats:
    """One request's acceptance rates, by the rank and the length of the match."""

    def __init__(self) -> None:
        # Rank 1 has a third of the prior, since it is accepted only where rank 0 is rejected.
        self._hits = [[PRIOR_WEIGHT * prob / divisor for prob in PRIOR_PROBS] for divisor in (1, 3)]
        self._totals = [[float(PRIOR_WEIGHT)] * len(PRIOR_PROBS) for _ in self._hits]

    def estimate_probs(self, match: NgramMatch, min_prob: float = 0.0) -> list[float]:
        """Return each token's conditional probability, until their product is below `min_prob`."""
        probs, joint_prob = [], 1.0
        for offset in range(len(match.tokens)):
            rank, length = _get_table_index(match, offset)
            prob = self._hits[rank][length] / self._totals[rank][length]
            if (joint_prob := joint_prob * prob) < min_prob:
                break
            probs.append(prob)
        return probs

    def update(self, match: NgramMatch, output_ids: Sequence[int]) -> None:
        for offset, (proposed, token) in enumerate(zip(match.tokens, output_ids, strict=False)):
            rank, length = _get_table_index(match, offset)
            self._hits[rank][length] = 0.98 * self._hits[rank][length] + (proposed == token)
            self._totals[rank][length] = 0.98 * self._totals[rank][length] + 1
            if proposed != token:
                break


def _get_table_index(match: NgramMatch, offset: int) -> tuple[int, int]:
    return match.rank if offset == 0 else 0, min(match.length + offset, MAX_MATCH_LENGTH)


@dataclass
class NgramState:
    index: NgramIndex
    stats: NgramAcceptanceStats = field(default_factory=NgramAcceptanceStats)
    matches: list[NgramMatch] = field(default_factory=list)  # Of this engine step.


@dataclass(frozen=True)
class NgramProposer:
    id_count: int  # A prompt may hold larger ids, such as an image's, that are valid only there.

    def propose(self, drafts: Sequence[DraftBuilder], cost_model: StepCostModel) -> None:
        for draft in drafts:
            request, params = draft.request, draft.request.speculation
            if params.method != "text":
                continue
            if (state := request.state.ngram) is None:
                shared = request.metadata.ngram_index
                index = shared.fork() if shared else NgramIndex(request.metadata.source_ids)
                state = request.state.ngram = NgramState(index)
            state.matches = state.index.find_matches(request.token_ids, draft.max_depth)
            min_prob = MIN_ACCEPTANCE_PROB if params.depth else cost_model.min_acceptance_prob
            for match in state.matches:
                probs = state.stats.estimate_probs(match, min_prob)
                ids = list(takewhile(range(self.id_count).__contains__, match.tokens[: len(probs)]))
                draft.chains.append(LinearProposal(ids, probs[: len(ids)], DraftSource.LOOKUP))

    def observe(self, results: Sequence[VerificationResult], cost_model: StepCostModel) -> None:
        for result in results:
            if state := result.request.state.ngram:
                for match in state.matches:
                    state.stats.update(match, result.output_ids)
                state.matches = []

    def release(self, request: Request) -> None:
        """Do nothing: all state is in the request."""
