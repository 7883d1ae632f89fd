"""Norms and activations, and the modules that run them."""

import copy
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from tests.model_factories import TREES, make_tiny_model
from usd.kernels.cpu import activations, norms
from usd.kernels.cpu.activations import Fp32Activation, LookupTableActivation
from usd.kernels.cpu.norms import NormKernel
from usd.kernels.cpu.runtime import bound_calls
from usd.layers.cpu_kernel_module import CpuKernelModule, create_kernel_module
from usd.worker.layer_replacement import optimize_model

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
NORMS = [
    (LlamaRMSNorm, norms.ROUNDED),
    (Olmo2RMSNorm, norms.UNROUNDED),
    (Gemma3RMSNorm, norms.PLUS_ONE),
    (nn.LayerNorm, norms.CENTERED),
    (CohereLayerNorm, norms.CENTERED),
]
ACTIVATIONS = {
    "silu": activations.SILU,
    "gelu_new": activations.TANH_GELU,
    "gelu_pytorch_tanh": activations.TANH_GELU,
    "quick_gelu": activations.QUICK_GELU,
    "gelu": activations.GELU,
}
SHAPES = st.tuples(st.integers(0, 40), st.sampled_from([1, 2, 7, 31, 32, 33, 100, 576, 2051, 9001]))
fast_settings = settings(deadline=None, max_examples=60)


def make_random_tensor(*shape, dtype=torch.float32, seed=0):
    return (3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + 1).to(dtype)


def make_norm(norm_class, width, dtype):
    module = norm_class(width, eps=1e-5).to(dtype).requires_grad_(False)
    for seed, weight in enumerate(module.parameters(), 1):
        weight.copy_(make_random_tensor(width, seed=seed))
    return module


def run_guarded(kernel, inputs, thread_count=1):
    """Return the kernel's output, and assert that it writes nothing out of bounds."""
    buffer, previous_count = inputs.new_full((inputs.numel() + 2,), 7), torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        output = bound_calls.run_kernel(kernel.bind, inputs, buffer[1:-1].view(inputs.shape))
    finally:
        torch.set_num_threads(previous_count)
    assert buffer[0] == buffer[-1] == 7
    return output


def assert_rows_are_independent(kernel, inputs):
    batched = run_guarded(kernel, inputs)
    assert torch.equal(run_guarded(kernel, inputs, thread_count=3), batched)
    assert all(torch.equal(run_guarded(kernel, x), y) for x, y in zip(inputs, batched, strict=True))


@fast_settings
@given(st.sampled_from(NORMS), SHAPES, st.sampled_from(DTYPES), st.integers(0, 99))
def test_a_norm_matches_its_module_including_intermediate_rounding(norm, shape, dtype, seed):
    norm_class, variant = norm
    module = make_norm(norm_class, shape[1], dtype)
    inputs = make_random_tensor(*shape, dtype=dtype, seed=seed)
    kernel = NormKernel(variant, module.weight, getattr(module, "bias", None), 1e-5)
    actual, expected = run_guarded(kernel, inputs), module(inputs)
    # LayerNorm amplifies the mean's rounding error where a short row has a small variance.
    atol = 1e-3 if variant == norms.CENTERED and shape[1] <= 2 else 1e-5
    torch.testing.assert_close(actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=atol)
    if dtype != torch.float32 and shape[1] > 2:
        assert (actual != expected).sum() <= 2 + 0.01 * actual.numel()
    assert_rows_are_independent(kernel, inputs)


@fast_settings
@given(st.sampled_from(list(ACTIVATIONS)), SHAPES, st.sampled_from([1e-3, 1.0, 30.0, 1e30]))
def test_an_fp32_activation_matches_float64(name, shape, magnitude):
    kernel, inputs = Fp32Activation(ACTIVATIONS[name]), make_random_tensor(*shape) * magnitude
    expected = ACT2FN[name](inputs.double())
    torch.testing.assert_close(run_guarded(kernel, inputs).double(), expected, rtol=6e-7, atol=1e-7)
    assert_rows_are_independent(kernel, inputs)


