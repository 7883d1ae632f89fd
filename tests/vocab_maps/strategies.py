"""Hypothesis settings and texts. Set USD_TEST_PROFILE=deep for a long, random search."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.vocab_maps.tokenizer_factories import WORDS

DEEP = os.environ.get("USD_TEST_PROFILE") == "deep"
# Passed to each test, since a loaded profile would also apply to the tests of other packages.
PROFILE = settings(
    max_examples=300 if DEEP else 12,
    stateful_step_count=50 if DEEP else 20,
    derandomize=not DEEP,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

CONTROL_TEXT = ["<|endoftext|>", "</s>", "<mask>", "[MASK]", "<|im_start|>", "<extra_id_1>"]
EDGE_CASES = [
    *["  ", "\r\n", "\u3000", "\xa0", "\x00", "\x04", "\u200d"],
    *["e", "\u0301", "\u0323", "\u1112", "\u1161", "ﬁ²", "▁", "Ġ", "##", "{", "٣", "ABC", "'"],
    *["<", "|>", "<think>", "<|0.00|>", "<0x41>", "the cat sat on a mat and on a hat"],
]
fragments = st.just(" ") | st.sampled_from(WORDS) | st.sampled_from(EDGE_CASES + CONTROL_TEXT)
runs = st.builds(lambda unit, count: (unit * count)[:150], fragments, st.integers(2, 150))
long_words = st.sampled_from(
    ["0123456789", " \n\t", "的一是不了人我在有他，。", "abcdeHI"]
).flatmap(lambda alphabet: st.text(alphabet, min_size=20, max_size=80))
phrases = st.lists(fragments, max_size=10).map("".join)
texts = st.lists(phrases | runs | long_words | st.text(max_size=6), max_size=3).map("".join)
byte_strings = st.lists(texts.map(str.encode) | st.binary(max_size=4), max_size=2).map(b"".join)
