import copy
import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedTokenizerFast

from tests.vocab_maps import tokenizer_factories as factories
from vocab_maps import Vocabulary, get_translator
from vocab_maps.cache import CACHE_SIZE


def make_wrapped_tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=factories.make_byte_level(), eos_token="</s>")


def make_unique_tokenizer(label):
    tokenizer = copy.deepcopy(factories.tokenizer("byte-level"))
    tokenizer.add_tokens([f"<{label}>"])
    return tokenizer


TOKENIZER_FACTORIES = [
    factories.make_byte_level,
    make_wrapped_tokenizer,
    factories.make_sentencepiece_bpe,
    factories.ByT5Tokenizer,
]


@pytest.mark.parametrize(
    "make_tokenizer", [*TOKENIZER_FACTORIES, factories.make_wrapped_sentencepiece]
)
def test_equal_tokenizers_share_an_entry(make_tokenizer):
    target = factories.tokenizer("byte-level")
    assert get_translator(make_tokenizer(), target) is get_translator(make_tokenizer(), target)


@pytest.mark.parametrize("make_tokenizer", TOKENIZER_FACTORIES)
def test_no_tokenizer_is_kept_alive(make_tokenizer):
    tokenizer = make_tokenizer()
    if hasattr(tokenizer, "add_tokens"):  # A cached equal tokenizer would hide a reference.
        tokenizer.add_tokens(["<kept alive>"])
    translator = get_translator(tokenizer, tokenizer)
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None
    token_ids = translator.draft.encode("the cat")
    assert factories.spell(translator.draft, token_ids).endswith(b"the cat")


@pytest.mark.parametrize(
    "make_tokenizer", [factories.make_byte_level, make_wrapped_tokenizer, factories.ByT5Tokenizer]
)
def test_add_tokens_creates_a_new_entry_and_preserves_the_old_one(make_tokenizer):
    tokenizer = make_tokenizer()
    before = get_translator(tokenizer, tokenizer)
    ids = before.draft.encode("<new>")
    tokenizer.add_tokens(["<new>"])
    after = get_translator(tokenizer, tokenizer)
    assert after.draft.encode("<new>") == [len(before.draft)]
    assert before.draft.encode("<new>") == ids


@pytest.mark.parametrize(
    "edit",
    [
        lambda tokenizer: tokenizer.add_tokens(["a"]),  # Already a token, so the size stays.
        lambda tokenizer: setattr(tokenizer, "eos_token", "a"),
        lambda tokenizer: setattr(tokenizer, "split_special_tokens", True),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.NFD()),
    ],
)
def test_edits_that_keep_the_size_are_detected(edit):
    tokenizer, text = make_wrapped_tokenizer(), "the café</s>"
    before = Vocabulary.from_tokenizer(tokenizer)
    edit(tokenizer)
    after = Vocabulary.from_tokenizer(tokenizer)
    assert after is not before
    assert after.encode(text) == factories.encode_reference(tokenizer, text)


def test_equal_tokens_with_other_merges_do_not_share_an_entry():
    tokenizer = factories.tokenizer("byte-level")
    config = json.loads(tokenizer.to_str())
    config["model"]["merges"] = []
    unmerged = Tokenizer.from_str(json.dumps(config))
    translator = get_translator(tokenizer, unmerged)
    assert translator.identical
    assert (len(translator.draft.encode(" the")), len(translator.target.encode(" the"))) == (1, 4)


def test_retraining_a_tokenizer_does_not_affect_an_equal_one():
    retrained, duplicate = make_unique_tokenizer("duplicate"), make_unique_tokenizer("duplicate")
    assert Vocabulary.from_tokenizer(retrained) is Vocabulary.from_tokenizer(duplicate)
    retrained.train_from_iterator(["other words"], factories.make_byte_trainer())
    assert (
        Vocabulary.from_tokenizer(duplicate).encode(" the cat") == duplicate.encode(" the cat").ids
    )


def test_threads_share_one_translator():
    drafts = [make_unique_tokenizer("threads") for _ in range(8)]
    target = factories.tokenizer("unigram")
    with ThreadPoolExecutor(8) as executor:
        translators = list(executor.map(lambda draft: get_translator(draft, target), drafts * 4))
    assert len(set(translators)) == 1


def test_cache_is_bounded():
    target = factories.tokenizer("unigram")
    drafts = [
        weakref.ref(get_translator(make_unique_tokenizer(i), target).draft)
        for i in range(3 * CACHE_SIZE)
    ]
    gc.collect()
    assert 0 < sum(draft() is not None for draft in drafts) <= CACHE_SIZE
