"""A small random model of any causal type, made by shrinking the type's default config."""

import copy
import dataclasses

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.model_factories import DEVICE

VOCAB_SIZE, WINDOW, LAYERS = 96, 16, 2
MAX_PARAMETERS = 5_000_000

_NAMES = [
    (
        VOCAB_SIZE,
        """vocab_size vocab_size_per_layer_input shape_vocab_size pronunciation_vocab_size
        unpadded_vocab_size encoder_hash_byte_group_vocab""",
    ),
    (
        WINDOW,
        """sliding_window sliding_window_size window_size attention_window_size index_topk
        attention_chunk_size keep_window_size local_attention indexer_budget""",
    ),
    (
        LAYERS,
        """num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth
        num_decoder_layers num_encoder_layers num_blocks""",
    ),
    (256, "max_position_embeddings n_positions max_seq_len max_target_positions context_length"),
    (
        32,
        """hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim input_embedding_size output_embedding_size hidden_size_global
        adapter_in_dim adapter_out_dim adapter_input_size""",
    ),
    (
        48,
        """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff dim_ff
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_intermediate_size
        feed_forward_size prefix_dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size shared_experts_intermediate_size""",
    ),
    (
        16,
        """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank
        o_lora_rank index_head_dim indexer_head_dim hc_lowrank mamba_d_head mamba_head_dim""",
    ),
    (
        8,
        """head_dim dim_head d_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim
        global_head_dim swa_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size laurel_rank
        hidden_size_per_layer_input attention_head_size""",
    ),
    (
        4,
        """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        rotary_dim mamba_n_heads mamba_num_heads""",
    ),
    (
        2,
        """num_key_value_heads swa_num_key_value_heads num_global_key_value_heads moe_k moe_topk
        num_experts_per_tok num_experts_per_token top_k_experts linear_num_key_heads
        linear_num_value_heads linear_num_heads zero_expert_num o_groups""",
    ),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers"),
    (0, "num_kv_shared_layers"),
]
# `index_n_heads` stays large. With few, the scores of keys tie, as they don't in a real model.
SIZES = {name: size for size, names in _NAMES for name in names.split()}
FORCED = {"is_decoder": True, "is_encoder_decoder": False, "tie_word_embeddings": False}

# Overrides for the types that shrinking by field name gets wrong.
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_MAMBA_THEN_ATTENTION = ["linear_attention", "full_attention"]
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": WINDOW,
    "indexer_compress_ratio": 4,
}
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None, "sliding_attention": None}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    },
    "dots1": _EXPERTS,
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _MAMBA_THEN_ATTENTION, "mamba_d_head": 16},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "kv_source_layers": None,
        "head_dim": 16,
        "index_num_heads": 2,
        "index_compression": 4,
        "index_pool_size": 16,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 1,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"no_rope_layer_interval": 2},
    "llama4_text": {"no_rope_layer_interval": 2},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": [*_MAMBA_THEN_ATTENTION, "moe"]},
    "prophetnet": {"pad_token_id": 0},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "axial_pos_embds_dim": (16, 16),
        "axial_pos_shape": (16, 16),
        "attn_layers": ["local", "local"],
    },
    "xlstm": {"hidden_size": 64, "embedding_dim": 64, "qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
_NO_TEXT = "it generates audio codes, and `AutoModelForCausalLM` can't build it from its own config"
_DRAFT_HEAD_ONLY = "it drafts from a Gemma 4's hidden states, and can't generate by itself"
UNBUILDABLE = {
    "gemma3n": "its image encoder needs timm; gemma3n_text is its decoder",
    "gemma4_assistant": _DRAFT_HEAD_ONLY,
    "gemma4_unified_assistant": _DRAFT_HEAD_ONLY,
    "musicgen": _NO_TEXT,
    "musicgen_melody": _NO_TEXT,
}


def make_small_options(config):
    """Return the keyword arguments for a small config of the same class as `config`."""
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    values = {name: vars(config).get(name) for name in fields}
    layer_count = getattr(config, "num_hidden_layers", None)
    options = {name: value for name, value in FORCED.items() if name in fields}
    for name, value in values.items():
        if name in config.sub_configs and value is not None:
            options[name] = {"model_type": value.model_type} | make_small_options(value)
        elif name in SIZES and type(value) is int and (fields[name] or value > SIZES[name]):
            options[name] = SIZES[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            options[name] = VOCAB_SIZE - 1
        elif isinstance(value, list | tuple) and len(value) == layer_count:
            layer_types = list(dict.fromkeys(value))
            options[name] = [layer_types[0], layer_types[-1]]  # Two types, if available.
    if "num_key_value_heads" in fields and "kv_lora_rank" in fields:
        options["num_key_value_heads"] = SIZES["num_attention_heads"]
    return options | OVERRIDES.get(config.model_type, {})


def make_small_model(kind):
    """Return a model without EOS. Large weights make its output depend on the whole context."""
    options = make_small_options(AutoConfig.for_model(kind))
    config = AutoConfig.for_model(kind, **copy.deepcopy(options))
    with torch.device("meta"):
        parameter_count = AutoModelForCausalLM.from_config(config).num_parameters()
    assert parameter_count <= MAX_PARAMETERS, (
        f"{parameter_count} weights: add its sizes to SIZES or OVERRIDES"
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and "A_log" not in name:
                weight.data.normal_(std=0.2)
    generation_config = model.generation_config
    generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
    return model.eval().to(DEVICE)
