"""Each model family, as target and as drafter."""

import copy
import warnings

import pytest
import torch
from transformers import (
    AutoProcessor,
    LlavaConfig,
    LlavaForConditionalGeneration,
    WhisperForCausalLM,
    WhisperForConditionalGeneration,
)

import usd
from tests.model_factories import (
    CHAINS,
    DECODER,
    DEVICE,
    FAMILIES,
    GPT2,
    RECURRENT,
    SMOL,
    TREES,
    encode_batch,
    load_tokenizer,
    make_batch,
    make_byte_tokenizer,
    make_perturbed_copy,
    make_tiny_model,
    make_tiny_model_for,
)
from tests.small_configs import WINDOW, make_small_model
from usd.worker.hf_cache_model_runner import HFCacheModelRunner

PROMPTS = ([5, 9, 33, 7, 5, 9, 21], [40, 2, 17])
LETTERS = [*map(chr, range(33, 127)), "¡", "¢"]
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "seed": 3}

pytestmark = pytest.mark.filterwarnings("ignore:.*decodes without drafts")


def make_inputs(model, *prompts):
    return make_batch(*prompts, side="right" if model.config.is_encoder_decoder else "left")


def count_accepted(steps):
    return sum(len(step.accepted) for step in steps)


def has_branches(steps):
    return any(len(step.tree) > step.tree.depth for step in steps)


@torch.no_grad()
def supports_multi_token_decode(model):
    """Return whether transformers computes correct logits for several tokens after a cache."""
    ids = make_batch(PROMPTS[0])["input_ids"]
    prefill = model(ids[:, :4], use_cache=True)
    name = next(name for name in ("cache", "past_key_values", "cache_params") if name in prefill)
    logits = model(ids[:, 4:], use_cache=True, **{name: prefill[name]}).logits
    return torch.allclose(logits, model(ids).logits[:, 4:], atol=1e-3)


@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS], ids=["single", "batch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_as_target_and_drafter_matches_generate(family, prompts, steps):
    model = make_tiny_model(family)
    inputs = make_inputs(model, *prompts) | {"max_new_tokens": 40}
    draft_options = {"assistant_model": make_perturbed_copy(model), "num_assistant_tokens": 3}
    expected = model.generate(**inputs)
    assert len(expected[:, -40:].unique()) > 3, "repetitive output would hide mismatches"
    assert torch.equal(usd.generate(model, **inputs, **draft_options), expected)
    plain = usd.generate(model, **inputs, **SAMPLING, method="plain")
    assert torch.equal(usd.generate(model, **inputs, **SAMPLING, **draft_options), plain)
    if family in RECURRENT and not supports_multi_token_decode(model):
        assert not any(step.tree for step in steps)
    else:
        assert 0 < count_accepted(steps) < sum(len(step.tree) for step in steps)
        assert has_branches(steps) == (family in TREES)


@pytest.mark.parametrize("method", ["text", "intersection"])
@pytest.mark.parametrize("family", CHAINS | RECURRENT)
def test_family_drafts_for_llama(family, method, steps):
    model = make_tiny_model()
    inputs = make_batch(*PROMPTS) | {"max_new_tokens": 12}
    draft_options = {
        "assistant_model": make_tiny_model(family),
        "num_assistant_tokens": 3,
        "method": method,
    }
    assert torch.equal(usd.generate(model, **inputs, **draft_options), model.generate(**inputs))
    assert max(step.tree.depth for step in steps) == 3


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "lfm2", "qwen3_5_text", "bart"])
def test_drafter_equal_to_the_target_is_always_accepted(family, steps):
    """Check the drafter's rollback and sliding windows, which never affect the output tokens."""
    model = make_tiny_model(family)
    options = {"max_new_tokens": 41, "num_assistant_tokens": 4, "method": "intersection"}
    usd.generate(model, **make_inputs(model, *PROMPTS), assistant_model=model, **options)
    assert {len(step.tokens) for step in steps[2:]} == {5}


