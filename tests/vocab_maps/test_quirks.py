"""Edge cases of real tokenizers, one per test."""

import copy

import pytest

from tests.vocab_maps import tokenizer_factories as factories
from vocab_maps import Retokenizer, Vocabulary, get_translator


def retokenize(name, text):
    """Return the bytes of each token after `text` has been appended byte by byte."""
    retokenizer = Retokenizer(factories.load_vocabulary(name))
    for byte in text.encode():
        retokenizer.append(bytes([byte]))
    assert retokenizer.ids == factories.encode_reference(factories.tokenizer(name), text)
    return [retokenizer.vocabulary.token_bytes[token_id] for token_id in retokenizer.ids]


def round_trip(name, text):
    vocabulary = factories.load_vocabulary(name)
    (token_ids,) = vocabulary.encode_continuations([text.encode()])
    return factories.spell(vocabulary, token_ids).decode()


@pytest.fixture(params=["mistral-v1", "fallback-first"])
def metaspace_name(request, require_tokenizers):
    require_tokenizers(request.param)
    return request.param


@pytest.fixture(params=["mistral-v1-prepend", "fallback-prepend"])
def prepend_name(request, require_tokenizers):
    require_tokenizers(request.param)
    return request.param


def test_a_leading_space_is_absorbed(metaspace_name):
    assert retokenize(metaspace_name, "Hi") == retokenize(metaspace_name, " Hi") == [b" Hi"]
    assert (round_trip(metaspace_name, "Hi"), round_trip(metaspace_name, " Hi")) == ("Hi", " Hi")


def test_a_leading_space_is_doubled(prepend_name):
    assert b"".join(retokenize(prepend_name, " Hi")) == b"  Hi"
    assert (round_trip(prepend_name, "Hi"), round_trip(prepend_name, " Hi")) == ("Hi", " Hi")


def test_no_space_after_a_control_token(metaspace_name):
    assert retokenize(metaspace_name, "</s>Hi") == [None, b"Hi"]


def test_a_space_after_a_control_token(prepend_name):
    assert retokenize(prepend_name, "</s>Hi") == retokenize("t5", "</s>Hi") == [None, b" Hi"]


def test_duplicate_ids_map_to_the_emitted_id(metaspace_name):
    translator = get_translator(factories.tokenizer("gpt2"), factories.tokenizer(metaspace_name))
    ids = {spelling: i for i, spelling in enumerate(translator.target.spellings)}
    (draft_id,) = translator.draft.encode("A")
    assert translator.draft_to_target[draft_id] == ids["A"]
    assert translator.target_to_draft[[ids["A"], ids["<0x41>"]]].tolist() == [draft_id] * 2


def test_mistral_has_125_duplicates(require_tokenizers):
    require_tokenizers("mistral-v1")
    vocabulary = factories.load_vocabulary("mistral-v1")
    assert sum(map(bool, vocabulary.token_bytes)) - len(vocabulary.ids_by_bytes) == 125


def test_partial_character_is_pending():
    assert retokenize("gpt2", "😀") == [b"\xf0\x9f\x98", b"\x80"]
    retokenizer = Retokenizer(factories.load_vocabulary("gpt2"))
    retokenizer.append(b"\xf0\x9f\x98")
    assert (retokenizer.ids, retokenizer.pending) == ([], b"\xf0\x9f\x98")


@pytest.mark.parametrize("name", ["qwen", "digit-groups"])
def test_accents_are_composed_except_in_a_continuation(name, require_tokenizers):
    require_tokenizers(name)
    assert b"".join(retokenize(name, "cafe\u0301")).decode() == "caf\xe9"
    assert round_trip(name, "cafe\u0301") == "cafe\u0301"


def test_lossy_normalizers():
    assert b"".join(retokenize("t5", "ﬁ²\n\nb")) == b" fi2 b"
    assert retokenize("bert-uncased", "Hello") == [b" hello"]


def test_unknown_text():
    assert retokenize("t5", "a{中").count(None) == 1
    assert round_trip("t5", "ab{c") == "ab"
    assert b"".join(retokenize("smollm2", "a\x04b")) == b"ab"
    assert round_trip("smollm2", "a\x04b") == "a"
    ids_by_bytes = factories.load_vocabulary("smollm2").ids_by_bytes
    assert sum(bytes([byte]) not in ids_by_bytes for byte in range(256)) == 21


def test_literal_space_marker(metaspace_name):
    assert retokenize(metaspace_name, "a▁b") == retokenize(metaspace_name, "a b")
    assert round_trip(metaspace_name, "a▁b") == "a▁b"


def test_pre_tokenizer_lookahead():
    assert retokenize("gpt2", "a\n\n") == [b"a", b"\n\n"]
    assert retokenize("gpt2", "a\n\nb") == [b"a", b"\n", b"\n", b"b"]


@pytest.mark.parametrize("prefix", ["", "1", "12"])
def test_digits_are_grouped_from_the_left(prefix):
    tokens = retokenize("digit-groups", "x" + prefix + "123" * 60)
    assert tokens.count(b"123") == {"": 60, "1": 0, "12": 0}[prefix]


def test_control_token_string_in_user_text():
    assert retokenize("gpt2", "a<|endoftext|>") == [b"a", None]
    assert round_trip("gpt2", "<|endoftext|>") == "<|endoftext|>"
    tokenizer = copy.deepcopy(factories.tokenizer("byte-level"))
    tokenizer.encode_special_tokens = True
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    assert factories.spell(vocabulary, vocabulary.encode("</s>")) == b"</s>"


def test_control_ids_include_flagged_added_tokens():
    assert len(factories.tokenizer("smollm2").all_special_ids) == 3
    assert factories.load_vocabulary("smollm2").token_bytes.count(None) == 17


def test_an_added_token_strips_spaces():
    assert retokenize("roberta", "a    <mask>") == [b"a", None]


def test_whisper_has_an_empty_token_and_unflagged_timestamps():
    translator = get_translator(factories.tokenizer("whisper"), factories.tokenizer("gpt2"))
    assert translator.draft.token_bytes[50256] == b""
    assert translator.draft_to_target[50256] == -1
    assert len(translator.draft.extensions(50256)) == 0
    assert retokenize("whisper", "a<|0.00|>") == [b"a", b"<|0.00|>"]
    assert translator.suppression_mask()[-1501:].all()


def test_sizes_include_added_tokens_and_padding_rows():
    assert factories.tokenizer("whisper").vocab_size == 50258
    assert len(factories.load_vocabulary("whisper")) == 51865
    translator = get_translator(factories.tokenizer("t5"), factories.tokenizer("t5"))
    mask = translator.suppression_mask(32_128)
    assert mask.tolist() == [False] * 32_100 + [True] * 28


def test_clean_up_does_not_affect_token_bytes():
    tokenizer = factories.tokenizer("t5")
    ids = factories.encode_reference(tokenizer, "a , b .")
    assert tokenizer.decode(ids, clean_up_tokenization_spaces=True) == "a, b."
    assert b"".join(retokenize("t5", "a , b .")) == b" a , b ."
