"""Every causal model type of the installed transformers, against its own `generate`."""

import warnings

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import usd
from tests.expected_paths import BACKEND_RANKS, DRAFT_RANKS, get_expected_path
from tests.model_factories import make_batch, make_perturbed_copy, make_tiny_model
from tests.small_configs import UNBUILDABLE, VOCAB_SIZE, WINDOW, make_small_model
from usd.core.draft_tree import DraftSource
from usd.worker.layer_replacement import CompilationConfig
from usd.worker.worker_cache import get_worker

pytestmark = pytest.mark.slow

# These work as targets, but may be disabled as drafters.
NO_DRAFTER = {
    "blt": "it generates only with use_cache=False",
    "git": "under transformers 5.17 it can't run without an attention mask",
    "reformer": "it raises on the self-test's input after the prefill",
}
TYPES = [
    model_type for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if model_type not in UNBUILDABLE
]
# SHORT grows past the attention window during generation. LONG is already longer than it.
SHORT, LONG = [5, 6, 7, 5, 6, 7, 5, 6], [3 + index * 7 % 23 for index in range(WINDOW + 3)]
# The penalty keeps a model that would repeat one token from hiding a mismatch.
OPTIONS = {"max_new_tokens": WINDOW - 2, "repetition_penalty": 1.5, "do_sample": False}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.mark.parametrize("model_type", TYPES)
def test_model_type_as_target_and_as_drafter(model_type, steps, record_property):
    if (model_type, transformers.__version__) == ("gpt_bigcode", "5.17.0"):
        pytest.skip("transformers can't import it, since torch 2.16 has no torch.jit.script")
    model = make_small_model(model_type)
    draft_options = {"assistant_model": make_perturbed_copy(model, 0.03), "num_assistant_tokens": 3}
    single, padded = make_batch(SHORT) | OPTIONS | LOGITS, make_batch(LONG, SHORT[:5]) | OPTIONS
    expected, expected_rows = model.generate(**single), model.generate(**padded)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = usd.generate(model, **single, **draft_options)
        assert torch.equal(usd.generate(model, **padded, **draft_options), expected_rows)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)

    messages = [str(warning.message) for warning in caught if "self-test" in str(warning.message)]
    if any(step.tree for step in steps):
        assert not messages
        assert any(DraftSource.DRAFTER in source for step in steps for source in step.sources)
        has_branches = any(len(step.tree) > step.tree.depth for step in steps)
        drafts = "trees" if has_branches else "chains"
    else:
        assert sum("decodes without drafts" in message for message in messages) == 1
        drafts = "none"
    worker = get_worker(model, "target", CompilationConfig())
    backend = worker.capabilities.packed_forward and worker.capabilities.packed_forward.backend
    record_property("drafts", drafts)
    record_property("backend", backend)
    expected_drafts, expected_backend = get_expected_path(model_type)
    assert DRAFT_RANKS[drafts] >= DRAFT_RANKS[expected_drafts], worker.disabled_reasons
    assert BACKEND_RANKS[backend] >= BACKEND_RANKS[expected_backend], worker.disabled_reasons

    steps.clear()
    llama = make_tiny_model(vocabulary=VOCAB_SIZE)
    inputs = make_batch(SHORT) | {"max_new_tokens": 6}
    actual = usd.generate(llama, **inputs, assistant_model=model, num_assistant_tokens=2)
    assert torch.equal(actual, llama.generate(**inputs))
    has_drafted = any(
        DraftSource.DRAFTER in source for step in steps for source in step.tree.sources
    )
    assert has_drafted or model_type in NO_DRAFTER
