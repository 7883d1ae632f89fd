"""Where gpt2 and SmolLM2 tokenize whitespace differently."""

import pytest
import torch

import usd
from tests.model_factories import GPT2, SMOL, load_real_model, load_tokenizer
from usd.core.draft_tree import ROOT, DraftSource
from usd.core.request import Request
from usd.spec_decode.draft_model.context import DraftContext, DraftPrefix
from usd.spec_decode.draft_model.vocab_mapping import VocabMapping
from vocab_maps import get_translator


def make_mapping(draft, target):
    draft_tokenizer, target_tokenizer = load_tokenizer(draft), load_tokenizer(target)
    return VocabMapping(
        get_translator(draft_tokenizer, target_tokenizer),
        draft_vocab_size=len(draft_tokenizer),
        target_vocab_size=len(target_tokenizer),
        device=torch.device("cpu"),
    )


def test_a_trailing_blank_line_is_tokenized_for_the_drafter_as_before_a_word():
    ids, gpt2 = load_tokenizer(SMOL)("Title\n\n").input_ids, load_tokenizer(GPT2)
    context = DraftContext(make_mapping(GPT2, SMOL).translator, DraftPrefix(), len(gpt2), 1024)
    expected = gpt2("Title\n\nText").input_ids[:-1]
    _, window = context.advance_window(Request(0, ids, ids, 0, 1))
    assert window == expected != gpt2("Title\n\n").input_ids


def test_a_drafted_blank_line_is_tokenized_for_the_target_as_before_a_word():
    (path,) = make_mapping(SMOL, GPT2).retokenize_paths(
        [(tuple(load_tokenizer(SMOL)(".\n\n").input_ids), 0)]
    )
    assert path == load_tokenizer(GPT2)(".\n\nText").input_ids[:-1]


def test_only_an_indentation_suppresses_tokens():
    mapping, (space,) = make_mapping(GPT2, SMOL), load_tokenizer(GPT2)(" ").input_ids
    for text, is_suppressed in [("\n   ", True), (" ", False), ("\n", False), (" the", False)]:
        (token,) = load_tokenizer(SMOL)(text).input_ids
        assert (space in mapping.find_suppressed_ids(token)) == is_suppressed


@pytest.mark.slow
def test_the_drafter_does_not_extend_an_indentation_that_the_target_has_ended(steps):
    tokenizer = load_tokenizer(SMOL)
    pair = usd.Pair(load_real_model(SMOL), tokenizer, load_real_model(GPT2), load_tokenizer(GPT2))
    pair.complete("class A:\n        x = 1\n\ndef add(a, b):", max_new_tokens=4)
    assert tokenizer.decode(steps[0].tokens) == "\n   "
    tree = steps[1].tree
    nodes = zip(tree.tokens, tree.parents, tree.sources, strict=True)
    first_level_ids = [
        token for token, parent, source in nodes if parent == ROOT and DraftSource.DRAFTER in source
    ]
    assert first_level_ids
    assert not any(tokenizer.decode(token).strip(" ") == "" for token in first_level_ids)


def test_the_path_cache_is_bounded_and_does_not_change_results(monkeypatch):
    monkeypatch.setattr(usd.spec_decode.draft_model.vocab_mapping, "MAX_CACHED_PATHS", 6)
    ids = tuple(load_tokenizer(GPT2)("An unbelievable 1234 cats").input_ids)
    mapping = make_mapping(GPT2, SMOL)
    for end in range(1, len(ids) + 1):
        paths = [(ids[:length], skip) for length in (1, end) for skip in (0, 1)]
        assert mapping.retokenize_paths(paths) == make_mapping(GPT2, SMOL).retokenize_paths(paths)
        assert len(mapping._path_cache) <= 6 + len(paths)
