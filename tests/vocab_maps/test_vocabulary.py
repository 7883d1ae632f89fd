import copy
import json
import subprocess
import sys

import llguidance
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.vocab_maps import tokenizer_factories as factories
from tests.vocab_maps.strategies import CONTROL_TEXT, PROFILE, byte_strings, texts
from vocab_maps import Retokenizer, UnsupportedTokenizerError, Vocabulary, get_translator


def decode_reference(source, ids):
    if hasattr(source, "convert_tokens_to_string") and not source.is_fast:
        return source.convert_tokens_to_string(source.convert_ids_to_tokens(ids))
    decoder = getattr(source, "backend_tokenizer", source)
    if isinstance(getattr(decoder, "decoder", None), decoders.WordPiece):
        # Its clean-up joins punctuation to the word before, which belongs to neither token.
        return decoders.WordPiece(cleanup=False).decode([decoder.id_to_token(i) for i in ids])
    return decoder.decode(ids)


@PROFILE
@given(text=texts)
def test_encode_matches_the_tokenizer(name, text):
    expected = factories.encode_reference(factories.tokenizer(name), text)
    assert factories.load_vocabulary(name).encode(text) == expected


@PROFILE
@given(text=texts, data=st.data())
def test_joined_bytes_are_the_decoded_text(name, text, data):
    vocabulary = factories.load_vocabulary(name)
    drawn = data.draw(st.lists(st.integers(0, len(vocabulary) - 1), max_size=30))
    # Decoders differ in how they replace a partial character, so only valid UTF-8 tokens are kept.
    valid_ids = [
        i
        for i in drawn
        if "\ufffd" not in factories.spell(vocabulary, [i]).decode(errors="replace")
    ]
    # Decoders strip the ends of a text, so a fixed word is added at each end.
    edge_ids = vocabulary.encode("cat")
    ids = [
        i
        for i in edge_ids + vocabulary.encode(text) + valid_ids + edge_ids
        if vocabulary.token_bytes[i]
    ]
    if name == "added-tokens":  # Its own decoder corrupts this token.
        ids = [i for i in ids if vocabulary.spellings[i] != "naïveté"]
    decoded = decode_reference(factories.tokenizer(name), ids)
    joined = factories.spell(vocabulary, ids).decode(errors="replace")
    assert joined.lstrip(" ") == decoded.lstrip(" ")


@pytest.mark.parametrize("name", ["gpt2", "fallback-prepend", "digit-groups"])
def test_every_token_agrees_with_llguidance(name):
    source = factories.tokenizer(name)
    reference = llguidance.LLTokenizer(getattr(source, "backend_tokenizer", source).to_str())
    for token_id, data in enumerate(factories.load_vocabulary(name).token_bytes):
        if data and b"\xff" not in data:  # llguidance marks control tokens with that byte.
            assert reference.decode_bytes([token_id]) == data


@PROFILE
@given(batch=st.lists(byte_strings, max_size=3), offset=st.integers(0, 3))
def test_continuations_encode_the_longest_possible_prefix(name, batch, offset):
    vocabulary = factories.load_vocabulary(name)
    batch = [data[offset:] for data in batch]
    for data, ids in zip(batch, vocabulary.encode_continuations(batch), strict=True):
        assert all(vocabulary.token_bytes[token_id] for token_id in ids)
        decoded = factories.spell(vocabulary, ids)
        assert data.startswith(decoded)
        remainder = data[len(decoded) :]
        assert not any(
            remainder[:end] in vocabulary.ids_by_bytes for end in range(1, len(remainder) + 1)
        )


@pytest.mark.parametrize("words", [" the cat sat", " unbelievable hahaha 2024 it"])
def test_continuation_matches_encoding_after_a_prefix(name, words):
    vocabulary = factories.load_vocabulary(name)
    if name == "added-tokens":  # It adds a space after each added token, and "cat" is one.
        words = words.replace("cat", "mat")
    (ids,) = vocabulary.encode_continuations([words.encode()])
    assert vocabulary.encode("on") + ids == factories.encode_reference(
        factories.tokenizer(name), "on" + words
    )


def test_a_continuation_gains_no_leading_space(name):
    vocabulary = factories.load_vocabulary(name)
    (ids,) = vocabulary.encode_continuations([b"believable"])
    assert factories.spell(vocabulary, ids) == b"believable"


def test_control_text_in_a_continuation_is_plain_text(name):
    vocabulary = factories.load_vocabulary(name)
    for ids in vocabulary.encode_continuations([text.encode() for text in CONTROL_TEXT]):
        assert None not in [vocabulary.token_bytes[token_id] for token_id in ids]


def test_partial_character_merges_with_the_preceding_space():
    vocabulary = factories.load_vocabulary("gpt2")
    first, second = vocabulary.encode(" 😀")
    halves = [vocabulary.token_bytes[first], vocabulary.token_bytes[second]]
    assert vocabulary.encode_continuations(halves) == [[first], [second]]


