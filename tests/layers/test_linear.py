"""Packed and quantized layers against the original layers."""

from functools import partialmethod

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import usd
from tests.model_factories import (
    DEVICE,
    GPT2,
    encode_batch,
    load_real_model,
    load_tokenizer,
    make_batch,
    make_tiny_model,
)
from usd.layers import linear
from usd.worker import quantization
from usd.worker.layer_replacement import CompilationConfig, count_weight_bytes
from usd.worker.worker_cache import get_worker

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="packing is for the CPU")
WIDE = {"hidden_size": 256, "intermediate_size": 256}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", [nn.Linear(256, 384), Conv1D(384, 256)], ids=["Linear", "Conv1D"])
def test_packed_layer_preserves_its_weights_exactly(layer, dtype):
    layer = layer.to(dtype)
    packed, inputs = linear.pack_linear(layer), torch.randn(2, 5, 256).to(dtype)
    assert torch.equal(packed.weight, layer.weight)
    assert all(
        torch.equal(packed.state_dict()[name], value) for name, value in layer.state_dict().items()
    )
    with torch.no_grad():
        torch.testing.assert_close(packed(inputs), layer(inputs), atol=0.02, rtol=0.02)


KERNEL_BUGS = {
    "outputs in reverse": lambda forward, layer, inputs: forward(layer, inputs).flip(-1),
    "inputs in reverse": lambda forward, layer, inputs: forward(layer, inputs.flip(-1)),
    "tokens in reverse": lambda forward, layer, inputs: forward(layer, inputs.flip(-2)),
    "one token": lambda forward, layer, inputs: forward(layer, inputs)[..., :1, :],
    "rows flattened": lambda forward, layer, inputs: forward(layer, inputs.flatten(0, -2)),
    "no bias": lambda forward, layer, x: (
        forward(layer, x) - (0 if layer.bias is None else layer.bias)
    ),
    "strides ignored": lambda forward, layer, x: forward(
        layer, x.as_strided([x.numel()], [1]).view_as(x)
    ),
    "another dtype": lambda forward, layer, inputs: forward(layer, inputs).double(),
    "NaN": lambda forward, layer, inputs: forward(layer, inputs) * torch.nan,
}


@pytest.mark.parametrize("bug", KERNEL_BUGS)
def test_incorrect_kernel_fails_its_self_test(bug, monkeypatch):
    def run_self_tests():
        return linear.can_pack.__wrapped__(torch.float32), quantization.can_quantize.__wrapped__()

    assert run_self_tests() == (True, True)
    for layer_class in (linear.PackedLinear, quantization.Int8Linear):
        monkeypatch.setattr(
            layer_class, "forward", partialmethod(run_with_bug, bug, layer_class.forward)
        )
    assert run_self_tests() == (False, False)


def run_with_bug(layer, bug, forward, inputs):
    return KERNEL_BUGS[bug](forward, layer, inputs)


def test_kernel_that_rounds_float32_to_half_fails_its_self_test(monkeypatch):
    forward = linear.PackedLinear.forward
    monkeypatch.setattr(linear.PackedLinear, "forward", lambda s, x: forward(s, x.half().float()))
    assert not linear.can_pack.__wrapped__(torch.float32)


def test_quantized_layer_exposes_its_weight_in_the_original_layout():
    model = make_tiny_model("gpt2", n_embd=128)
    layer = model.transformer.h[0].mlp.c_fc
    quantized = quantization.create_quantizer(model)(layer)
    assert isinstance(quantized, quantization.Int8Linear)
    torch.testing.assert_close(quantized.weight, layer.weight, atol=0.03, rtol=0)


@pytest.mark.slow
def test_quantized_drafter_has_a_small_kl_divergence():
    model = load_real_model(GPT2)
    worker = get_worker(model, "drafter", CompilationConfig())
    text = "The river rose in the night, and by morning the lower town was empty."
    inputs = encode_batch(load_tokenizer(GPT2), text)
    with torch.no_grad():
        expected = model(**inputs).logits.log_softmax(-1)
        actual = worker.model(**inputs).logits.log_softmax(-1)
    kl_divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
    assert kl_divergence < 0.06
    assert isinstance(worker.model.lm_head, quantization.Int8Linear)


def test_original_layers_are_used_if_the_kernels_raise(monkeypatch):
    def raise_attribute_error(*_):
        raise AttributeError

    for layer_class in (linear.PackedLinear, quantization.Int8Linear):
        monkeypatch.setattr(layer_class, "forward", raise_attribute_error)
    monkeypatch.setattr(linear, "can_pack", linear.can_pack.__wrapped__)
    monkeypatch.setattr(quantization, "can_quantize", quantization.can_quantize.__wrapped__)
    model, inputs = make_tiny_model(**WIDE), make_batch([5, 6]) | {"max_new_tokens": 8}
    assert torch.equal(
        usd.generate(model, **inputs, assistant_model=model), model.generate(**inputs)
    )


@pytest.mark.parametrize("family", ["t5", "mamba"])
@pytest.mark.filterwarnings("ignore:.*decodes without drafts")
@pytest.mark.filterwarnings("error:.*runs on its ordinary layers")
def test_models_that_access_layer_weights_directly(family):
    sizes = {
        "t5": {"d_model": 256, "d_ff": 256, "spread": 0.03},
        "mamba": {"hidden_size": 256, "time_step_rank": 64, "spread": 0.03},
    }
    model = make_tiny_model(family, **sizes[family])
    inputs = make_batch([5, 6]) | {"max_new_tokens": 8}
    actual = usd.generate(model, **inputs, assistant_model=model, num_assistant_tokens=2)
    assert torch.equal(actual, model.generate(**inputs))


@pytest.mark.slow
def test_model_loaded_by_name_stores_its_weights_once():
    pair, original = usd.load(GPT2, device="cpu"), load_real_model(GPT2)
    layers = [
        model.transformer.h[0].mlp.c_fc for model in (pair.model, pair.get_workers()[0].model)
    ]
    assert layers[0].packed is layers[1].packed
    assert (
        count_weight_bytes(pair.model)
        == count_weight_bytes(original) + original.lm_head.weight.nbytes
    )
    expected = original.state_dict()
    assert all(
        torch.equal(value, expected[name]) for name, value in pair.model.state_dict().items()
    )


@pytest.mark.parametrize(
    ("role", "dtype", "fused"),
    [
        ("target", torch.float32, True),
        ("target", torch.bfloat16, False),
        ("drafter", torch.bfloat16, True),
    ],
)
def test_gelu_is_fused_unless_it_changes_the_target_logits(role, dtype, fused):
    model = make_tiny_model("gpt2").to(dtype)
    optimized = get_worker(model, role, CompilationConfig()).model
    assert isinstance(optimized.transformer.h[0].mlp.act, nn.GELU) == fused
    assert not isinstance(model.transformer.h[0].mlp.act, nn.GELU)
    if role == "target":
        inputs = make_batch([5, 6, 7])
        torch.testing.assert_close(optimized(**inputs).logits, model(**inputs).logits)