@fast_settings
@given(st.sampled_from(list(ACTIVATIONS)), SHAPES, st.sampled_from(DTYPES[1:]))
def test_a_lookup_table_equals_its_module_bitwise(name, shape, dtype):
    bits = torch.randint(-(2**15), 2**15, shape, generator=torch.Generator().manual_seed(0))
    inputs = bits.to(torch.int16).view(dtype)
    # The padding keeps all inputs out of the scalar tail of torch's vectorized loops.
    padded = torch.cat([inputs.flatten(), inputs.new_zeros(256)])
    expected = ACT2FN[name](padded)[:-256].view(shape)
    actual = run_guarded(
        LookupTableActivation.from_function(ACT2FN[name], dtype), inputs, thread_count=3
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_stays_in_its_row(dtype):
    inputs = make_random_tensor(3, 40, dtype=dtype)
    inputs[1, 5] = torch.nan
    actual = run_guarded(NormKernel(norms.ROUNDED, inputs[0], None, 1e-5), inputs)
    assert actual.isnan().sum(1).tolist() == [0, 40, 0]


def test_a_bound_kernel_runs_again_on_new_values():
    inputs, output = make_random_tensor(5, 9000), torch.empty(5, 9000)
    for kernel in (
        NormKernel(norms.ROUNDED, make_random_tensor(9000), None, 1e-5),
        Fp32Activation(activations.SILU),
    ):
        bound_kernel = kernel.bind(inputs, output)
        for seed in (1, 2):
            inputs.copy_(make_random_tensor(5, 9000, seed=seed))
            bound_kernel()
            assert torch.equal(output, run_guarded(kernel, inputs))


@pytest.mark.parametrize(
    ("kernel", "inputs", "output"),
    [
        (NormKernel(0, torch.ones(8), None, 1e-5), torch.ones(2, 9), torch.ones(2, 9)),
        (NormKernel(0, torch.ones(8), torch.ones(7), 1e-5), torch.ones(2, 8), torch.ones(2, 8)),
        (NormKernel(0, torch.ones(8).half(), None, 1e-5), torch.ones(2, 8), torch.ones(2, 8)),
        (NormKernel(9, torch.ones(8), None, 1e-5), torch.ones(2, 8), torch.ones(2, 8)),
        (Fp32Activation(0), torch.ones(2, 8), torch.ones(1, 8)),
        (Fp32Activation(0), torch.ones(8, 2).T, torch.ones(2, 8)),
        (Fp32Activation(0), torch.ones(8), torch.ones(8, device="meta")),
        (Fp32Activation(0), torch.ones(8).half(), torch.ones(8).half()),
        (LookupTableActivation(torch.ones(9).half()), torch.ones(8).half(), torch.ones(8).half()),
    ],
)
def test_incompatible_tensors_are_rejected(kernel, inputs, output):
    with pytest.raises(ValueError, match="must"):
        kernel.bind(inputs, output)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("norm_class", "variant"), NORMS)
def test_a_kernel_module_detects_the_norm_variant(norm_class, variant, dtype):
    module = make_norm(norm_class, 100, dtype)
    replacement = create_kernel_module(module, dtype)
    assert (
        replacement._kernel.variant == variant
        and isinstance(replacement, norm_class)
        and replacement.weight is module.weight
    )
    strided = make_random_tensor(100, 6, dtype=dtype).T
    assert torch.equal(replacement(strided), run_guarded(replacement._kernel, strided.contiguous()))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_kernel_module_detects_the_activation_and_falls_back_for_other_dtypes(name):
    replacement = create_kernel_module(ACT2FN[name], torch.float32)
    fp64_inputs = make_random_tensor(50, dtype=torch.float64)
    assert replacement._kernel.variant == ACTIVATIONS[name]
    assert torch.equal(replacement(fp64_inputs), ACT2FN[name](fp64_inputs))


def test_an_unsupported_module_is_not_replaced(monkeypatch):
    for module in (ACT2FN["gelu_10"], ACT2FN["mish"], nn.GroupNorm(2, 8), nn.LayerNorm((2, 8))):
        assert create_kernel_module(module, torch.float32) is None
    forward = LlamaRMSNorm.forward
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: forward(self, x.clamp(max=50)))
    assert create_kernel_module(make_norm(LlamaRMSNorm, 64, torch.bfloat16), torch.bfloat16) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", TREES)
def test_only_the_optimized_copy_gets_kernel_modules(family, dtype):
    model = make_tiny_model(family).to("cpu", dtype)
    expected = copy.deepcopy(model.state_dict())
    optimized = optimize_model(model, "target", inplace=True)
    names = ("Norm", "SiLU", "GELU")
    layers = [m for m in optimized.modules() if any(name in type(m).__name__ for name in names)]
    assert layers and all(isinstance(module, CpuKernelModule) for module in layers)
    assert not any(isinstance(module, CpuKernelModule) for module in model.modules())
    torch.testing.assert_close(dict(optimized.state_dict()), dict(expected), rtol=0, atol=0)


def test_the_original_modules_are_used_without_the_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "usd.layers.cpu_kernel_module", None)
    optimized = optimize_model(make_tiny_model().cpu(), "target", inplace=False)
    assert type(optimized.model.norm) is LlamaRMSNorm
