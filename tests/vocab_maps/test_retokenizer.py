import codecs
import dataclasses
import random

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from tests.vocab_maps import tokenizer_factories as factories
from tests.vocab_maps.strategies import PROFILE, byte_strings
from vocab_maps import Retokenizer, Vocabulary


def has_long_repeat(data):
    """Return whether a 128-byte substring occurs again at an offset of at most 128 bytes."""
    return any(data[i : i + 128] in data[i + 1 : i + 256] for i in range(len(data) - 128))


class CheckedRetokenizer:
    """A retokenizer that is compared with encoding the whole text after every edit."""

    def __init__(self, name):
        self.tokenizer = factories.tokenizer(name)
        self.vocabulary = factories.load_vocabulary(name)
        self.retokenizer = Retokenizer(self.vocabulary)
        self.data = b""

    def append(self, data, chunk_size):
        for start in range(0, len(data), chunk_size):
            self.data += data[start : start + chunk_size]
            self.check_edit(self.retokenizer.append, data[start : start + chunk_size])

    def rollback(self, size):
        self.data = self.data[:size]
        self.check_edit(self.retokenizer.rollback, size)

    def check_edit(self, edit, argument):
        before = list(self.retokenizer.ids)
        unchanged = edit(argument)
        ids = self.retokenizer.ids
        assert unchanged <= len(before) and before[:unchanged] == ids[:unchanged]
        assert unchanged in (len(before), len(ids)) or before[unchanged] != ids[unchanged]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(self.data)
        assert self.retokenizer.pending == decoder.getstate()[0]
        assert self.retokenizer.size == len(self.data)
        expected = factories.encode_reference(self.tokenizer, text)
        if ids != expected and self.vocabulary.family == "Unigram":
            self.check_unigram_exception(ids, expected)
        else:
            assert ids == expected

    def check_unigram_exception(self, ids, expected):
        """Only a score tie or a long repeat may be split differently. The text must be equal."""
        assert factories.spell(self.vocabulary, ids) == factories.spell(self.vocabulary, expected)
        assert sorted(ids) == sorted(expected) or has_long_repeat(self.data)


def test_appends_and_rollbacks_equal_encoding_the_whole_text(name):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.checked = CheckedRetokenizer(name)

        @rule(data=byte_strings, chunk_size=st.sampled_from([2, 5, 13, 1000]))
        def append(self, data, chunk_size):
            self.checked.append(data, chunk_size)

        @rule(count=st.integers(0, 8) | st.integers(0, 300))
        def rollback(self, count):
            self.checked.rollback(max(len(self.checked.data) - count, 0))

    run_state_machine_as_test(Machine, settings=PROFILE)


LONG_RANGE_TEXTS = [
    "a\n" + " " * 150 + "\nb",  # The second newline joins the spaces to the first.
    "the cat" + " " * 150 + "<mask> b",
    "on a" + "\u0301" * 70 + "\u0323 b",  # The last accent sorts first and composes.
    "un" + "\x04" * 150 + "believable",
    "a " + "hi" * 70 + " b",  # WordPiece maps a word of over 100 characters to [UNK].
    "x " + "1234567" * 20 + " b",
    "a the cat sat on a mat and on a hat b",
    "a " + "a" * 330 + " b",
]


def test_appended_character_changes_distant_tokens(name):
    for text in LONG_RANGE_TEXTS:
        checked = CheckedRetokenizer(name)
        checked.append(text.encode(), 7)
        assert checked.retokenizer.ids == factories.encode_reference(checked.tokenizer, text)


@pytest.mark.parametrize("spaces", [300, 301, 302])
def test_a_rollback_into_a_run_of_added_tokens(spaces):
    # After an added token, "x" and " x" encode alike, so the end hides how the run is split.
    checked = CheckedRetokenizer("added-tokens")
    checked.append(b"a" + b" " * spaces + b"x", 1000)
    checked.rollback(200)


