"""The model changes that the default and the thorough fingerprint detect."""

import pytest
import torch
from torch import nn

import usd
from tests.model_factories import make_batch, make_tiny_model
from usd.kernels.cpu.checksum import multiply_blocks
from usd.models import checksums
from usd.models.fingerprint import compute_fingerprint


def get_mlp(model):
    return model.model.layers[1].mlp


EDITS = {
    "one value in place": lambda model: get_mlp(model).up_proj.weight[40, 20].add_(1),
    "a matrix through data": lambda model: get_mlp(model).up_proj.weight.data.mul_(2),
    "a vector through data": lambda model: model.model.norm.weight.data[-1].add_(1),
    "new data": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.flip(0)),
    "the dtype": lambda model: model.bfloat16(),
    "a hook": lambda model: get_mlp(model).register_forward_hook(lambda *_: None),
    "a patch": lambda model: setattr(get_mlp(model), "forward", lambda x: x),
    "a module": lambda model: setattr(get_mlp(model), "act_fn", nn.Tanh()),
    "a repeated layer": lambda model: model.model.layers.append(model.model.layers[0]),
    "a setting": lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
    "training": lambda model: model.train(),
    "the config": lambda model: model.config.rope_parameters.update(rope_theta=5.0),
    "the attention": lambda model: model.set_attn_implementation("eager"),
}


@pytest.mark.parametrize("thorough", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_edit_changes_the_fingerprint(edit, thorough):
    model = make_tiny_model()
    before = compute_fingerprint(model, thorough)
    assert compute_fingerprint(model, thorough) == before
    with torch.no_grad():
        EDITS[edit](model)
    assert compute_fingerprint(model, thorough) != before


@pytest.mark.parametrize("shape", [(9000, 1), (3000, 3), (70, 129), (70, 128), (5, 30, 64)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_swapped_rows_are_detected_for_any_shape(shape, dtype):
    model = make_tiny_model()
    values = torch.arange(torch.Size(shape).numel() + 1) % 251
    model.register_buffer("extra", values.to(dtype)[1:].view(shape))  # Not aligned to a word.
    rows = model.extra.view(-1, shape[-1])
    for first in (len(rows) // 3, len(rows) - 9):
        before = compute_fingerprint(model, thorough=True)
        rows[[first, first + 8]] = rows[[first + 8, first]]
        assert compute_fingerprint(model, thorough=True) != before


def test_edit_of_an_inference_tensor_is_detected():
    with torch.inference_mode():
        model = make_tiny_model()
        before = compute_fingerprint(model, thorough=False)
        model.lm_head.weight.neg_()
    assert compute_fingerprint(model, thorough=False) != before


def add_to_rectangle(weight):
    """Change four elements, preserving the integer sum of each row and of each column."""
    words = weight.view(torch.int32)
    words[40:42, 2:6:2] += torch.tensor([[1, -1], [-1, 1]], dtype=torch.int32, device=words.device)


CANCELLING_EDITS = {
    "a negated row": lambda weight: weight[40].neg_(),
    "negated odd columns": lambda weight: weight[40:, 3::4].neg_(),
    "two negated elements": lambda weight: weight[40, 3:8:4].neg_(),
    "a rotated row": lambda weight: weight[40].copy_(weight[40].roll(4)),
    "two swapped elements": lambda weight: weight[40, 0:5:4].copy_(weight[40, 0:5:4].flip(0)),
    "two swapped blocks": lambda weight: weight[64:128].copy_(weight[64:128].roll(32, 0)),
    "a rectangle": add_to_rectangle,
    "the last element": lambda weight: weight[-1, -1].neg_(),
}


@pytest.mark.parametrize("disabled_reason", [None, "disabled"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_inference", [False, True])
def test_cancelling_edits_are_detected_without_a_version_counter(
    disabled_reason, dtype, is_inference, monkeypatch
):
    monkeypatch.setattr(checksums, "validate_kernel", lambda *_, **__: disabled_reason)
    model, generator = make_tiny_model(), torch.Generator().manual_seed(0)
    with torch.inference_mode(is_inference):
        weight = torch.randn(1155, 128, generator=generator)
        weight[40] = weight[40].abs() * torch.tensor([1, -1]).repeat_interleave(64)
        model.register_buffer("extra", weight.to(model.device, dtype))
        for name, edit in CANCELLING_EDITS.items():
            before = compute_fingerprint(model, thorough=True)
            assert compute_fingerprint(model, thorough=True) == before
            edit(model.extra.data)
            assert compute_fingerprint(model, thorough=True) != before, name


@pytest.mark.parametrize("thorough", [False, True])
def test_fingerprint_includes_the_version_counter(thorough):
    model = make_tiny_model()
    before = compute_fingerprint(model, thorough)
    with torch.no_grad():
        model.lm_head.weight[40].mul_(1)
    assert compute_fingerprint(model, thorough) != before


@pytest.mark.parametrize("through_data", [False, True])
def test_generation_reflects_a_negated_lm_head_row(through_data):
    model, inputs = make_tiny_model(hidden_size=64), make_batch([5, 9, 33]) | {"max_new_tokens": 4}
    token = int(model.generate(**inputs)[0, 3])
    row = model.lm_head.weight.data[token]
    signs = row[0::2].sign()  # Balanced signs cancel in a sum of 64-bit words.
    row[0::2][(signs == signs.sum().sign()).nonzero()[: int(signs.sum().abs()) // 2, 0]] *= -1
    assert token and usd.generate(model, **inputs)[0, 3] == token
    with torch.no_grad():
        (row if through_data else model.lm_head.weight[token]).neg_()
    output = usd.generate(model, **inputs)
    assert output[0, 3] != token
    assert torch.equal(output, model.generate(**inputs))


@pytest.mark.parametrize("shape", [(1, 32), (33, 96), (300, 2048)])
def test_checksum_kernel_equals_integer_arithmetic(shape):
    generator = torch.Generator().manual_seed(0)
    words = torch.randint(-(2**31), 2**31, (shape[0] + 1, shape[1]), generator=generator)
    products = multiply_blocks(words[1:].int(), words[0].int())
    assert torch.equal(products, (words[1:] * words[0]).sum(1))
