"""The CPU attention kernel against float64, and its batch invariance."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from usd.kernels.cpu.attention import attend

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
HEAD_DIMS = st.sampled_from([1, 7, 8, 20, 33, 64, 80, 96, 128])
SEQUENCE = st.tuples(st.integers(0, 200), st.integers(0, 70), st.integers(0, 12))
BATCHES = st.fixed_dictionaries(
    {
        "sequences": st.lists(SEQUENCE, min_size=1, max_size=3),
        "dtype": st.sampled_from(DTYPES),
        "kv_head_count": st.integers(1, 3),
        "group_size": st.sampled_from([1, 2, 3, 7]),
        "head_dim": HEAD_DIMS,
        "value_dim": HEAD_DIMS,
        "window": st.none() | st.integers(1, 150),
        "scale": st.sampled_from([0.125, 1.0, -0.3]),
        "seed": st.integers(0, 1000),
    }
)


def make_attention_inputs(
    sequences=((100, 20, 6), (3, 1, 4)),
    dtype=torch.float32,
    kv_head_count=2,
    group_size=2,
    head_dim=64,
    value_dim=64,
    window=None,
    scale=0.125,
    seed=0,
):
    """Each sequence is its counts of cached tokens, new tokens and nodes. Free slots hold NaN."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    metadata, ranges, start = [], [], 0
    for cached_count, new_count, node_count in sequences:
        query_start, prefix_end, paths = len(metadata), start + cached_count + new_count, [[]]
        metadata += [
            [start, kv_index + 1, 0] for kv_index in range(start + cached_count, prefix_end)
        ]
        for kv_index in range(prefix_end, prefix_end + node_count):
            paths.append([*rng.choice([paths[-1], rng.choice(paths)]), kv_index])
            metadata.append([start, prefix_end, len(paths[-1]), *paths[-1]])
        ranges.append([query_start, len(metadata), start, prefix_end + node_count])
        start = prefix_end + node_count
    max_length = max(map(len, metadata), default=3)
    metadata = torch.tensor(
        [row + [-1] * (max_length - len(row)) for row in metadata], dtype=torch.int64
    )
    slots = torch.randperm(start + 9, generator=generator)[:start]
    keys = torch.full((kv_head_count, start + 9, head_dim), torch.nan)
    values = torch.full((kv_head_count, start + 9, value_dim), torch.nan)
    for cache in (keys, values):
        cache[:, slots] = torch.randn(cache[:, slots].shape, generator=generator)
    query = torch.randn(
        len(metadata), kv_head_count * group_size, head_dim + 3, generator=generator
    ).to(dtype)
    return {
        "query": query[..., :head_dim].transpose(0, 1),
        "keys": keys.to(dtype),
        "values": values.to(dtype),
        "tree_metadata": metadata.view(-1, max_length),
        "slots": slots,
        "ranges": torch.tensor(ranges),
        "scale": scale,
        "window": window,
    }


def get_attended_slots(kwargs, token):
    start, prefix_end, depth, *path = kwargs["tree_metadata"][token].tolist()
    return kwargs["slots"][[*range(start, prefix_end), *path[:depth]]]


def get_window_slots(kwargs, token):
    return get_attended_slots(kwargs, token)[-(kwargs["window"] or 10**9) :]


@settings(max_examples=80, deadline=None)
@given(BATCHES)
def test_attention_matches_float64(options):
    kwargs = make_attention_inputs(**options)
    output, (head_count, token_count, head_dim) = attend(**kwargs), kwargs["query"].shape
    assert output.shape == (token_count, head_count, options["value_dim"])
    assert output.dtype == options["dtype"] and output.is_contiguous()
    expected = torch.empty(output.shape, dtype=torch.float64)
    for token in range(token_count):
        attended = get_window_slots(kwargs, token)
        query = kwargs["query"][:, token].double().reshape(options["kv_head_count"], -1, head_dim)
        weights = (query @ kwargs["keys"][:, attended].double().mT * kwargs["scale"]).softmax(-1)
        expected[token] = (weights @ kwargs["values"][:, attended].double()).flatten(0, 1)
    tolerance = torch.finfo(output.dtype).eps / 2
    torch.testing.assert_close(output.double(), expected, rtol=tolerance, atol=5e-5)


@settings(max_examples=50, deadline=None)
@given(BATCHES)
def test_a_token_is_bitwise_equal_unbatched_without_a_tree_and_in_other_slots(options):
    kwargs = make_attention_inputs(**options)
    output = attend(**kwargs)
    for token in range(len(output)):
        attended = get_attended_slots(kwargs, token)
        unbatched = {
            "query": kwargs["query"][:, token : token + 1],
            "keys": kwargs["keys"][:, attended].contiguous(),
            "values": kwargs["values"][:, attended].contiguous(),
            "tree_metadata": torch.tensor([[0, len(attended), 0]]),
            "slots": torch.arange(len(attended)),
            "ranges": torch.tensor([[0, 1, 0, len(attended)]]),
        }
        assert torch.equal(attend(**kwargs | unbatched)[0], output[token])