@pytest.mark.parametrize("chunk_size", [1, 7])
def test_out_of_phase_digit_groups_do_not_validate_a_window(chunk_size):
    # Digits are split in threes. Only "12" has a token, so the zeros hide the phase.
    tokens = {token: token_id for token_id, token in enumerate(["0", "1", "2", "12"])}
    tokenizer = Tokenizer(models.BPE(tokens, [("1", "2")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    tokenizer.decoder = decoders.ByteLevel()
    for zeros in range(90, 93):
        text = "21" + "0" * 40 + "21" + "0" * zeros + "21" + "0" * 70 + "121212"
        retokenizer = Retokenizer(Vocabulary.from_tokenizer(tokenizer))
        for start in range(0, len(text), chunk_size):
            retokenizer.append(text[start : start + chunk_size].encode())
        assert retokenizer.ids == tokenizer.encode(text).ids


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 5])
def test_accent_at_the_window_start_is_not_an_unknown_token(chunk_size):
    CheckedRetokenizer("t5").append("haha\u0301<extra_id_1> ".encode() * 12, chunk_size)


def test_a_long_unigram_piece_is_completed_inside_a_long_word():
    checked = CheckedRetokenizer("unigram")
    checked.append("".join(map(str, range(100, 150))).encode() + b"believabl", 1000)
    checked.append(b"e", 1)
    assert checked.vocabulary.token_bytes[checked.retokenizer.ids[-1]] == b"believable"


def test_a_chat_template_becomes_control_ids():
    tokenizer = factories.tokenizer("smollm2")
    messages = [{"role": "user", "content": "Hi 😀"}]
    checked = CheckedRetokenizer("smollm2")
    checked.append(tokenizer.apply_chat_template(messages, tokenize=False).encode(), 1)
    assert checked.retokenizer.ids == tokenizer.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize(
    ("target", "draft"),
    [("gpt2", "t5"), ("t5", "gpt2"), ("gpt2", "fallback-prepend"), ("fallback-first", "gpt2")],
)
def test_continuation_of_a_word_gains_no_leading_space(target, draft):
    target_vocabulary = factories.load_vocabulary(target)
    retokenizer = Retokenizer(factories.load_vocabulary(draft))
    retokenizer.append(b"That is")
    for ids in target_vocabulary.encode_continuations([b" un", b"believable"]):
        retokenizer.append(factories.spell(target_vocabulary, ids))
    assert retokenizer.ids == factories.encode_reference(
        factories.tokenizer(draft), "That is unbelievable"
    )


@pytest.mark.parametrize("size", [-1, 4])
def test_rollback_beyond_the_text_raises(size):
    retokenizer = Retokenizer(factories.load_vocabulary("byte-level"))
    retokenizer.append(b"cat")
    with pytest.raises(ValueError, match="3 bytes"):
        retokenizer.rollback(size)


def make_counting_retokenizer(name):
    """Return a retokenizer and the lengths of the texts that it encodes, as a measure of cost."""
    backend, lengths = factories.load_vocabulary(name).backend, []

    def encode(text):
        lengths.append(len(text))
        return backend.encode(text)

    return Retokenizer(Vocabulary(dataclasses.replace(backend, encode=encode))), lengths


def sample_text(pieces, length):
    return "".join(random.Random(0).choices(pieces, k=length))[:length]


FAMILIES = ["gpt2", "fallback-prepend", "t5", "xlm-roberta", "bert-cased", "spm-unigram"]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "pieces", [[" " + word for word in factories.WORDS], "的一是不了人我在有他，"]
)
def test_edit_cost_is_independent_of_the_text_length(name, pieces):
    retokenizer, lengths = make_counting_retokenizer(name)
    prompt = sample_text(pieces, 10_000)
    retokenizer.append(prompt.encode())
    assert sum(lengths) < 1.1 * len(prompt)
    lengths.clear()
    for character in prompt[:200]:
        retokenizer.append((character + "x").encode())
        retokenizer.rollback(retokenizer.size - 1)
    assert max(lengths) < 500


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("pieces", ["a", " ", "\n", "中", "0123456789", " \n", ["ha"]])
def test_run_cost_is_linear_in_its_length(name, pieces):
    costs = []
    for length in (2000, 8000):
        retokenizer, lengths = make_counting_retokenizer(name)
        text = sample_text(pieces, length)
        for start in range(0, length, 50):
            retokenizer.append(text[start : start + 50].encode())
        costs.append(sum(lengths))
    assert costs[1] < 6 * costs[0]  # Linear gives 4, and quadratic 16.
    vocabulary = retokenizer.vocabulary
    assert factories.spell(vocabulary, retokenizer.ids) == factories.spell(
        vocabulary, vocabulary.encode(text)
    )
