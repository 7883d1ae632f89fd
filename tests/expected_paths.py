"""The expected fast path of each model type of `small_configs.make_small_model`, as a target.

A path is the draft shape and the attention backend of the packed forward pass. A type may have a
backend and support only linear drafts ("chains"), for example because its window is very short.
"""

import transformers
from packaging.version import Version

DRAFT_RANKS = {"none": 0, "chains": 1, "trees": 2}
BACKEND_RANKS = {None: 0, "dense_mask": 1, "gather": 2, "cpu": 3, "triton": 3}

RECORDED_VERSION = "5.27.1"
_TYPES_BY_PATH = {
    ("trees", "cpu"): """
        afmoe apertus apertus1p5_text arcee aria_text beam bert bert-generation bitnet camembert
        codegen cohere cohere2 cohere2_moe cohere_compass_text ctrl cwm data2vec-text dbrx dory
        dots1 electra emu3 ergo ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo
        gemma gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm glm4 glm4_moe gpt-sw3
        gpt2 gpt_bigcode gpt_neox gptj granite granitemoe granitemoeshared helium hrm_text
        hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 kolibri1
        laguna llama mellum minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral
        mixtral mllama modernbert-decoder nanochat nemotron olmo olmo2 olmo3 olmoe opt param2moe
        persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_moe roberta
        roberta-prelayernorm roc_bert sarvam_moe seed_oss smollm3 solar_open starcoder2 xlm-roberta
        xlm-roberta-xl xmod fuyu gemma3 gemma4 gemma4_unified got_ocr2
    """,
    ("trees", "gather"): "flint gemma2 gpt_oss granite_swa granitemoe_swa mimo_v2_flash vaultgemma",
    ("trees", "dense_mask"): """
        axk1 big_bird biogpt deepseek_v2 deepseek_v3 diffllama falcon git glm4_moe_lite
        gpt_neox_japanese jetmoe longcat_flash megatron-bert minicpm3 rembert sarvam_mla stablelm
        xglm youtu
    """,
    ("chains", "cpu"): "doge llama4 llama4_text moshi",
    ("chains", "dense_mask"): "gpt_neo",
    ("chains", None): """
        axk2 bailing_hybrid bamba bart bigbird_pegasus blenderbot blenderbot-small bloom
        deepseek_v32 deepseek_v4 dots3_note dots3_note_text falcon_h1 glm_moe_dsa granitemoehybrid
        hy_v4 inkling2_loop_text inkling2_text inkling_text kimi_linear kolibri1_1 lara_mini lfm2
        lfm2_moe lfm3 mamba2 marian mbart minimax moss_transcribe_diarize mpt mvp nemotron_h
        olmo_hybrid openai-gpt pegasus plbart qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text
        qwen3_next qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text roformer rwkv
        trocr whisper xlstm zamba2 zaya
    """,
    ("none", None): """
        blt cpmant falcon_mamba jamba mamba prophetnet recurrent_gemma reformer xlm xlnet zamba
    """,
}
# The types whose path differs under transformers 5.17.0.
_OLDER_TYPES_BY_PATH = {
    ("trees", "dense_mask"): "codegen gptj",
    ("none", "cpu"): "moshi",
    ("none", None): "big_bird doge git megatron-bert rembert roformer",
}


def get_expected_path(model_type):
    """Return the recorded path, or the slowest for an unrecorded type, such as a newer one."""
    is_older = Version(transformers.__version__) < Version(RECORDED_VERSION)
    for table in (_OLDER_TYPES_BY_PATH, _TYPES_BY_PATH) if is_older else (_TYPES_BY_PATH,):
        for path, model_types in table.items():
            if model_type in model_types.split():
                return path
    return "none", None
