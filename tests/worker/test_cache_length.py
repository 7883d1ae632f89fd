"""Models whose logits depend on the length that their cache reports, against `generate`."""

import pytest
import torch
from transformers import Llama4ForCausalLM, Llama4TextConfig, LlamaForCausalLM

import usd
from tests.model_factories import (
    DECODER,
    DEVICE,
    make_batch,
    make_byte_tokenizer,
    make_perturbed_copy,
    make_tiny_model,
)
from tests.worker.workers import get_packed_forward, get_target_worker

THRESHOLD = 32  # Beyond the length of the self-tests' sequences.
LETTERS = list(map(chr, range(33, 97)))
PROMPTS = [[3 + index * 7 % 53 for index in range(length)] for length in (70, 28, 5)]
PROMPTS[1].reverse()
OPTIONS = {"max_new_tokens": 10, "repetition_penalty": 1.5}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def make_llama4(attention="sdpa", **overrides):
    options = {
        "vocab_size": 64,
        "head_dim": 8,
        "intermediate_size_mlp": 48,
        "moe_layers": [],
        "no_rope_layers": [0, 1],
        "attention_chunk_size": 2048,
        "floor_scale": THRESHOLD,
        "attn_scale": 2.0,
        "eos_token_id": None,
        "attn_implementation": attention,
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Llama4ForCausalLM(Llama4TextConfig(**DECODER | options | overrides))
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.data.normal_(std=0.3)
    model.generation_config.pad_token_id = 0
    return model.eval().to(DEVICE)


def generate_new_ids(model, prompt):
    return model.generate(**make_batch(prompt), **OPTIONS)[0, len(prompt) :].tolist()


def assert_logits_equal_generate(model, *prompts):
    inputs = make_batch(*prompts) | OPTIONS | LOGITS
    output = usd.generate(
        model, **inputs, assistant_model=make_perturbed_copy(model), num_assistant_tokens=3
    )
    torch.testing.assert_close(output.logits, model.generate(**inputs).logits, atol=1e-3, rtol=0)


@pytest.fixture(params=["fastest", "gather", "dense_mask"])
def llama4(request):
    """Return a model for each attention backend."""
    model = make_llama4("eager" if request.param == "gather" else "sdpa")
    if request.param == "dense_mask":
        model.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    expected = ("cpu", "triton") if request.param == "fastest" else (request.param,)
    assert get_packed_forward(model).backend in expected
    return model


def test_llama4_supports_trees_across_and_beyond_floor_scale(llama4, steps):
    for prompt in PROMPTS[:2]:
        assert_logits_equal_generate(llama4, prompt)
    assert any(len(step.tree) > step.tree.depth for step in steps)


def test_llama4_in_a_packed_batch(llama4):
    pair = usd.Pair(llama4, make_byte_tokenizer(LETTERS))
    outputs = [completion.token_ids for completion in pair.complete_many(PROMPTS, **OPTIONS)]
    assert outputs == [generate_new_ids(llama4, prompt) for prompt in PROMPTS]


def test_llama4_after_a_prefix_cache_hit():
    model = make_llama4()
    pair, prompt = usd.Pair(model, make_byte_tokenizer(LETTERS)), [*PROMPTS[0], 9, 8]
    pair.complete(PROMPTS[0], **OPTIONS)
    completion = pair.complete(prompt, **OPTIONS)
    assert completion.stats.cached_tokens > THRESHOLD
    assert completion.token_ids == generate_new_ids(model, prompt)


def test_llama4_counts_padding_where_generate_does():
    assert_logits_equal_generate(make_llama4(), *PROMPTS)


def test_llama4_on_chains_is_not_padded_by_a_pair():
    model = make_llama4(attention_chunk_size=128)  # Too short for trees.
    completions = usd.Pair(model, make_byte_tokenizer(LETTERS)).complete_many(PROMPTS, **OPTIONS)
    outputs = [completion.token_ids for completion in completions]
    assert outputs == [generate_new_ids(model, prompt) for prompt in PROMPTS]


def test_llama4_without_temperature_tuning_supports_trees_with_padding():
    model = make_llama4(attn_temperature_tuning=False)
    assert get_packed_forward(model)
    assert get_target_worker(model).capabilities.has_independent_rows(padded=True)


@pytest.mark.parametrize("method", ["get_seq_length", "get_mask_sizes"])
def test_unknown_model_that_needs_a_scalar_cache_length_uses_chains(method, steps):
    class LengthDependentModel(LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, attention_mask=None, **inputs):
            cache, count = inputs.get("cache", inputs.get("past_key_values")), input_ids.shape[1]
            if method == "get_seq_length":
                start = int(cache.get_seq_length())
            else:
                start = int(cache.get_mask_sizes(count, 0)[0]) - count
            positions = torch.arange(start, start + count, device=input_ids.device)
            inputs |= {"position_ids": position_ids, "attention_mask": attention_mask}
            output = super().forward(input_ids, **inputs)
            output.logits = output.logits * torch.where(positions < THRESHOLD, 1, -1)[:, None]
            return output

    model = make_tiny_model()
    model.__class__ = LengthDependentModel
    assert_logits_equal_generate(model, PROMPTS[1])
    assert any(step.tree for step in steps)
    assert "length of its cache" in get_target_worker(model).disabled_reasons["gather"]
