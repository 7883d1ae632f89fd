"""The user's models stay unmodified, and their workers never go stale."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import usd
from tests.model_factories import (
    DEVICE,
    GPT2,
    SMOL,
    encode_batch,
    load_tokenizer,
    make_batch,
    make_perturbed_copy,
    make_tiny_model,
    make_tiny_model_for,
)
from tests.worker.workers import get_target_worker
from usd.worker import worker_cache
from usd.worker.layer_replacement import CompilationConfig
from usd.worker.worker_cache import get_worker

WIDE = {"hidden_size": 256, "intermediate_size": 256}  # Wide enough to be packed.
INPUTS = make_batch([5, 9, 33, 7, 5, 9, 21]) | {"max_new_tokens": 10}


def snapshot_model(model):
    modules = [
        (name, id(module), sorted(vars(module)), len(module._forward_hooks), module.training)
        for name, module in model.named_modules()
    ]
    weights = {name: weight.tolist() for name, weight in model.state_dict().items()}
    configs = (vars(model.config), model.generation_config.to_dict())
    return modules, pickle.dumps(weights), copy.deepcopy(configs)


def test_models_and_tokenizers_are_unmodified_even_after_an_error():
    target_tokenizer, draft_tokenizer = load_tokenizer(SMOL), load_tokenizer(GPT2)
    narrow = {"hidden_size": 8, "num_attention_heads": 2}
    model, drafter = (
        make_tiny_model_for(target_tokenizer, **narrow),
        make_tiny_model_for(draft_tokenizer, **narrow),
    )
    draft_options = {
        "assistant_model": drafter,
        "tokenizer": target_tokenizer,
        "assistant_tokenizer": draft_tokenizer,
    }
    options = (
        encode_batch(target_tokenizer, "Hello")
        | draft_options
        | {"do_sample": True, "num_assistant_tokens": 2}
    )

    def snapshot_all():
        return (
            snapshot_model(model),
            snapshot_model(drafter),
            [
                tokenizer.backend_tokenizer.to_str()
                for tokenizer in (target_tokenizer, draft_tokenizer)
            ],
        )

    def raise_after_four_tokens(input_ids, scores):
        return scores if input_ids.shape[1] < 4 else 1 / 0

    before = snapshot_all()
    for method in ("text", "intersection"):
        usd.generate(model, **options, method=method, max_new_tokens=4)
    with pytest.raises(ZeroDivisionError):
        usd.generate(model, **options, logits_processor=[raise_after_four_tokens], max_new_tokens=8)
    assert snapshot_all() == before


def test_one_drafter_alternates_between_two_targets():
    first, second = make_tiny_model(), make_tiny_model("gpt2")
    draft_options = {"assistant_model": make_perturbed_copy(first), "num_assistant_tokens": 3}
    for model in (first, second, first):
        assert torch.equal(usd.generate(model, **INPUTS, **draft_options), model.generate(**INPUTS))


@pytest.mark.parametrize("family", ["llama", "phi3", "t5", "lfm2"])
def test_worker_is_reused(family):
    model = make_tiny_model(family)
    worker = get_target_worker(model)
    usd.generate(model, **INPUTS | {"max_new_tokens": 30})
    model.generate(**INPUTS)
    assert get_target_worker(model) is worker


@pytest.mark.parametrize("hooked", [False, True])
def test_workers_are_freed_with_their_models(hooked):
    model, drafter = make_tiny_model(**WIDE), make_tiny_model(**WIDE)
    if hooked:
        model.register_forward_hook(lambda *_: None)
    usd.generate(model, **INPUTS, assistant_model=drafter)
    workers = (get_target_worker(model), get_worker(drafter, "drafter", CompilationConfig()))
    references = [weakref.ref(value) for value in (*workers, model, drafter, model.lm_head.weight)]
    del workers, model, drafter
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def get_down_proj(model):
    return model.model.layers[0].mlp.down_proj


CHANGES = {
    "in place": lambda model: get_down_proj(model).weight.data.neg_(),
    "one inner value": lambda model: get_down_proj(model).weight.data[100, 100].add_(1e4),
    "rows swapped": lambda model: get_down_proj(model).weight.data.copy_(
        get_down_proj(model).weight.flip(0)
    ),
    "columns swapped": lambda model: get_down_proj(model).weight.data.copy_(
        get_down_proj(model).weight.flip(1)
    ),
    "new data": lambda model: setattr(
        get_down_proj(model).weight, "data", torch.zeros_like(get_down_proj(model).weight)
    ),
    "a hook": lambda model: get_down_proj(model).register_forward_hook(lambda _, __, out: -out),
    "a hook on a block": lambda model: model.model.layers[0].mlp.register_forward_pre_hook(
        lambda _, args: (-args[0],)
    ),
    "a patch": lambda model: setattr(get_down_proj(model), "forward", lambda x: -x),
    "a setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1e-3),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_output_reflects_a_model_change(change):
    model = make_tiny_model(**WIDE)
    before = usd.generate(model, **INPUTS)
    with torch.no_grad():
        CHANGES[change](model)
    expected = model.generate(**INPUTS)
    assert not torch.equal(expected, before)
    assert torch.equal(usd.generate(model, **INPUTS), expected)


def test_output_reflects_the_active_adapter():
    lora = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "lora_alpha": 99}
    model = get_peft_model(
        make_tiny_model(**WIDE), LoraConfig(task_type="CAUSAL_LM", **lora), "first"
    )
    model.add_adapter("second", LoraConfig(task_type="CAUSAL_LM", **lora))
    model.eval()
    outputs = set()

    def assert_equals_generate():
        output = usd.generate(model, **INPUTS, assistant_model=model, num_assistant_tokens=2)
        assert torch.equal(output, model.generate(**INPUTS))
        outputs.add(str(output))

    assert_equals_generate()
    model.set_adapter("second")
    assert_equals_generate()
    with model.disable_adapter():
        assert_equals_generate()
    assert len(outputs) == 3


def test_adapter_with_virtual_tokens_is_rejected():
    model = get_peft_model(
        make_tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match="virtual tokens"):
        usd.generate(model, **INPUTS)


def test_output_reflects_the_state_of_a_hook():
    model, scale = make_tiny_model(), [1.0]
    get_down_proj(model).register_forward_hook(lambda _, __, output: output * scale[0])
    usd.generate(model, **INPUTS | make_batch([5, 9, 33, 7, 5]))
    scale[0] = -3.0
    assert torch.equal(usd.generate(model, **INPUTS), model.generate(**INPUTS))


@pytest.mark.parametrize("factor", [1.0, -2.0])
def test_a_hook_on_an_attention_module_runs_in_every_pass(factor, steps):
    model, calls = make_tiny_model(), []
    draft_options = {"assistant_model": make_perturbed_copy(model), "num_assistant_tokens": 3}
    attention = model.model.layers[1].self_attn
    attention.register_forward_hook(
        lambda module, _, out: calls.append(module) or (factor * out[0], *out[1:])
    )
    expected = model.generate(**INPUTS)
    get_target_worker(model)
    calls.clear()
    assert torch.equal(usd.generate(model, **INPUTS, **draft_options), expected)
    assert calls == [attention] * len(steps)
    assert any(len(step.tree) > step.tree.depth for step in steps)
    assert attention.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("hook_type", ["torch's hook", "accelerate's hook", "a patch"])
def test_output_reflects_the_state_of_a_hook_on_an_offloaded_module(hook_type):
    model, scale = cpu_offload(make_tiny_model(), torch.device(DEVICE)), [1.0]
    assert get_target_worker(model).runners._prefix_caching

    class ScalingHook(ModelHook):
        def post_forward(self, module, output):
            return output * scale[0]

    module, forward = get_down_proj(model), get_down_proj(model).forward
    if hook_type == "torch's hook":
        module.register_forward_hook(lambda _, __, output: output * scale[0])
    elif hook_type == "accelerate's hook":
        add_hook_to_module(module, ScalingHook(), append=True)
    else:
        module.forward = lambda inputs: forward(inputs) * scale[0]
    usd.generate(model, **INPUTS | make_batch([5, 9, 33, 7, 5]))
    scale[0] = -3.0
    assert torch.equal(usd.generate(model, **INPUTS), model.generate(**INPUTS))


@pytest.mark.parametrize("inplace", [False, True])
def test_only_a_users_target_has_all_its_weights_fingerprinted(inplace, monkeypatch):
    model, thorough_flags, compute_fingerprint = (
        make_tiny_model(),
        [],
        worker_cache.compute_fingerprint,
    )
    monkeypatch.setattr(
        worker_cache,
        "compute_fingerprint",
        lambda model, thorough: (
            thorough_flags.append(thorough) or compute_fingerprint(model, thorough)
        ),
    )
    first = get_target_worker(model, inplace)
    assert get_target_worker(model) is first
    get_down_proj(model).register_forward_hook(lambda *_: None)
    assert get_target_worker(model) is not first
    usd.generate(model, **INPUTS)
    assert set(thorough_flags) == {not inplace}


def test_logits_reflect_autocast():
    model = make_tiny_model(**WIDE)
    options = INPUTS | {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    float32_logits = usd.generate(model, **options).logits[0]
    with torch.autocast(model.device.type, torch.bfloat16):
        output = usd.generate(model, **options).logits[0]
        expected = model.generate(**options).logits[0]
    assert torch.equal(output, output.bfloat16().float()) and not torch.equal(
        output, float32_logits
    )
    torch.testing.assert_close(output, expected, atol=0.5, rtol=0)
