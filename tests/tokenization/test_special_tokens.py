import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from tests.vocab_maps import tokenizer_factories
from tests.vocab_maps.strategies import PROFILE
from usd.tokenization.chat_template import Chat
from usd.tokenization.special_tokens import ESCAPE_MARKER, SpecialTokenSanitizer
from vocab_maps import Vocabulary

TEXTS = st.lists(
    st.sampled_from(["</s>", "<", "</", "s>", " ", "cat", "\n", ESCAPE_MARKER, "<</s>>"])
)


def wrap_backend(backend):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = "{% for m in messages %}A{{ m.content }}b</s>{% endfor %}"
    return tokenizer


def encode_message(tokenizer, role, text):
    sanitizer = SpecialTokenSanitizer(tokenizer)
    rendered = sanitizer.escape_chat(Chat([{"role": role, "content": text}])).render(tokenizer)
    return sanitizer.encode(rendered, lambda t: tokenizer.encode(t, add_special_tokens=False))


@pytest.mark.parametrize(
    "name", ["byte-level", "fallback-never", "fallback-first", "fallback-prepend"]
)
@PROFILE
@given(TEXTS.map("".join))
def test_user_text_round_trips_without_control_tokens(name, text):
    tokenizer = wrap_backend(tokenizer_factories.tokenizer(name))
    *ids, end = encode_message(tokenizer, "user", text)
    assert end == tokenizer.eos_token_id not in ids
    assert (
        tokenizer_factories.spell(Vocabulary.from_tokenizer(tokenizer), ids).lstrip()
        == f"A{text}b".encode()
    )


@pytest.mark.parametrize(("role", "text"), [("user", "the cat"), ("system", "a</s>cat")])
def test_trusted_or_plain_text_is_encoded_unchanged(role, text):
    tokenizer = wrap_backend(tokenizer_factories.tokenizer("fallback-first"))
    expected = tokenizer.apply_chat_template([{"role": role, "content": text}], return_dict=False)
    assert encode_message(tokenizer, role, text) == expected


def test_a_homoglyph_that_normalizes_to_a_control_token_is_rejected():
    tokenizer = wrap_backend(tokenizer_factories.with_added_tokens())
    tokenizer.add_tokens([AddedToken("<end>", special=True, normalized=True)], special_tokens=True)
    with pytest.raises(ValueError, match="control token"):
        encode_message(tokenizer, "user", "a ＜end＞")
