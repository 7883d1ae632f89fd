import pytest

from tests.vocab_maps import tokenizer_factories as factories

SLOW_TOKENIZERS = {"xlm-roberta", "roberta", "whisper"}  # Other tokenizers cover their families.


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_TOKENIZERS))
        for name in factories.NAMES
    ]
)
def name(request):
    """Return the name of each tokenizer under test."""
    return request.param


@pytest.fixture
def require_tokenizers():
    """Return a function that skips the test unless USD_TEST_TOKENIZERS has the named tokenizers."""

    def skip_if_missing(*names):
        if missing := set(names) - set(factories.NAMES):
            pytest.skip(f"USD_TEST_TOKENIZERS has no {', '.join(sorted(missing))}")

    return skip_if_missing
