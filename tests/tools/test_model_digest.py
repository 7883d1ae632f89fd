import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

import usd
from tests.model_factories import SMOL, load_tokenizer, make_tiny_model, make_tiny_model_for
from usd.tools.model_digest import digest_model


def get_changed_keys(first, second):
    return {name for name in first if first[name] != second[name]}


@pytest.mark.parametrize(
    ("component", "mutate"),
    [
        ("weights", lambda model, _: model.lm_head.weight.data[-1, -1].add_(1e-4)),
        ("config", lambda model, _: setattr(model.config, "rms_norm_eps", 0.1)),
        ("generation_config", lambda model, _: model.generation_config.update(eos_token_id=7)),
        (
            "chat_template",
            lambda _, tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}"),
        ),
        ("tokenizer", lambda _, tokenizer: tokenizer.add_tokens(["<new>"])),
    ],
)
def test_a_change_affects_only_its_components_digest(component, mutate):
    model, tokenizer = make_tiny_model(), load_tokenizer(SMOL)
    tokenizer = (
        copy.deepcopy(tokenizer) if component in ("chat_template", "tokenizer") else tokenizer
    )
    before = digest_model(model, tokenizer)
    mutate(model, tokenizer)
    assert get_changed_keys(before, digest_model(model, tokenizer)) == {component}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_saving_loading_packing_and_decoding_preserve_the_digests(tmp_path, family):
    tokenizer = load_tokenizer(SMOL)
    mlp_size = {"n_inner" if family == "gpt2" else "intermediate_size": 1024}
    model = make_tiny_model_for(tokenizer, family=family, tie_word_embeddings=True, **mlp_size)
    before = digest_model(model, tokenizer)
    for component in (model, tokenizer):
        component.save_pretrained(tmp_path)
    pair = usd.load(tmp_path)
    pair.complete("Hi", max_new_tokens=2, temperature=0.5)
    pair.tokenizer(["a"], truncation=True, max_length=4)
    assert digest_model(pair.model, pair.tokenizer) == before


def test_the_weight_digest_covers_adapter_scaling_and_disabling():
    model = get_peft_model(
        make_tiny_model(), LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    enabled_digests = digest_model(model, None)
    with model.disable_adapter():
        assert get_changed_keys(enabled_digests, digest_model(model, None)) == {"weights"}
    assert digest_model(model, None) == enabled_digests
    model.get_base_model().model.layers[0].self_attn.q_proj.scaling["default"] *= 2
    assert get_changed_keys(enabled_digests, digest_model(model, None)) == {"weights"}


@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_the_weight_digest_covers_quantized_weights(tmp_path, library):
    from torchao.quantization import Int8WeightOnlyConfig

    def load_quantized():
        config = BitsAndBytesConfig(load_in_4bit=True)
        config = TorchAoConfig(Int8WeightOnlyConfig()) if library == "torchao" else config
        return AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)

    model = make_tiny_model(hidden_size=64, intermediate_size=128)
    model.save_pretrained(tmp_path)
    quantized_model = load_quantized()
    quantized_model(torch.tensor([[1, 2]], device=quantized_model.device))
    before = digest_model(quantized_model, None)
    assert digest_model(load_quantized(), None) == before
    model.model.layers[1].mlp.up_proj.weight.data.neg_()
    model.save_pretrained(tmp_path)
    assert get_changed_keys(before, digest_model(load_quantized(), None)) == {"weights"}
