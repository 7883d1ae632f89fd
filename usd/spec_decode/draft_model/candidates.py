"""The result of the drafter's beam search for one request, on the host."""

from dataclasses import dataclass

import numpy as np

from usd.core.draft_tree import ROOT
from usd.kv_cache.sequences import count_common_prefix
from usd.spec_decode.candidate_tree import CandidateTree
from usd.spec_decode.draft_model.acceptance_estimator import AcceptanceEstimator
from usd.spec_decode.draft_model.vocab_mapping import DraftPath, VocabMapping


@dataclass(frozen=True)
class DraftCandidates:
    """The arrays are [beams, candidates], and a candidate's index is into their flattened form."""

    beam_parents: list[int]  # The candidate that each beam continues. ROOT for beam 0.
    tokens: np.ndarray
    is_completion: np.ndarray  # Whether the token starts with `last_token`, and replaces it.
    logprobs: np.ndarray
    noise: np.ndarray
    path_probs: np.ndarray
    context_length: int  # In draft tokens, including those before the window.
    last_token: int

    def select_indices(self, count: int, min_prob: float) -> list[int]:
        """Return the top `count` of at least `min_prob`, and one deepest path. Parents first."""
        probs = self.path_probs.ravel()
        top_indices = np.argsort(-probs, kind="stable")[:count]
        selected = set(top_indices[probs[top_indices] >= min_prob].tolist())
        deepest = len(probs) - self.path_probs.shape[1] + int(self.path_probs[-1].argmax())
        while deepest != ROOT:
            selected.add(deepest)
            deepest = self._get_parent(deepest)
        return sorted(selected)

    def add_to_tree(self, tree: CandidateTree, indices: list[int], mapping: VocabMapping) -> None:
        """Retokenize the paths to the candidates at `indices`, and add them to `tree`."""
        columns = (array.ravel()[indices].tolist() for array in (self.tokens, self.is_completion))
        paths: dict[int, DraftPath] = {ROOT: ((), 0)}
        for index, token, is_completion in zip(indices, *columns, strict=True):
            tokens, skipped_bytes = paths[self._get_parent(index)]
            skipped_bytes = mapping.count_bytes(self.last_token) if is_completion else skipped_bytes
            paths[index] = (*tokens, token), skipped_bytes
        target_paths = dict(zip(paths, mapping.retokenize_paths(list(paths.values())), strict=True))
        for index, prob in zip(indices, self.path_probs.ravel()[indices].tolist(), strict=True):
            if prob > 0:
                path, parent_path = target_paths[index], target_paths[self._get_parent(index)]
                # "un" then "believable" may be one target token, which is then a sibling of "un".
                shared_length = count_common_prefix(path, parent_path)
                tree.add_path(path, shared_length, prob)
                if shared_length < len(parent_path):
                    tree.add_path(parent_path, shared_length, -prob)

    def update_estimator(self, estimator: AcceptanceEstimator, offset: int, ids: list[int]) -> None:
        """Fit `estimator` to the actual continuation. `ids` is the context from `offset` on."""
        start, beam = self.context_length - offset, 0
        if not 0 < start <= len(ids) or ids[start - 1] != self.last_token:
            return
        for token in ids[start:]:
            hits = np.flatnonzero((self.tokens[beam] == token) & ~self.is_completion[beam]).tolist()
            estimator.update(self.logprobs[beam], self.noise[beam], hits[0] if hits else None)
            index = beam * self.tokens.shape[1] + hits[0] if hits else None
            if index is None or index not in self.beam_parents:
                return
            beam = self.beam_parents.index(index)

    def _get_parent(self, index: int) -> int:
        return self.beam_parents[index // self.tokens.shape[1]]