@pytest.mark.parametrize("method", ["text", "intersection"])
@pytest.mark.parametrize("family", ["bloom", "mpt", "lfm2", "qwen3_5_text", "t5", "bart"])
def test_linear_drafts_are_accepted_per_row(family, method, steps):
    model, prompts = make_tiny_model(family), [[5 + row, 9, 33, 7][row % 3 :] for row in range(6)]
    inputs = make_inputs(model, *prompts) | {"max_new_tokens": 30}
    draft_options = {
        "assistant_model": make_perturbed_copy(model),
        "num_assistant_tokens": 4,
        "method": method,
    }
    expected = model.generate(**inputs)
    assert torch.equal(usd.generate(model, **inputs, **draft_options), expected)
    token_counts = {
        tuple(len(step.tokens) for step in steps if step.row == row) for row in range(6)
    }
    assert len(token_counts) > 1
    inputs["eos_token_id"] = expected[:3, -20].tolist()  # Some rows end early.
    assert torch.equal(usd.generate(model, **inputs, **draft_options), model.generate(**inputs))


@pytest.mark.parametrize("family", ["bloom", "lfm2", "qwen3_5_text"])
def test_hf_caches_are_reused_in_the_next_turn(family, monkeypatch):
    model, input_lengths = make_tiny_model(family), []
    run_forward = HFCacheModelRunner._run_forward
    draft_options = {"assistant_model": make_perturbed_copy(model), "num_assistant_tokens": 3}

    def run_and_record(runner, rows, *args, **kwargs):
        input_lengths.append(len(rows[0]) - len(runner._cached_ids[0]))
        return run_forward(runner, rows, *args, **kwargs)

    def run_turn(prompt):
        input_lengths.clear()
        inputs = make_batch(prompt) | {"max_new_tokens": 20}
        actual = usd.generate(model, **inputs, **draft_options)
        assert torch.equal(actual, model.generate(**inputs))
        return actual[0].tolist(), list(input_lengths)

    run_turn([5, 6])
    monkeypatch.setattr(HFCacheModelRunner, "_run_forward", run_and_record)
    prompt = [3 + index * 7 % 59 for index in range(200)]
    token_ids, first_lengths = run_turn(prompt)
    assert sum(length > 150 for length in first_lengths) == 2
    token_ids, second_lengths = run_turn([*token_ids, 8, 9])
    assert max(second_lengths) < 50
    assert run_turn(token_ids[:-20])[0] == token_ids
    run_turn([9, 9])
    run_turn(prompt)
    assert max(run_turn([*prompt[:-3], 8, 9])[1]) < 50, "a template may rewrite a prompt's end"


@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_model_accepts_drafts_or_warns_once(family, steps):
    model = make_tiny_model(family)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            usd.generate(model, **make_batch(PROMPTS[0]), assistant_model=model, max_new_tokens=16)
    matching_warnings = [
        warning for warning in caught if "decodes without drafts" in str(warning.message)
    ]
    expected = (True, 0) if supports_multi_token_decode(model) else (False, 1)
    assert (count_accepted(steps) > 0, len(matching_warnings)) == expected


@pytest.mark.parametrize(
    "model_type", ["nemotron_h", "falcon_h1", "bamba", "zamba2", "minimax", "openai-gpt"]
)
def test_models_with_custom_caches_accept_linear_drafts(model_type, steps):
    model = make_small_model(model_type)
    inputs = make_batch([5, 6, 7, 5, 6, 7, 5, 6]) | {"max_new_tokens": 10}
    draft_options = {"assistant_model": make_perturbed_copy(model, 0.01), "num_assistant_tokens": 3}
    assert torch.equal(usd.generate(model, **inputs, **draft_options), model.generate(**inputs))
    assert count_accepted(steps)


