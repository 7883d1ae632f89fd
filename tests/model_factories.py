"""Tiny random models of each family, and the few real ones that the tests use."""

import copy
import os
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import usd

GPT2, DISTIL = "openai-community/gpt2", "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = os.environ.get("USD_TEST_DEVICE", "cpu")
VOCAB_SIZE = 64

DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MIXED_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 24,
}
TREES = {
    "llama": DECODER,
    "qwen3": {**DECODER, "head_dim": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "phi": DECODER,
    "mixtral": {**DECODER, "num_local_experts": 4},
    "mistral": {**DECODER, "sliding_window": 4},
    "gemma2": {**DECODER, **MIXED_WINDOWS, "head_dim": 8, "attn_implementation": "eager"},
    "gemma3_text": {**DECODER, **MIXED_WINDOWS, "head_dim": 8},
}
CHAINS = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "spread": 0.15},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4, "use_cache": True},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 16,
    },
    "phi3": {
        **DECODER,
        "max_position_embeddings": 128,
        "original_max_position_embeddings": 24,
        "rope_parameters": LONGROPE,
    },
    "qwen3_5_text": {
        **DECODER,
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "lfm2": {**DECODER, "layer_types": ["conv", "full_attention"]},
    "t5": {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4},
    "bart": {
        "d_model": 32,
        "forced_eos_token_id": None,
        "spread": 0.15,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    },
}
# The transformers version determines whether these support multi-token inputs after a prefill.
RECURRENT = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "jamba": {
        **DECODER,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "mamba_d_state": 4,
        "use_mamba_kernels": False,
    },
}
FAMILIES = TREES | CHAINS | RECURRENT


def make_tiny_model(family="llama", seed=0, vocabulary=VOCAB_SIZE, **overrides):
    """Return a model without EOS. Large weights make its output depend on the whole context."""
    special_ids = {
        "bos_token_id": 1,
        "eos_token_id": None,
        "pad_token_id": None,
        "decoder_start_token_id": 1,
    }
    options = {"tie_word_embeddings": False, **special_ids, **FAMILIES[family]}
    options = copy.deepcopy(options | overrides)
    attention, weight_std = options.pop("attn_implementation", None), options.pop("spread", 0.3)
    config = AutoConfig.for_model(family, vocab_size=vocabulary, **options)
    model_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = model_class.from_config(config, attn_implementation=attention)
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and "A_log" not in name:
                # Tied to the LM head, a large embedding makes a model repeat its last token.
                weight.data.normal_(std=0.05 if "shared" in name else weight_std)
    # In the config, it would zero an embedding, and the model would generate only 0.
    model.generation_config.pad_token_id = 0
    return model.eval().to(DEVICE)


def make_tiny_model_for(tokenizer, seed=0, family="llama", **overrides):
    return make_tiny_model(family, seed, len(tokenizer), **overrides)


def make_perturbed_copy(model, amount=0.08):
    """Return a drafter for `model` whose tokens are often accepted and often rejected."""
    drafter, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for weight in drafter.parameters():
        if weight.dim() > 1:
            noise = torch.randn(weight.shape, generator=generator).to(weight)
            weight.data += amount * weight.std() * noise
    return drafter


@cache
def load_real_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)


@cache
def load_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


def make_byte_tokenizer(spellings):
    backend = Tokenizer(BPE({token: token_id for token_id, token in enumerate(spellings)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def make_tiny_pair(**overrides):
    """Return a `Pair` with SmolLM2's tokenizer for the target and GPT-2's for the drafter."""
    target_tokenizer, draft_tokenizer = load_tokenizer(SMOL), load_tokenizer(GPT2)
    target = make_tiny_model_for(target_tokenizer, **overrides)
    drafter = make_tiny_model_for(draft_tokenizer, seed=1)
    return usd.Pair(target, target_tokenizer, drafter, draft_tokenizer)


def make_batch(*rows, side="left"):
    width = max(map(len, rows))

    def pad_row(values):
        padding = [0] * (width - len(values))
        return padding + values if side == "left" else values + padding

    return {
        "input_ids": torch.tensor([pad_row(list(row)) for row in rows], device=DEVICE),
        "attention_mask": torch.tensor([pad_row([1] * len(row)) for row in rows], device=DEVICE),
    }


def encode_batch(tokenizer, text):
    return make_batch(tokenizer(text).input_ids)


class Streamer(transformers.generation.BaseStreamer):
    """Records the calls of `put` and `end`."""

    def __init__(self):
        self.puts, self.ended = [], 0

    def put(self, value):
        self.puts.append(value.tolist())

    def end(self):
        self.ended += 1
