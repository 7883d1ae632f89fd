import copy
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from tests.vocab_maps import tokenizer_factories as factories
from tests.vocab_maps.strategies import PROFILE
from vocab_maps import Overlap, get_translator

# Every tokenizer is a drafter once and a target once.
NAME_PAIRS = list(pairwise([*factories.NAMES, factories.NAMES[0]]))


def load_translator(draft, target):
    return get_translator(factories.tokenizer(draft), factories.tokenizer(target))


@pytest.mark.parametrize(("draft", "target"), NAME_PAIRS)
def test_mapped_tokens_have_equal_bytes_and_no_equal_pair_is_missed(draft, target):
    translator = load_translator(draft, target)
    for source, destination, mapping in (
        (translator.draft, translator.target, translator.draft_to_target),
        (translator.target, translator.draft, translator.target_to_draft),
    ):
        assert (mapping.dtype, mapping.shape) == (np.int64, (len(source),))
        available = set(destination.token_bytes) - {None, b""}
        for data, mapped in zip(source.token_bytes, mapping.tolist(), strict=True):
            assert destination.token_bytes[mapped] == data if mapped >= 0 else data not in available


@pytest.mark.parametrize(("draft", "target"), NAME_PAIRS)
@PROFILE
@given(seed=st.integers(0, 2**32), padding_rows=st.integers(-5, 40))
def test_projection_keeps_all_the_mass_that_is_not_suppressed(draft, target, seed, padding_rows):
    translator = load_translator(draft, target)
    probabilities = np.random.default_rng(seed).random(len(translator.draft) + padding_rows)
    projected = translator.project(probabilities, len(translator.target) + 7)
    kept = ~translator.suppression_mask(len(probabilities))
    expected = np.zeros(len(translator.target) + 7)
    np.add.at(expected, translator.draft_to_target[kept.nonzero()], probabilities[kept])
    assert np.allclose(projected, expected)
    assert projected.sum() == pytest.approx(probabilities[kept].sum())


def test_projection_sums_duplicates_in_each_row_of_a_batch():
    translator = load_translator("fallback-first", "byte-level")
    duplicate_ids = [i for i, data in enumerate(translator.draft.token_bytes) if data == b"A"]
    probabilities = np.zeros((2, 1, len(translator.draft)), dtype=np.float32)
    probabilities[:, 0, duplicate_ids] = [[0.25, 0.5], [0.125, 0.125]]
    projected = translator.project(probabilities)
    assert projected.dtype == np.float32
    assert projected[:, 0, translator.target.encode("A")[0]].tolist() == [0.75, 0.25]


@pytest.mark.parametrize(
    ("target", "draft", "count"),
    [
        ("smollm2", "gpt2", 36_960),
        ("mistral-v1", "smollm2", 21_754),
        ("gpt2", "t5", 18_866),
        ("xlm-roberta", "qwen", 54_945),
        ("gpt2", "bert-cased", 22_355),
    ],
)
def test_known_counts_of_byte_equal_tokens(target, draft, count, require_tokenizers):
    require_tokenizers(target, draft)
    assert load_translator(draft, target).overlap().draft_shared == count


def test_overlap_in_a_text_counts_occurrences():
    # GPT-2 has " the" three times and a newline, which T5 drops.
    overlap = load_translator("gpt2", "t5").overlap(" the the\n the")
    assert overlap == Overlap(draft_shared=3, draft_total=4, target_shared=3, target_total=3)
    assert (overlap.draft_fraction, overlap.target_fraction) == (0.75, 1)
    assert load_translator("gpt2", "t5").overlap("").draft_fraction == 0


def test_control_tokens_are_matched_by_role():
    translator = load_translator("smollm2", "gpt2")
    # Both have an "<|endoftext|>", but SmolLM2-Instruct ends its text with "<|im_end|>".
    assert translator.draft.spellings[:3] == ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    assert translator.draft_to_target[:3].tolist() == [-1, -1, 50256]
    assert translator.target_to_draft[50256] == 2
    # RoBERTa's ids 0 to 3 are BOS, padding, EOS and unknown.
    assert load_translator("roberta", "smollm2").draft_to_target[:4].tolist() == [1, -1, 2, -1]


def test_tokenizers_of_equal_size_are_not_identical():
    first, second = factories.make_byte_level(seed=1), factories.make_byte_level(seed=2)
    assert first.get_vocab_size() == second.get_vocab_size()
    assert not get_translator(first, second).identical


def test_control_tokens_that_differ_make_vocabularies_differ():
    first, second = (copy.deepcopy(factories.tokenizer("byte-level")) for _ in range(2))
    first.add_special_tokens(["<image>"])
    second.add_special_tokens(["<tool>"])
    assert not get_translator(first, second).identical


def test_identical_tokenizers_project_across_embedding_sizes():
    translator = get_translator(ByT5Tokenizer(), ByT5Tokenizer())
    assert translator.identical
    assert translator.draft_to_target.tolist() == list(range(384))
    projected = translator.project(np.ones(400), 512)
    assert projected.tolist() == [1] * 384 + [0] * 128


@pytest.mark.parametrize(
    ("draft", "target"),
    [("byte-level", "fallback-first"), ("spm-bpe", "word-piece"), ("t5", "gpt2")],
)
def test_first_target_token_and_count_match_encode_continuations(draft, target):
    translator = load_translator(draft, target)
    assert (translator.target_token_count > 1).any()
    for draft_id in range(0, len(translator.draft), len(translator.draft) // 500 + 1):
        data = translator.draft.token_bytes[draft_id] or b""
        (ids,) = translator.target.encode_continuations([data])
        if translator.draft_to_target[draft_id] >= 0:
            ids = [translator.draft_to_target[draft_id]]
        elif factories.spell(translator.target, ids) != data:
            ids = []
        assert translator.first_target_token[draft_id] == (ids[0] if ids else -1)
        assert translator.target_token_count[draft_id] == len(ids)