@pytest.mark.parametrize("family", ["llama", "bloom", "mamba"])
def test_logits_are_returned_without_a_cache(family):
    model = make_tiny_model(family)
    options = make_batch(PROMPTS[0]) | {"max_new_tokens": 6, "use_cache": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    actual, expected = usd.generate(model, **options), model.generate(**options)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=0)


def test_doge_accepts_no_drafts_beyond_its_top_k_window(steps):
    model = make_small_model("doge")
    inputs = make_batch([5, 6, 7, 5, 6, 7, 5, 6]) | {"max_new_tokens": 30}
    model.set_attn_implementation("eager")  # With sdpa, 5.17 fails the multi-token self-test.
    actual = usd.generate(model, **inputs, assistant_model=model, num_assistant_tokens=3)
    assert torch.equal(actual, model.generate(**inputs))
    assert 0 < count_accepted(steps) <= WINDOW - 8


def test_interleaved_streams_share_no_module_state():
    tokenizer = make_byte_tokenizer(LETTERS)
    pair, prompts = usd.Pair(make_small_model("recurrent_gemma"), tokenizer), ["Hello", "World!"]
    sequential = [list(pair.stream(prompt, max_new_tokens=12)) for prompt in prompts]
    interleaved = zip(*(pair.stream(prompt, max_new_tokens=12) for prompt in prompts), strict=True)
    for expected, actual in zip(sequential, zip(*interleaved, strict=True), strict=True):
        assert list(actual) == expected


@pytest.mark.parametrize("model_type", ["rwkv", "bart"])
def test_pair_isolates_rows_if_model_batching_does_not(model_type):
    """RWKV mixes its rows, and BART's decoder counts padding as positions."""
    tokenizer = make_byte_tokenizer(LETTERS)
    pair, prompts = usd.Pair(make_small_model(model_type), tokenizer), ["Hi", "Goodbye,world"]
    options = {"max_new_tokens": 12, "repetition_penalty": 1.5}
    expected = [pair.complete(prompt, **options).token_ids for prompt in prompts]
    assert [
        completion.token_ids for completion in pair.complete_many(prompts, **options)
    ] == expected


@pytest.mark.parametrize("target", ["llama", "t5", "bart"])
@pytest.mark.parametrize("drafter", ["gpt2", "t5", "bart"])
def test_encoder_decoders_mix_with_decoders_across_tokenizers(target, drafter, steps):
    target_tokenizer, draft_tokenizer = load_tokenizer(SMOL), load_tokenizer(GPT2)
    model = make_tiny_model_for(target_tokenizer, family=target)
    pair = usd.Pair(
        model,
        target_tokenizer,
        make_tiny_model_for(draft_tokenizer, family=drafter),
        draft_tokenizer,
    )
    prompts = ["Summarize: it rained all day.", "Hi"]
    completions = pair.complete_many(prompts, max_new_tokens=8, num_assistant_tokens=2)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = model.generate(**encode_batch(target_tokenizer, prompt), max_new_tokens=8)
        assert completion.token_ids == expected[0, -8:].tolist()
    assert any(step.tree for step in steps)


def test_longrope_uses_trees_only_below_its_switch_length(steps):
    rope = FAMILIES["phi3"]["rope_parameters"] | {"original_max_position_embeddings": 1024}
    sizes = {"max_position_embeddings": 4096, "original_max_position_embeddings": 1024}
    model = make_tiny_model("phi3", rope_parameters=rope, **sizes)
    for length, expects_trees in ((7, True), (1015, False)):
        steps.clear()
        inputs = make_batch([3 + index % 50 for index in range(length)]) | {"max_new_tokens": 20}
        actual = usd.generate(
            model, **inputs, assistant_model=make_perturbed_copy(model), num_assistant_tokens=3
        )
        assert torch.equal(actual, model.generate(**inputs))
        assert has_branches(steps) == expects_trees


