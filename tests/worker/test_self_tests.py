"""A defect in a fast path is detected, and the output stays that of `generate`."""

import sys
import warnings
from types import MethodType

import pytest
import torch

import usd
from tests.model_factories import DEVICE, make_batch, make_perturbed_copy, make_tiny_model
from tests.worker.workers import get_packed_forward, get_target_worker
from usd.core import self_test
from usd.core.self_test import NumericalMismatchError
from usd.kernels.cpu import attention
from usd.kernels.tree_attention import PATH
from usd.layers.linear import PackedLinear, can_pack
from usd.models.module_tree import copy_module_tree
from usd.worker import paged_model_runner
from usd.worker.layer_replacement import get_packed_layers
from usd.worker.self_tests import capabilities
from usd.worker.self_tests.reference_logits import ReferenceLogits

INPUTS = make_batch([5, 6, 7, 5, 6, 7, 5, 6]) | {"max_new_tokens": 12}


def collect_warnings(model, expected, **options):
    """Check that two calls generate `expected`, and return their self-test warnings."""
    options = {
        "assistant_model": make_perturbed_copy(make_tiny_model()),
        "num_assistant_tokens": 3,
    } | options
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(usd.generate(model, **INPUTS, **options), expected)
    return [str(warning.message) for warning in caught if "self-test" in str(warning.message)]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda logits: logits[-1:],
        lambda logits: logits[:, :-1],
        lambda logits: logits.roll(1, 0),
        lambda logits: logits.index_fill(1, torch.tensor(3), torch.nan),
        lambda logits: logits.index_fill(1, torch.tensor(3), -torch.inf),
        lambda logits: logits + 0.01 * (torch.arange(len(logits)) == 2)[:, None],
    ],
)
def test_reference_rejects_other_shapes_and_values(corrupt):
    reference = ReferenceLogits.from_model(make_tiny_model(), is_exact=True)
    reference.assert_close(reference.logits.clone())
    with pytest.raises(NumericalMismatchError):
        reference.assert_close(corrupt(reference.logits))


@pytest.mark.skipif(DEVICE != "cpu" or not can_pack(torch.float32), reason="needs packed layers")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("family", "width"), [("llama", "hidden_size"), ("gpt2", "n_embd")])
def test_wrong_packed_layers_fall_back_to_the_original_ones(family, width, inplace, monkeypatch):
    model, forward = make_tiny_model(family, **{width: 256}), PackedLinear.forward
    expected, weights = model.generate(**INPUTS), make_perturbed_copy(model, 0).state_dict()
    monkeypatch.setattr(PackedLinear, "forward", lambda *args: forward(*args).flip(-1))
    with pytest.warns(UserWarning, match="runs on its original layers"):
        worker = get_target_worker(model, inplace)
    assert worker.capabilities.supports_trees(20) and not get_packed_layers(worker.model)
    assert collect_warnings(model, expected, assistant_model=None) == []
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_model_that_cannot_be_copied_runs_directly(steps):
    model = make_tiny_model()
    mlp = model.model.layers[0].mlp
    mlp.up_proj._call_impl = MethodType(lambda self, inputs: -self.forward(inputs), mlp.up_proj)
    [message] = collect_warnings(model, model.generate(**INPUTS))
    assert "runs on its original layers" in message
    assert any(step.tree for step in steps)


def test_wrong_trees_fall_back_to_chains(monkeypatch, steps):
    model, build_metadata = make_tiny_model(), paged_model_runner._build_tree_metadata

    def attend_to_sibling(length, token_count, tree):
        metadata = build_metadata(length, token_count, tree)
        metadata[token_count:, PATH] = length
        return metadata

    monkeypatch.setattr(paged_model_runner, "_build_tree_metadata", attend_to_sibling)
    assert collect_warnings(model, model.generate(**INPUTS)) == []
    assert any(step.accepted for step in steps)
    assert all(len(step.tree) == step.tree.depth for step in steps)


@pytest.mark.skipif(DEVICE != "cpu", reason="the kernel needs a CPU")
@pytest.mark.parametrize("defect", ["wrong", "missing"])
def test_failing_attention_kernel_falls_back_to_gathering(defect, monkeypatch, steps):
    assert get_packed_forward(make_tiny_model()).backend == "cpu"
    model, attend = make_tiny_model(), attention.attend
    monkeypatch.setattr(self_test, "_kernel_results", {})
    if defect == "wrong":
        monkeypatch.setattr(attention, "attend", lambda *args: 1.01 * attend(*args))
    else:
        monkeypatch.setitem(sys.modules, attention.__name__, None)
    [message] = collect_warnings(model, model.generate(**INPUTS))
    assert "without the attention kernel" in message
    assert get_packed_forward(model).backend == "gather"
    assert any(len(step.tree) > step.tree.depth for step in steps)


def test_wrong_compiled_layers_fall_back_to_eager_ones(monkeypatch, steps):
    def miscompile_layers(model):
        compiled = copy_module_tree(model)
        compiled.model.layers[0].mlp.act_fn = torch.nn.Tanh()
        return compiled

    monkeypatch.setattr(capabilities, "compile_layers", miscompile_layers)
    model = make_tiny_model()
    expected = model.generate(**INPUTS)
    [message] = collect_warnings(model, expected, assistant_model=None, compile=True)
    assert "runs uncompiled" in message


@pytest.mark.parametrize("defect", ["one token's logits", "sees later tokens", "raises"])
def test_model_that_fails_its_self_tests_decodes_without_drafts(defect, steps):
    model = make_tiny_model()
    if defect == "one token's logits":
        model.lm_head.register_forward_hook(lambda _, __, logits: logits[:, -1:])
    elif defect == "sees later tokens":
        model.model.norm.register_forward_hook(lambda _, __, out: out + 0.1 * out.roll(-1, 1))
    else:
        model.model.embed_tokens.register_forward_pre_hook(reject_self_test_prompt)
    [message] = collect_warnings(model, model.generate(**INPUTS))
    assert "decodes without drafts" in message
    assert not any(step.tree for step in steps)


def test_drafter_that_fails_its_self_test_is_unused():
    model, drafter = make_tiny_model(), make_tiny_model()
    drafter.model.embed_tokens.register_forward_pre_hook(reject_self_test_prompt)
    [message] = collect_warnings(model, model.generate(**INPUTS), assistant_model=drafter)
    assert "proposes no drafts" in message
    with pytest.raises(ValueError, match="needs a drafter that runs: unsupported input"):
        usd.generate(model, **INPUTS, assistant_model=drafter, method="intersection")


def reject_self_test_prompt(_, inputs):
    if inputs[0].shape[1] == 5:
        raise NotImplementedError("unsupported input")