@settings(max_examples=50, deadline=None)
@given(BATCHES, st.sampled_from([torch.nan, torch.inf, 6e4]))
def test_masked_slots_have_no_effect(options, fill_value):
    kwargs = make_attention_inputs(**options)
    output = attend(**kwargs)
    for token in random.Random(0).sample(range(len(output)), min(len(output), 6)):
        attended, corrupted = get_window_slots(kwargs, token), {}
        for name in ("keys", "values"):
            corrupted[name] = torch.full_like(kwargs[name], fill_value)
            corrupted[name][:, attended] = kwargs[name][:, attended]
        assert torch.equal(attend(**kwargs | corrupted)[token], output[token])


@pytest.mark.parametrize("name", ["keys", "values"])
def test_an_attended_nan_propagates(name):
    kwargs = make_attention_inputs([(100, 20, 6)])
    kwargs[name][:, kwargs["slots"][70]] = torch.nan
    assert attend(**kwargs).isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_outputs_are_bitwise_equal_for_any_thread_count(dtype):
    kwargs = make_attention_inputs([(300, 250, 12), (70, 1, 5)], dtype)
    previous_count = torch.get_num_threads()
    outputs = []
    try:
        for thread_count in (1, 2, 5):
            torch.set_num_threads(thread_count)
            outputs.append(attend(**kwargs))
    finally:
        torch.set_num_threads(previous_count)
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_several_python_threads_may_call_at_once():
    batches = [make_attention_inputs(seed=seed) for seed in range(4)]
    expected = [attend(**kwargs) for kwargs in batches]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda kwargs: attend(**kwargs), batches * 10))
    assert all(map(torch.equal, outputs, expected * 10))


def make_setter(index, value):
    def change(tensor):
        tensor[index] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("query", lambda x: x.double(), "dtype"),
        ("values", lambda x: x.half(), "dtype"),
        ("slots", lambda x: x.int(), "int64"),
        ("keys", lambda x: x.to("meta"), "CPU"),
        ("query", lambda x: x[:3], "shapes"),
        ("query", lambda x: x[:, 1:], "shapes"),
        ("query", lambda x: x[..., 1:], "shapes"),
        ("query", lambda x: x[0], "shapes"),
        ("values", lambda x: x[:, 1:], "shapes"),
        ("tree_metadata", lambda x: x[:, :2], "shapes"),
        ("ranges", lambda x: x[:, :3], "shapes"),
        ("query", lambda x: x.mT.contiguous().mT, "contiguous"),
        ("keys", lambda x: x.mT.contiguous().mT, "contiguous"),
        ("window", lambda x: 0, "window"),
        ("slots", make_setter(5, -1), "KV cache"),
        ("slots", make_setter(-1, 143), "KV cache"),
        ("ranges", lambda x: x[:1], "partition"),
        ("ranges", make_setter((1, 0), 25), "partition"),
        ("ranges", make_setter((1, 1), 32), "partition"),
        ("ranges", make_setter((1, 3), 135), "partition"),
        ("tree_metadata", make_setter((0, 0), 1), "tree_metadata"),
        ("tree_metadata", make_setter((0, 1), 0), "tree_metadata"),
        ("tree_metadata", make_setter((0, 1), 127), "tree_metadata"),
        ("tree_metadata", make_setter((0, 2), -1), "tree_metadata"),
        ("tree_metadata", make_setter((25, 2), 99), "tree_metadata"),
        ("tree_metadata", make_setter((25, 3), 126), "tree_metadata"),
        ("tree_metadata", make_setter((30, 3), 125), "tree_metadata"),
    ],
)
def test_invalid_inputs_are_rejected(name, change, message):
    kwargs = make_attention_inputs()
    with pytest.raises(ValueError, match=message):
        attend(**kwargs | {name: change(kwargs[name])})


def run_python(*arguments, **environment):
    options = {"cwd": Path(__file__).parents[3], "env": os.environ | environment, "timeout": 300}
    process = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


FORK_SCRIPT = """
import os, signal, torch
from tests.kernels.cpu.test_attention import attend, make_attention_inputs
torch.set_num_threads(2)
kwargs = make_attention_inputs()
expected = attend(**kwargs).tolist()
if not os.fork():
    signal.alarm(20)
    os._exit(attend(**kwargs).tolist() != expected or torch.ones(1 << 20).sum().item() != 1 << 20)
assert os.wait()[1] == 0 and attend(**kwargs).tolist() == expected
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_second_process_loads_the_kernel_from_disk_and_may_fork():
    attend(**make_attention_inputs())
    log = run_python("-c", FORK_SCRIPT, NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log and "data saved" not in log


@pytest.mark.slow
@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2"
)
def test_the_code_for_avx2(tmp_path):
    run_python(
        *("-m", "pytest", "--noconftest", __file__, "-k", "float64 or bitwise or effect"),
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c",
        NUMBA_CACHE_DIR=str(tmp_path),
    )
