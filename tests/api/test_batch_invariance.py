"""With the CPU kernels, a seed gives bitwise identical tokens and log-probabilities."""

import copy
from contextlib import contextmanager

import pytest
import torch

import usd
from tests.model_factories import (
    DEVICE,
    GPT2,
    SMOL,
    TREES,
    load_real_model,
    load_tokenizer,
    make_byte_tokenizer,
    make_perturbed_copy,
    make_tiny_model,
)
from usd.core.draft_tree import DraftTree
from usd.worker.layer_replacement import CompilationConfig
from usd.worker.packed_forward import PackedForward
from usd.worker.paged_model_runner import PagedModelRunner
from usd.worker.worker_cache import get_worker

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU kernels are batch-invariant")

DTYPES = [torch.bfloat16, torch.float32]
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 3, "logprobs": 3}
# Sizes that leave tails in vector loops.
SIZES = {"hidden_size": 88, "intermediate_size": 75, "head_dim": 20}
LETTERS = [chr(0x100 + code) for code in range(33)] + [chr(code) for code in range(33, 127)]
# MoE experts use torch's matmul, and eager attention uses the model's own code.
NON_INVARIANT = ["mixtral", "gemma2"]
TEXT = (
    "The lighthouse keeper counted the ships that passed each night, and wrote their names in a "
    "book. In 1912 there were 340 of them, but by the end of the war only a few fishing boats came."
)


def make_unaligned_model(family, dtype):
    sizes = {"n_embd": 88} if family == "gpt2" else SIZES
    return make_tiny_model(family, vocabulary=len(LETTERS), spread=0.15, **sizes).to(dtype)


@contextmanager
def use_threads(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def assert_batch_invariant(model, tokenizer, drafters, prompts, length):
    def get_outputs(completion):
        return completion.token_ids, completion.logprobs

    options, pair = SEEDED | {"max_new_tokens": length}, usd.Pair(model, tokenizer)
    assert pair.get_workers()[0].capabilities.is_batch_invariant
    expected = get_outputs(pair.complete(prompts[0], method="plain", **options))
    assert len(expected[1]) == length
    assert get_outputs(pair.complete(prompts[0], **options)) == expected, "from a full cache"
    for count, drafter in enumerate(drafters, 2):
        pair = usd.Pair(model, tokenizer, *drafter)
        pair.clear_cache()
        pair.complete(prompts[0][:count], max_new_tokens=1)
        with use_threads(count):
            completion = pair.complete(prompts[0], num_assistant_tokens=2 + count, **options)
        assert get_outputs(completion) == expected, f"with drafts on {count} threads"
        assert count > 2 or completion.stats.passes < length, "the first drafter is often right"
    pair.clear_cache()
    assert get_outputs(pair.complete_many(prompts, **options)[0]) == expected, "in a batch"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", [name for name in TREES if name not in NON_INVARIANT])
def test_each_family_is_batch_invariant(family, dtype):
    model, tokenizer = make_unaligned_model(family, dtype), make_byte_tokenizer(LETTERS)
    drafters = [
        (make_perturbed_copy(model), tokenizer),
        (make_tiny_model(vocabulary=64), make_byte_tokenizer(LETTERS[:62:-1])),
    ]
    prompts = [[5 + 7 * index % 90 for index in range(count)] for count in (61, 3, 18)]
    assert_batch_invariant(model, tokenizer, drafters, prompts, 12)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_real_model_is_batch_invariant(dtype):
    model, tokenizer = copy.deepcopy(load_real_model(SMOL)).to(dtype), load_tokenizer(SMOL)
    texts = ["The days of the week are Monday, Tuesday,", "Hi", "def add(a, b):"]
    drafters = [(load_real_model(GPT2), load_tokenizer(GPT2)), ()]
    assert_batch_invariant(
        model, tokenizer, drafters, [tokenizer.encode(text) for text in texts], 10
    )


@pytest.mark.parametrize("family", [*NON_INVARIANT, "bloom"])
def test_models_that_use_torch_matmul_are_not_reported_as_invariant(family):
    model = (
        make_unaligned_model(family, torch.bfloat16) if family in TREES else make_tiny_model(family)
    )
    assert not get_worker(model, "target", CompilationConfig()).capabilities.is_batch_invariant


def test_the_self_test_detects_one_bit_that_depends_on_the_batch(monkeypatch):
    worker = get_worker(make_unaligned_model("llama", torch.float32), "target", CompilationConfig())
    forward = PackedForward.__call__

    def flip_one_bit(self, kv_cache, batch):
        logits = forward(self, kv_cache, batch).clone()
        logits.view(torch.int32)[-1, 0] ^= len(batch.input_ids) > 20
        return logits

    monkeypatch.setattr(PackedForward, "__call__", flip_one_bit)
    assert worker.capabilities.packed_forward and not worker.capabilities.is_batch_invariant


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@torch.no_grad()
def test_the_error_against_float64_is_no_larger_than_transformers(dtype):
    model = copy.deepcopy(load_real_model(SMOL)).to(dtype)
    ids = torch.tensor(load_tokenizer(SMOL).encode(TEXT)).unfold(0, 12, 1)
    expected = copy.deepcopy(model).double()(ids).logits.log_softmax(-1)
    runner = PagedModelRunner(
        get_worker(model, "target", CompilationConfig()).capabilities.packed_forward
    )

    def compute_usd_logits(row):
        return runner.execute_model(
            {runner.create_block_table(): row[:1]}, [DraftTree.from_chain(row[1:])]
        )[0].double()

    def compute_errors(logits):
        return (logits.double().log_softmax(-1) - expected).abs().mean((1, 2))

    hf_logits = torch.cat([model(row[None]).logits for row in ids])
    log_ratios = (
        compute_errors(torch.stack([compute_usd_logits(row) for row in ids.tolist()]))
        / compute_errors(hf_logits)
    ).log()
    # In bf16 both round at the same operations, so either is the better on about half of all texts.
    noise_margin = 3 * log_ratios.std() / len(log_ratios) ** 0.5 if dtype == torch.bfloat16 else 0
    assert log_ratios.mean() <= noise_margin < 0.15
