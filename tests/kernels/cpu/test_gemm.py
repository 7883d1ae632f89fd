"""The GEMM against float64, and its batch invariance."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from usd.kernels.cpu import gemm, gemm_microkernel
from usd.kernels.cpu.packed_weight import PackedWeight
from usd.kernels.cpu.runtime import bound_calls
from usd.layers.linear import PackedLinear
from usd.worker.quantization import Int8Linear

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
OUT_FEATURES, IN_FEATURES = st.integers(1, 130), st.integers(1, 700)
TOKEN_COUNTS = st.integers(0, 40)
SEEDS = st.integers(0, 2**32)
fast_settings = settings(max_examples=40, deadline=None)


def make_operands(seed, dtype, out_features, in_features, token_count):
    generator = torch.Generator().manual_seed(seed)
    sizes = (out_features, in_features), (out_features,), (token_count, in_features)
    weight, bias, rows = (torch.randn(size, generator=generator) for size in sizes)
    weight.view(-1)[::997] *= 300  # BF12 outliers, large enough to fail the test if lost.
    return weight.to(dtype), bias.to(dtype), rows.to(dtype)


def to_bytes(tensor):
    return tensor.new_empty(tensor.shape).copy_(tensor).view(torch.uint8)


def make_layer(weight_type, out_features=200, in_features=700, token_count=400):
    dtype = torch.float32 if weight_type == "int8" else weight_type
    weight, bias, rows = make_operands(0, dtype, out_features, in_features, token_count)
    if weight_type == "int8":
        return Int8Linear(weight, bias, rows, is_lm_head=False), rows
    return PackedLinear(weight, bias), rows


@pytest.mark.parametrize("dtype", DTYPES)
@fast_settings
@given(SEEDS, OUT_FEATURES, IN_FEATURES, TOKEN_COUNTS, st.booleans())
@example(0, 130, 577, 12, False)
@example(0, 96, 1024, 2 * gemm.MAX_BLOCK_TOKENS + 5, True)
def test_gemm_matches_float64(dtype, seed, out_features, in_features, token_count, has_bias):
    weight, bias, rows = make_operands(seed, dtype, out_features, in_features, token_count)
    guarded = torch.full((token_count + 2, out_features), 7, dtype=dtype)
    gemm.bind(PackedWeight.pack(weight), bias if has_bias else None, rows, guarded[1:-1])()
    expected = rows.double() @ weight.double().T + has_bias * bias.double()
    magnitude = rows.double().abs() @ weight.double().abs().T + bias.abs()
    tolerance = torch.finfo(dtype).eps / 2 * expected.abs() + 2e-6 * magnitude + 1e-7
    assert ((guarded[1:-1] - expected).abs() <= tolerance).all()
    assert (guarded[[0, -1]] == 7).all()


@pytest.mark.parametrize("dtype", DTYPES)
@fast_settings
@given(SEEDS, OUT_FEATURES, IN_FEATURES, st.integers(1, 40))
def test_int8_gemm_matches_float64(dtype, seed, out_features, in_features, token_count):
    weight, bias, rows = make_operands(seed, dtype, out_features, in_features, token_count + 8)
    layer = Int8Linear(weight, bias, rows[:8], is_lm_head=False)
    factor, shift = layer._scales[0][:, :in_features]
    weight_scales = layer._scales[1][:out_features]
    smoothed = rows.double() * factor + shift
    dequantized = (layer.packed.unpack().double() - 128) * weight_scales[:, None]
    expected = smoothed @ dequantized.T + layer._offset
    # Each input is rounded by half a quantization step at most, and those errors are independent.
    input_scale = smoothed.abs().amax(1, keepdim=True) / gemm_microkernel.MAX_INT8_INPUT
    tolerance = (
        2.5 * input_scale * dequantized.norm(dim=1)
        + 2 * torch.finfo(dtype).eps * expected.abs()
        + 1e-3
    )
    assert ((layer(rows) - expected).abs() <= tolerance).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_error_is_no_larger_than_that_of_torch(dtype):
    weight, bias, rows = (torch.randn(size).to(dtype) for size in ((256, 2048), 256, (32, 2048)))
    expected = rows.double() @ weight.double().T + bias
    actual, torch_output = PackedLinear(weight, bias)(rows), functional.linear(rows, weight, bias)
    assert (actual - expected).norm() <= 1.001 * (torch_output - expected).norm()


@pytest.mark.parametrize("weight_type", [*DTYPES, "int8"])
def test_outputs_are_batch_invariant(weight_type):
    layer, rows = make_layer(weight_type)
    rows[3], previous_count = torch.nan, torch.get_num_threads()
    batched = layer(rows)
    assert batched[3].isnan().all() or weight_type == "int8"
    try:
        for thread_count, size in ((1, 1), (2, 7), (3, 13), (1, 400)):
            torch.set_num_threads(thread_count)
            unbatched = torch.cat([layer(part) for part in rows.split(size)])
            assert torch.equal(to_bytes(unbatched[4:]), to_bytes(batched[4:]))
            assert torch.equal(to_bytes(unbatched[:3]), to_bytes(batched[:3]))
    finally:
        torch.set_num_threads(previous_count)


@pytest.mark.parametrize("dtype", DTYPES)
@fast_settings
@given(SEEDS, OUT_FEATURES, IN_FEATURES, st.sampled_from([0, 0.001, 0.005, 0.05, 1]), st.booleans())
def test_packing_is_lossless(dtype, seed, out_features, in_features, fraction, transposed):
    weight = make_operands(seed, dtype, out_features, in_features, 0)[0]
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randint(256, to_bytes(weight).shape, generator=generator, dtype=torch.uint8)
    is_random = torch.rand(weight.shape, generator=generator) < fraction
    weight = torch.where(is_random, noise.view(dtype), weight)
    tiny, inf = torch.finfo(dtype).tiny, torch.inf
    special = torch.tensor([0.0, -0.0, tiny / 4, -tiny / 2, inf, -inf, torch.nan])
    weight.view(-1)[:7] = special[: weight.numel()]
    weight = weight.T if transposed else weight
    assert torch.equal(to_bytes(PackedWeight.pack(weight).unpack()), to_bytes(weight))


@pytest.mark.skipif(not gemm_microkernel.HAS_BYTE_SHUFFLE, reason="BF12 needs a byte shuffle")
def test_bf12_equals_bf16_bitwise(monkeypatch):
    weight, bias, rows = make_operands(0, torch.bfloat16, 128, 960, 30)
    weight[5, 5], weight[70, 900], weight[100, 0] = torch.inf, torch.nan, 1e30
    compressed = PackedLinear(weight, bias)
    monkeypatch.setattr(gemm_microkernel, "HAS_BYTE_SHUFFLE", False)
    uncompressed = PackedLinear(weight, bias)
    assert compressed.packed.data.nbytes == 0.75 * uncompressed.packed.data.nbytes
    assert torch.equal(to_bytes(compressed(rows)), to_bytes(uncompressed(rows)))
    assert compressed(rows)[:, 5].isinf().all() and compressed(rows)[:, 70].isnan().all()


def test_a_weight_with_too_many_outliers_is_not_compressed():
    weight = (torch.randn(64, 256) * 2.0 ** torch.randint(-40, 40, (64, 256))).bfloat16()
    assert PackedWeight.pack(weight).data.nbytes == weight.nbytes


@pytest.mark.parametrize("weight_type", [torch.bfloat16, "int8"])
def test_a_bound_kernel_runs_again_on_any_thread(weight_type):
    layer, rows = make_layer(weight_type, token_count=30)
    expected, runs = layer(rows), []
    buffers = [torch.zeros_like(rows) for _ in range(4)]
    with bound_calls.record_kernels(lambda bind, tensors: runs.append(bind(*tensors))):
        outputs = [copy.deepcopy(layer)(buffer) for buffer in buffers]
    for buffer, run in zip(buffers, runs, strict=True):
        run()
        buffer.copy_(rows)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda run: [run() for _ in range(20)], runs))
    assert all(torch.equal(output, expected) for output in outputs)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda inputs, output: (inputs[:, 1:].contiguous(), output),
        lambda inputs, output: (inputs, output[1:]),
        lambda inputs, output: (inputs.half(), output),
        lambda inputs, output: (inputs, output.int()),
        lambda inputs, output: (inputs.T.contiguous().T, output),
        lambda inputs, output: (inputs, output[:1].expand_as(output)),
        lambda inputs, output: (inputs.to("meta"), output),
    ],
)
def test_incompatible_tensors_are_rejected(corrupt):
    layer, rows = make_layer(torch.float32, 5, 6, 7)
    with pytest.raises(ValueError, match="must"):
        layer.bind(*corrupt(rows, layer(rows)))


@pytest.mark.slow
@pytest.mark.skipif(gemm_microkernel.LANES != 16, reason="needs AVX-512")
@pytest.mark.parametrize(
    "extra_features", ["", ",+avx512f,+avx512bw,+avx512vl"], ids=["AVX2", "AVX-512"]
)
def test_the_code_for_older_processors(extra_features):
    overrides = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c" + extra_features,
    }
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not older_processors"]
    process = subprocess.run(command, env=os.environ | overrides, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
