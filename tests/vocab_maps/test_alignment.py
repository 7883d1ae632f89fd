from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.vocab_maps import tokenizer_factories as factories
from tests.vocab_maps.strategies import PROFILE, texts
from vocab_maps import align

WORD_LISTS = st.lists(st.sampled_from(["the", "cat", "unbelievable", "123", "sat"]), min_size=1)


def split_aligned(text, a, b):
    groups = align(text, factories.tokenizer(a), factories.tokenizer(b))
    return [text[group.start : group.end] for group in groups]


@PROFILE
@given(texts, st.sampled_from(["gpt2", "t5", "byt5", "spm-bpe"]))
def test_groups_partition_the_text_and_both_encodings(name, text, other):
    groups = align(text, factories.tokenizer(name), factories.load_vocabulary(other))
    offsets = [0, *(group.end for group in groups)]
    assert [(group.start, group.end) for group in groups] == list(pairwise(offsets))
    assert offsets[-1] == len(text) and offsets == sorted(set(offsets))
    a_ids = [token_id for group in groups for token_id in group.a_ids]
    b_ids = [token_id for group in groups for token_id in group.b_ids]
    assert a_ids == factories.load_vocabulary(name).encode(text)
    assert b_ids == factories.load_vocabulary(other).encode(text)


@PROFILE
@given(texts)
def test_groups_are_minimal_for_lossless_encodings(name, text):
    vocabularies = [factories.load_vocabulary(name), factories.load_vocabulary("gpt2")]
    boundaries = {len(text[:end].encode()) for end in range(1, len(text) + 1)}
    for vocabulary in vocabularies:
        ids = vocabulary.encode(text)
        prefix_length = len(decoded := factories.spell(vocabulary, ids)) - len(text.encode())
        if decoded not in (text.encode(), b" " + text.encode()) or (
            prefix_length and text[:1].isspace()
        ):
            return
        boundaries &= {
            len(factories.spell(vocabulary, ids[:count])) - prefix_length
            for count in range(len(ids) + 1)
        }
    assert {len(text[: group.end].encode()) for group in align(text, *vocabularies)} == boundaries


@PROFILE
@given(WORD_LISTS, st.sampled_from([" ", "  ", "\n", " \n "]))
def test_group_tokens_decode_to_the_group_text_ignoring_whitespace(name, words, separator):
    text = separator + separator.join(words)
    vocabularies = (factories.load_vocabulary(name), factories.load_vocabulary("bert-uncased"))
    groups = align(text, *vocabularies)
    assert len(groups) >= len(words) - 1 or name == "prefix_length-tokens"
    for group in groups:
        for vocabulary, ids in zip(vocabularies, (group.a_ids, group.b_ids), strict=True):
            decoded = b"".join(factories.spell(vocabulary, ids).split()).decode()
            assert decoded == "".join(text[group.start : group.end].split())


@pytest.mark.parametrize(
    ("text", "a", "b", "expected"),
    [
        ("In 1999 it", "gpt2", "smollm2", ["In", " 1999", " it"]),
        ("a😀b", "spm-bpe", "byt5", ["a", "😀", "b"]),
        ("a😀b", "fallback-first", "byt5", ["a", "😀", "b"]),
        ("cafe\u0301 a", "digit-groups", "gpt2", ["cafe\u0301", " a"]),
        ("Cafe\u0301 Cat", "bert-uncased", "bert-cased", ["Cafe\u0301", " Cat"]),
        ("ﬁ the", "t5", "byt5", ["ﬁ", " the"]),
        ("the</s>the", "spm-wrapped", "t5", ["the", "</s>", "the"]),
        ("Hi<|endoftext|>Hi", "gpt2", "byt5", ["Hi", "<|endoftext|>", "Hi"]),
        ("cat\n", "t5", "gpt2", ["cat", "\n"]),
        ("", "t5", "gpt2", []),
    ],
)
def test_known_cases(text, a, b, expected):
    assert split_aligned(text, a, b) == expected
