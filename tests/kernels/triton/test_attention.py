"""Without a GPU, Triton's interpreter runs the kernels, and its compiler builds them for GPUs."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.cpu.test_attention import get_window_slots, make_attention_inputs

pytest.importorskip("triton")
from usd.kernels.triton import attention

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def attend(kwargs, token_slice=slice(None)):
    buffers = [kwargs[name][None].to(DEVICE) for name in ("keys", "values")]
    slots, metadata = kwargs["slots"].to(DEVICE), kwargs["tree_metadata"][token_slice].to(DEVICE)
    metadata = torch.nn.functional.pad(metadata, (0, 1))
    table = torch.tensor(attention.build_address_table(slots, buffers), device=DEVICE)
    query, options = kwargs["query"][:, token_slice].to(DEVICE), (kwargs["scale"], kwargs["window"])
    return attention.attend(query, buffers, metadata, table, 0, *options).cpu()


def assert_matches_float64(kwargs):
    output = attend(kwargs)
    for token, actual in enumerate(output):
        attended = get_window_slots(kwargs, token)
        keys, values = (kwargs[name][:, attended].double() for name in ("keys", "values"))
        query = kwargs["query"][:, token].double().unflatten(0, (len(keys), -1))
        expected = ((query @ keys.mT * kwargs["scale"]).softmax(-1) @ values).flatten(0, 1)
        tolerance = 4 * torch.finfo(actual.dtype).eps + 2e-5
        torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {
            "sequences": [(2300, 2, 5), (0, 3, 0)],
            "kv_head_count": 1,
            "head_dim": 16,
            "value_dim": 16,
        },
        {
            "sequences": [(300, 11, 2), (5, 1, 2)],
            "group_size": 7,
            "window": 70,
            "dtype": torch.float16,
        },
        {
            "sequences": [(4, 1, 9)],
            "window": 2,
            "head_dim": 20,
            "value_dim": 7,
            "dtype": torch.bfloat16,
        },
    ],
    ids=["splits", "tiles", "a window shorter than a path"],
)
def test_attention_matches_float64(options):
    assert_matches_float64(make_attention_inputs(**options))


@pytest.mark.slow
@settings(max_examples=15, deadline=None)
@given(
    sequences=st.lists(
        st.tuples(st.integers(0, 600), st.integers(1, 12), st.integers(0, 5)),
        min_size=1,
        max_size=3,
    ),
    dtype=st.sampled_from(attention.DTYPES),
    kv_head_count=st.integers(1, 2),
    group_size=st.sampled_from([1, 3, 7, 70]),
    head_dim=st.sampled_from([7, 64, 80]),
    value_dim=st.sampled_from([7, 64]),
    window=st.none() | st.integers(1, 400),
)
def test_any_shape_matches_float64(**options):
    assert_matches_float64(make_attention_inputs(**options))


def test_outputs_are_batch_invariant(monkeypatch):
    # The interpreter multiplies with a BLAS, in which a row's rounding depends on its index.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[:, :, None] * b).sum(1, dtype))
    kwargs = make_attention_inputs(
        [(2, 3, 0), (510, 4, 3)], kv_head_count=1, head_dim=16, value_dim=16, window=400
    )
    output = attend(kwargs)
    assert all(torch.equal(attend(kwargs, slice(i, i + 1))[0], output[i]) for i in (1, 3, 6, 9))
    monkeypatch.setattr(attention, "MAX_TOKENS", 4)
    assert torch.equal(attend(kwargs), output)


def test_write_kv_fills_only_the_tokens_slots_of_one_layer():
    buffers = [torch.zeros((1, 2, 9, head_dim), device=DEVICE) for head_dim in (5, 3, 5, 3)]
    slots = torch.tensor([7, 2, 4], device=DEVICE)
    metadata = torch.tensor([[0, 2, 0, 1], [0, 2, 1, 2]])
    table = torch.tensor(attention.build_address_table(slots, buffers), device=DEVICE)
    states = [torch.randn((2, 2, head_dim), device=DEVICE) for head_dim in (5, 3)]
    attention.write_kv(states, buffers[2:], metadata.to(DEVICE), table, 1)
    for buffer, state in zip(buffers[2:], states, strict=True):
        assert torch.equal(buffer[0], torch.zeros_like(buffer[0]).index_copy(1, slots[1:], state))
    assert not any(buffer.any() for buffer in buffers[:2])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("query", lambda x: x.double(), "dtype"),
        ("values", lambda x: x.half(), "dtype"),
        ("query", lambda x: x[:3], "shape"),
        ("query", lambda x: x[..., 1:], "shape"),
        ("values", lambda x: x[:, 1:], "same slot count"),
        ("keys", lambda x: x.mT.contiguous().mT, "contiguous"),
        ("slots", lambda x: x.int(), "int64"),
        ("tree_metadata", lambda x: x.int(), "int64"),
    ],
)
def test_invalid_inputs_are_rejected(name, change, message):
    kwargs = make_attention_inputs()
    with pytest.raises(ValueError, match=message):
        attend(kwargs | {name: change(kwargs[name])})


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 89, 90])
def test_all_kernels_compile_for_a_gpu(capability, tmp_path):
    """The interpreter accepts programs that the compiler refuses."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.triton.compile_for_gpus", str(capability)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    assert len(kernels) == 15
    assert all(size > 0 and shared <= 64 << 10 for _, size, shared in kernels), kernels
