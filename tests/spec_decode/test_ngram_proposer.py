import pytest

from usd.core.draft_tree import DraftSource
from usd.spec_decode.candidate_tree import CandidateTree, build_draft_tree, find_best_chain
from usd.spec_decode.ngram_proposer import NgramAcceptanceStats, NgramIndex, NgramMatch


def test_the_longest_match_comes_before_the_latest():
    matches = NgramIndex([]).find_matches([1, 2, 3, 7, 8, 9, 3, 5, 6, 1, 2, 3], depth=2)
    assert matches == [NgramMatch([7, 8], 3, 0), NgramMatch([5, 6], 1, 1)]


def test_a_repetition_continues_past_the_end_of_the_sequence():
    assert NgramIndex([]).find_matches([4, 5, 4, 5], depth=5)[0].tokens == [4, 5, 4, 5, 4]


def test_an_encoders_source_is_searched_too():
    index = NgramIndex([7, 8, 9])
    assert index.find_matches([0], depth=2) == []
    assert index.find_matches([0, 7], depth=2)[0].tokens == [8, 9]


def test_probabilities_follow_the_observed_acceptance():
    stats, match = NgramAcceptanceStats(), NgramMatch([1, 2], 2, 0)
    prior = stats.estimate_probs(match)
    for _ in range(10):
        stats.update(match, [1, 3])
    assert stats.estimate_probs(match)[0] > prior[0] and stats.estimate_probs(match)[1] < prior[1]


def test_a_match_is_truncated_below_min_prob():
    stats, match = NgramAcceptanceStats(), NgramMatch([1, 2, 3], 3, 0)
    assert stats.estimate_probs(match) == [0.5, 0.6, 0.68]
    assert stats.estimate_probs(match, min_prob=0.25) == [0.5, 0.6]


def test_ngram_and_draft_model_proposals_merge_into_one_tree():
    candidates = CandidateTree()
    candidates.add_path([1], 0, 0.5)
    candidates.add_path([2], 0, 0.4)
    candidates.add_path([2, 3], 1, 0.2)
    candidates.merge_chain([2, 3, 4], [0.5, 0.5, 0.5], DraftSource.LOOKUP)
    ranked = candidates.rank_nodes(depth=3)
    probs = {node.token: node.acceptance_prob for node in ranked}
    assert list(probs) == [2, 3, 1, 4]
    assert probs[2] > 0.5 and probs[1] + probs[2] < 1
    assert probs[4] == pytest.approx(0.5 * probs[3])  # The drafter proposed nothing there.
    tree, both_sources = build_draft_tree(ranked), DraftSource.DRAFTER | DraftSource.LOOKUP
    assert tree.parents == (-1, 0, -1, 1)
    assert tree.sources == (both_sources, both_sources, DraftSource.DRAFTER, DraftSource.LOOKUP)
    assert [node.token for node in find_best_chain(ranked, deepest=False)] == [2, 3, 4]