@pytest.mark.parametrize("name", ["byte-level", "fallback-first", "word-piece", "byt5"])
def test_extensions_match_a_linear_scan(name):
    tokens = factories.load_vocabulary(name).token_bytes
    for token_id, prefix in enumerate(tokens):
        extension_ids = factories.load_vocabulary(name).extensions(token_id)
        longer = [i for i, t in enumerate(tokens) if prefix and t and t.startswith(prefix)]
        assert extension_ids.dtype == np.int64
        assert sorted(extension_ids) == [i for i in longer if tokens[i] != prefix]
    assert len(factories.load_vocabulary(name).extensions(len(tokens))) == 0


def test_unused_ids():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 7}, [("a", "b")]))
    tokenizer.decoder = decoders.Fuse()
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    assert vocabulary.token_bytes == [b"a", b"b", *[None] * 5, b"ab"]
    assert vocabulary.encode("aab") == [0, 7]
    assert get_translator(tokenizer, tokenizer).suppression_mask().sum() == 5


def test_an_added_token_has_the_bytes_that_it_matches():
    vocabulary = factories.load_vocabulary("added-tokens")
    (token_id,) = vocabulary.encode("naïveté")
    assert vocabulary.token_bytes[token_id] == "naïveté".encode()
    assert vocabulary.encode_continuations(["naïveté".encode()]) == [[token_id]]


def test_bos_and_eos_ids():
    for name, expected in {"smollm2": (1, 2), "spm-bpe": (1, 2), "byt5": (None, 1)}.items():
        vocabulary = factories.load_vocabulary(name)
        assert (vocabulary.bos_id, vocabulary.eos_id) == expected, name
    assert factories.load_vocabulary("byte-level").eos_id is None


def test_families():
    names = ["gpt2", "fallback-first", "spm-bpe", "t5", "spm-wrapped", "bert-cased", "byt5"]
    assert [factories.load_vocabulary(name).family for name in names] == [
        *["byte-level BPE", "SentencePiece BPE", "SentencePiece BPE"],
        *["Unigram", "Unigram", "WordPiece", "bytes"],
    ]


def test_padding_and_truncation_are_ignored_and_preserved():
    tokenizer = factories.make_byte_level(seed=1)
    expected = tokenizer.encode("the cat sat on a mat").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=40)
    before = tokenizer.to_str()
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    assert vocabulary.encode("the cat sat on a mat") == expected
    assert vocabulary.encode_continuations([b"the cat sat on a mat", b""]) == [expected, []]
    assert tokenizer.to_str() == before


def test_a_model_without_an_unknown_token_does_not_raise():
    vocabulary = Vocabulary.from_tokenizer(factories.make_unigram(unk_id=None))
    retokenizer = Retokenizer(vocabulary)
    retokenizer.append(b"the \xffcat{")
    assert retokenizer.ids == vocabulary.encode("the cat")
    assert vocabulary.encode_continuations([b" the{"]) == [vocabulary.encode("the")]


def make_edited(path, value):
    """Return a byte-level tokenizer whose JSON entry at `path` is `value`."""
    config = json.loads(factories.tokenizer("byte-level").to_str())
    (config["model"] if path.startswith("model.") else config)[path.split(".")[-1]] = value
    return Tokenizer.from_str(json.dumps(config))


def make_with_custom_normalizer():
    tokenizer = copy.deepcopy(factories.tokenizer("byte-level"))
    tokenizer.normalizer = normalizers.Normalizer.custom(object())
    return tokenizer


def make_without_tokens():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return tokenizer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: "openai-community/gpt2", "str has no"),
        (lambda: None, "NoneType"),
        (lambda: make_edited("decoder", None), "no decoder"),
        (lambda: make_edited("decoder", {"type": "BPEDecoder", "suffix": "</w>"}), "BPEDecoder"),
        (
            lambda: make_edited(
                "decoder", {"type": "Replace", "pattern": {"Regex": "a+"}, "content": ""}
            ),
            "Regex",
        ),
        (lambda: make_edited("model.end_of_word_suffix", "</w>"), "</w>"),
        (lambda: make_edited("model.dropout", 0.1), "dropout"),
        (
            lambda: make_edited(
                "model", {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
            ),
            "WordLevel",
        ),
        (make_with_custom_normalizer, "normalizer"),
        (make_without_tokens, "no text tokens"),
        (factories.sentencepiece.SentencePieceProcessor, "no model"),
    ],
)
def test_unsupported_tokenizer_error_names_the_component(build, message):
    with pytest.raises(UnsupportedTokenizerError, match=message):
        Vocabulary.from_tokenizer(build())


def test_the_package_imports_no_model_library():
    code = "import sys, vocab_maps; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