@pytest.mark.parametrize("processors", [[], [lambda ids, scores: scores]])
def test_finished_row_extends_its_batch_past_the_longrope_switch(processors):
    model = make_tiny_model("phi3")
    inputs = make_batch(range(2, 18), *PROMPTS)
    inputs |= {"max_new_tokens": 16, "logits_processor": processors}
    inputs["eos_token_id"] = int(model.generate(**inputs)[0, 16])
    actual = usd.generate(model, **inputs, assistant_model=model, num_assistant_tokens=4)
    assert torch.equal(actual, model.generate(**inputs))


def test_target_generates_up_to_its_last_position():
    model = make_tiny_model("gpt2", n_positions=32)
    inputs = make_batch(range(2, 22))
    draft_options = {"assistant_model": model, "num_assistant_tokens": 8}
    expected = model.generate(**inputs, max_new_tokens=13)
    assert torch.equal(usd.generate(model, **inputs, **draft_options, max_new_tokens=13), expected)
    with pytest.warns(UserWarning, match="context is full"):
        assert torch.equal(
            usd.generate(model, **inputs, **draft_options, max_new_tokens=99), expected
        )


def test_vision_language_target_accepts_a_text_drafter(steps):
    vision = {"model_type": "clip_vision_model", **DECODER, "image_size": 8, "patch_size": 4}
    config = LlavaConfig(
        vision_config=vision, text_config=make_tiny_model().config.to_dict(), image_token_index=63
    )
    torch.manual_seed(0)
    model = LlavaForConditionalGeneration(config).eval().to(DEVICE)
    drafter = make_tiny_model()
    drafter.model.load_state_dict(model.model.language_model.state_dict())
    drafter.lm_head.load_state_dict(model.lm_head.state_dict())
    reference, outputs = copy.deepcopy(model), []
    for image in 9 * torch.randn(2, 1, 3, 8, 8, device=DEVICE):
        inputs = make_batch([5, 63, 63, 63, 63, 9, 7])
        inputs |= {"pixel_values": image, "max_new_tokens": 30}
        outputs.append(
            usd.generate(model, **inputs, assistant_model=drafter, num_assistant_tokens=3)
        )
        assert torch.equal(outputs[-1], reference.generate(**inputs))
        assert torch.equal(outputs[-1], model.generate(**inputs))
    assert not torch.equal(*outputs)
    assert count_accepted(steps)


@pytest.mark.parametrize("timestamps", [False, True])
@pytest.mark.parametrize("drafter_class", [WhisperForConditionalGeneration, WhisperForCausalLM])
@pytest.mark.slow
def test_whisper_transcript_matches_generate(drafter_class, timestamps, steps):
    name = "openai/whisper-tiny"
    model = WhisperForConditionalGeneration.from_pretrained(name).to(DEVICE)
    drafter = drafter_class.from_pretrained(name).to(DEVICE)
    time = torch.arange(32000) / 16000
    chirp = (torch.sin(2000 * time**2) * torch.sin(20 * time)).numpy()
    processor = AutoProcessor.from_pretrained(name)
    features = processor(chirp, sampling_rate=16000, return_tensors="pt").input_features.to(DEVICE)
    options = {"language": "en", "return_timestamps": timestamps, "max_new_tokens": 12}
    expected, before = model.generate(features, **options), model.generation_config.to_dict()
    actual = usd.generate(
        model, features, assistant_model=drafter, num_assistant_tokens=3, **options
    )
    assert torch.equal(actual, expected)
    assert model.generation_config.to_dict() == before
    assert count_accepted(steps)


def test_target_and_drafter_may_differ_in_dtype(steps):
    model, inputs = make_tiny_model(), make_batch(*PROMPTS) | {"max_new_tokens": 20}
    drafter = make_perturbed_copy(model).to("cpu", torch.bfloat16)
    actual = usd.generate(model, **inputs, assistant_model=drafter)
    assert torch.equal(actual, model.generate(**inputs))
    assert count_accepted(steps)
