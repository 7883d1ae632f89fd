"""Each fast path gets an injected defect. It must be disabled with one warning and equal output."""

import pytest
import torch

from tests.simulated import cuda
from tests.simulated.models import SAMPLING, make_pairs, record_warnings
from tests.simulated.test_graphs import get_disabled_reason
from usd.layers import attention

OPTIONS = {"max_new_tokens": 4, "num_assistant_tokens": 1} | SAMPLING


def assert_feature_disabled(feature, cause, call_count=2, **options):
    host_pair, pair = make_pairs(on_device=["target"], **options)
    expected = host_pair.complete("abcab", **OPTIONS).token_ids
    with record_warnings() as messages:
        for _ in range(call_count):
            assert pair.complete("abcab", **OPTIONS).token_ids == expected
    assert (
        len(messages) == 1 and cause in messages[0] and cause in get_disabled_reason(pair, feature)
    )


@pytest.mark.kinds("cuda")
@pytest.mark.parametrize("operator", ["embedding", "index_copy_", "cos"])
def test_kernel_missing_from_a_graph(gpu, operator, monkeypatch):
    record_operator = cuda.record_operator

    def record_all_but_one(overload, *args):
        if overload.overloadpacket.__name__ != operator:
            record_operator(overload, *args)

    monkeypatch.setattr(cuda, "record_operator", record_all_but_one)
    assert_feature_disabled("CUDA graphs", "a replay's logits are off")


@pytest.mark.kinds("cuda")
def test_a_capture_that_raises(gpu, monkeypatch):
    def raise_error(self):
        raise RuntimeError("no graphs here")

    monkeypatch.setattr(cuda.Graph, "replay", raise_error)
    assert_feature_disabled("CUDA graphs", "no graphs here")
    assert cuda.MODULE.current_stream().stream_id == 0


@pytest.mark.kinds("triton")
def test_missing_c_compiler(gpu, unvalidated_kernels, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    def fail_to_compile(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(InterpretedFunction, "run", fail_to_compile)
    assert_feature_disabled("attention kernel", "Failed to find C compiler")
    assert cuda.State.replay_count


@pytest.mark.kinds("triton")
def test_attention_that_is_wrong_only_in_long_sequences(gpu, unvalidated_kernels, monkeypatch):
    from usd.kernels.triton import attention

    attend = attention.attend
    monkeypatch.setattr(attention, "attend", lambda *args: attend(*args[:-1], 2048))
    assert_feature_disabled("attention kernel", "differ from the reference's", call_count=1)


@pytest.fixture
def reference_attention(monkeypatch):
    """The interpreter is slow, and these tests are about other kernels."""
    monkeypatch.setattr(
        attention.TritonAttentionBackend, "write_kv", attention.TorchAttentionBackend.write_kv
    )
    monkeypatch.setattr(
        attention.TritonAttentionBackend, "attend", attention.TorchAttentionBackend.attend
    )


@pytest.mark.kinds("triton")
@pytest.mark.parametrize(
    "option_index",
    [0, *(pytest.param(index, marks=pytest.mark.slow) for index in range(1, 6))],
    ids=["penalty", "temperature", "top_k", "top_p", "min_p", "greedy"].__getitem__,
)
def test_sampler_that_ignores_an_option(
    gpu, unvalidated_kernels, reference_attention, option_index, monkeypatch
):
    from usd.kernels.triton import sampler

    def sample(logits, penalty_mask, counters, options, original=sampler.sample):
        options[:, option_index] = (1, 1, 0, 1, 0, 1)[option_index]
        return original(logits, penalty_mask, counters, options)

    monkeypatch.setattr(sampler, "sample", sample)
    assert_feature_disabled("Triton sampler", "other tokens", graphs=False)


@pytest.mark.kinds("triton")
@pytest.mark.parametrize("failure", ["other paths", "raises later"])
def test_tree_traversal_that_fails(
    gpu, unvalidated_kernels, reference_attention, failure, monkeypatch
):
    from usd.kernels.triton import tree_verification

    def verify_trees(sampled_ids, edges, depth, original=tree_verification.verify_trees):
        if failure == "other paths":
            return original(sampled_ids, torch.cat([1 - edges[:, :1], edges[:, 1:]], 1), depth)
        if len(sampled_ids) == 1:
            raise RuntimeError(failure)
        return original(sampled_ids, edges, depth)

    monkeypatch.setattr(tree_verification, "verify_trees", verify_trees)
    assert_feature_disabled("Triton walk", failure, graphs=False)
