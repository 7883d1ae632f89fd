"""`usd.load`, compared with the model that transformers loads."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import get_session
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

import usd
from tests.model_factories import (
    DECODER,
    DEVICE,
    encode_batch,
    make_byte_tokenizer,
    make_tiny_model,
)
from usd.api.loading import loader
from usd.api.loading.loader import ModelLoader

LETTERS = ["Ġ", *(chr(ord("!") + offset) for offset in range(94)), "ab"]
# Wide enough to be packed, with weights so small that 8 bits are enough for a drafter.
PACKABLE_SIZES = {"hidden_size": 256, "intermediate_size": 256, "spread": 0.06}
TEXT = "abc abd abc"

# A failed self-test would silently select a slower path.
pytestmark = pytest.mark.filterwarnings("error:.*self-test")


def mock_hub(monkeypatch, status_code=404, error_code="EntryNotFound"):
    """Answer every request of the hub's client with an error. Return the requested URLs."""
    client_class, urls = type(get_session()), []
    response_class = sys.modules[client_class.__module__.partition(".")[0]].Response

    def send(client, request, **_):
        urls.append(str(request.url))
        return response_class(status_code, headers={"X-Error-Code": error_code}, request=request)

    monkeypatch.setattr(client_class, "send", send)
    return urls


@pytest.fixture(autouse=True)
def forbid_network(monkeypatch):
    urls = mock_hub(monkeypatch)
    yield
    assert urls == []


def hide_package(monkeypatch, package):
    """Make transformers' availability check report `package` as missing."""
    check = f"is_{package.replace('-', '_')}_available"
    for name, module in list(sys.modules.items()):
        if name.startswith(("transformers.", "usd.")) and check in vars(module):
            monkeypatch.setattr(module, check, lambda *_, **__: False)


def save_checkpoint(model, directory):
    model.save_pretrained(directory)
    make_byte_tokenizer(LETTERS).save_pretrained(directory)
    return directory


def make_model(family="llama", seed=0, **overrides):
    return make_tiny_model(family, seed, len(LETTERS), **overrides)


def load_pair(*names, **options):
    return usd.load(*names, device=DEVICE, **options)


def generate_ids(model, tokenizer):
    inputs = encode_batch(tokenizer, TEXT)
    ids = model.to(DEVICE).generate(**inputs, max_new_tokens=12)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()


def assert_completes_as(pair, model):
    """The pair's drafter, if any, is the same model, so its drafts must be accepted."""
    completion = pair.complete(TEXT, max_new_tokens=12, num_assistant_tokens=3)
    assert completion.token_ids == generate_ids(model, pair.tokenizer)
    assert pair.draft_model is None or completion.stats.tokens_per_pass > 1.5


def add_to_hub_cache(directory, cache, repository):
    """Copy `directory` into `cache`, in the layout of the hub's client."""
    root, commit = cache / f"models--{repository.replace('/', '--')}", "0123" * 10
    shutil.copytree(directory, root / "snapshots" / commit)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(commit)
    return {"cache_dir": cache, "local_files_only": True}


TEXT_CONFIG = {**DECODER, "vocab_size": len(LETTERS), "bos_token_id": 1, "eos_token_id": None}
VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16}
VISION_LANGUAGE_CONFIGS = {
    "mistral3": {
        "text_config": {**TEXT_CONFIG, "model_type": "mistral", "head_dim": 8},
        "vision_config": {**VISION_CONFIG, "num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "qwen2_5_vl": {
        "text_config": {
            **TEXT_CONFIG,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]},
        },
        "vision_config": {**VISION_CONFIG, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}


@pytest.mark.parametrize("family", VISION_LANGUAGE_CONFIGS)
def test_a_vision_language_model_completes_text(family, tmp_path):
    config = AutoConfig.for_model(
        family, tie_word_embeddings=False, **VISION_LANGUAGE_CONFIGS[family]
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=0.3)
    pair = load_pair(save_checkpoint(model, tmp_path), tmp_path)
    assert_completes_as(pair, model)
    prompts = [TEXT, "a"]
    batched = pair.complete_many(prompts, max_new_tokens=8, num_assistant_tokens=3)
    unbatched = [pair.complete(prompt, max_new_tokens=8, method="plain") for prompt in prompts]
    assert [completion.token_ids for completion in batched] == [
        completion.token_ids for completion in unbatched
    ]


@pytest.fixture
def adapter(tmp_path):
    """A LoRA adapter's directory, without a tokenizer, beside its base."""
    base = AutoModelForCausalLM.from_pretrained(
        save_checkpoint(make_model(**PACKABLE_SIZES), tmp_path / "base")
    )
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    config.lora_alpha = 99
    get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def load_peft_model(adapter):
    base = AutoModelForCausalLM.from_pretrained(adapter.parent / "base")
    return PeftModel.from_pretrained(base, adapter)


def test_an_adapter_directory(adapter):
    pair = load_pair(adapter, adapter)
    assert_completes_as(pair, load_peft_model(adapter))
    assert generate_ids(load_peft_model(adapter), pair.tokenizer) != generate_ids(
        make_model(**PACKABLE_SIZES), pair.tokenizer
    )
    assert pair.model.name_or_path == str(adapter)


def test_an_adapter_in_a_subfolder_on_the_hub_with_its_own_tokenizer(adapter, tmp_path):
    make_byte_tokenizer(LETTERS[::-1]).save_pretrained(adapter)
    shutil.copytree(adapter, tmp_path / "repository" / "last")
    offline = add_to_hub_cache(tmp_path / "repository", tmp_path / "cache", "owner/adapter")
    pair = load_pair("owner/adapter", subfolder="last", **offline)
    assert pair.tokenizer.convert_ids_to_tokens(0) == LETTERS[-1]
    assert_completes_as(pair, load_peft_model(adapter))


def test_an_adapter_without_peft_or_its_base(adapter, monkeypatch):
    shutil.rmtree(adapter.parent / "base")
    with pytest.raises(OSError, match=r"its base model '.*base'"):
        load_pair(adapter, local_files_only=True)
    hide_package(monkeypatch, "peft")
    with pytest.raises(OSError, match="pip install peft"):
        load_pair(adapter)


def test_each_model_gets_its_own_options(tmp_path):
    target = make_model()
    save_checkpoint(target, tmp_path / "repository" / "large")
    save_checkpoint(make_model("gpt2"), tmp_path / "repository" / "small")
    options = add_to_hub_cache(tmp_path / "repository", tmp_path / "cache", "owner/repo")
    options |= {"subfolder": "large", "draft_subfolder": "small"}
    for prefix, expected in (("", ["eager", "sdpa"]), ("draft_", ["sdpa", "eager"])):
        attention = {prefix + "attn_implementation": "eager"}
        pair = load_pair("owner/repo", "owner/repo", **options, **attention)
        models = (pair.model, pair.draft_model)
        assert [model.config.model_type for model in models] == ["llama", "gpt2"]
        assert [model.config._attn_implementation for model in models] == expected
        assert pair.complete(TEXT, max_new_tokens=12).token_ids == generate_ids(
            target, pair.tokenizer
        )
    with pytest.raises(ValueError, match="need a drafter"):
        load_pair("owner/repo", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["mapped", "converted"])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", PACKABLE_SIZES),
        ("gpt2", {"n_embd": 384, "spread": 0.06, "tie_word_embeddings": True}),
    ],
    ids=["llama", "gpt2"],
)
def test_saving_loaded_models_loses_nothing(family, sizes, dtype, tmp_path):
    original = make_model(family, **sizes)
    directory = save_checkpoint(original, tmp_path / "original")
    pair = load_pair(directory, directory, dtype=dtype, draft_dtype=dtype)
    pair.complete(TEXT, max_new_tokens=4)
    shutil.rmtree(directory)
    expected = {name: tensor.to(dtype) for name, tensor in original.state_dict().items()}
    for name, model in (("target", pair.model), ("drafter", pair.draft_model)):
        model.save_pretrained(tmp_path / name)
        for loaded in (model, ModelLoader(tmp_path / name, device=DEVICE).load_model()):
            torch.testing.assert_close(dict(loaded.state_dict()), expected, atol=0, rtol=0)


TIMEOUT_SCRIPT = """
import {first_module}, usd
from huggingface_hub import constants
print(constants.HF_HUB_ETAG_TIMEOUT)
"""


@pytest.mark.parametrize(
    ("first_module", "configured", "expected"),
    [
        ("usd", "1500000000", 86_400),
        ("huggingface_hub.constants", "1500000000", 86_400),
        ("usd", "25", 25),
    ],
)
def test_the_etag_timeout_fits_in_32_bits_of_milliseconds(first_module, configured, expected):
    command = [sys.executable, "-c", TIMEOUT_SCRIPT.format(first_module=first_module)]
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": configured}
    assert int(subprocess.check_output(command, env=environment)) == expected < 2**31 / 1000


@pytest.mark.parametrize("name", ["owner/repo", "owner/repo/file.gguf"])
@pytest.mark.parametrize(
    ("error_code", "hint"), [("GatedRepo", "gated.*Request access"), ("RepoNotFound", "private")]
)
def test_a_denied_download_says_how_to_log_in(name, error_code, hint, tmp_path, monkeypatch):
    mock_hub(monkeypatch, 401, error_code)
    with pytest.raises(OSError, match=f"{hint}.*`hf auth login` or set HF_TOKEN"):
        load_pair(name, cache_dir=tmp_path)


def test_both_models_load_before_either_is_prepared(tmp_path, monkeypatch):
    complete, weightless = (
        save_checkpoint(make_model(), tmp_path / "complete"),
        save_checkpoint(make_model(), tmp_path / "other"),
    )
    (weightless / "model.safetensors").unlink()
    monkeypatch.setattr(loader, "get_worker", lambda *_, **__: pytest.fail("prepared too early"))
    for names in ((complete, weightless), (weightless, complete)):
        with pytest.raises(OSError, match=r"other'.*model\.safetensors"):
            load_pair(*names)


def edit_tensors(path, pattern, edit=None):
    """Apply `edit` to the tensors whose names contain `pattern`, or else remove them."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    names = [name for name in tensors if pattern in name]
    assert names
    for name in names:
        tensor = tensors.pop(name)
        if edit:
            tensors[name] = edit(tensor).contiguous()
    save_file(tensors, path, {"format": "pt"})


DOWN_PROJ = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("family", "pattern", "edit", "expected"),
    [
        ("llama", DOWN_PROJ, None, f"missing from the checkpoint: {DOWN_PROJ}."),
        ("llama", "lm_head", None, "missing from the checkpoint: lm_head.weight."),
        ("llama", "layers.1.", None, "model.layers.1.self_attn.q_proj.weight and 1 more."),
        ("llama", DOWN_PROJ, torch.t, f"shape: {DOWN_PROJ} is [48, 32] instead of [32, 48]."),
        ("mixtral", "1.block_sparse_moe.experts.2.w1", None, "layers.1.mlp.experts.gate_up_proj."),
        ("mixtral", "1.block_sparse_moe.experts.2.w2", None, "[3, 32, 48] instead of [4, 32, 48]."),
    ],
    ids=["one tensor", "untied head", "layer", "shape", "fused expert", "stacked expert"],
)
def test_incomplete_weights_are_rejected_by_name(family, pattern, edit, expected, tmp_path):
    complete, broken = (
        save_checkpoint(make_model(family), tmp_path / name) for name in ("complete", "broken")
    )
    edit_tensors(broken / "model.safetensors", pattern, edit)
    for names in ((broken,), (complete, broken)):
        with pytest.raises(OSError, match="broken': Tensors") as raised:
            load_pair(*names)
        assert str(raised.value).endswith(expected)


def test_missing_weights_are_rejected_when_offloaded(tmp_path):
    edit_tensors(save_checkpoint(make_model(), tmp_path / "model") / "model.safetensors", DOWN_PROJ)
    with pytest.raises(OSError, match=f"missing from the checkpoint: {DOWN_PROJ}"):
        usd.load(tmp_path / "model", device_map={"": "disk"}, offload_folder=tmp_path / "offload")


@pytest.mark.parametrize("is_beside_base", [False, True])
@pytest.mark.parametrize(
    ("filename", "pattern", "edit", "expected"),
    [
        ("adapter_model", "1.mlp.down_proj.lora_B", None, r"missing.*1\.mlp\.down_proj\.lora_B"),
        ("adapter_model", "1.mlp.down_proj.lora_B", torch.t, r"lora_B.* is \[8, 256\] instead"),
        ("model", DOWN_PROJ, None, f"missing from the checkpoint: {DOWN_PROJ}"),
    ],
    ids=["adapter", "adapter shape", "base"],
)
def test_an_incomplete_adapter_or_base(adapter, is_beside_base, filename, pattern, edit, expected):
    base = adapter.parent / "base"
    directory = base if filename == "model" else adapter
    edit_tensors(directory / f"{filename}.safetensors", pattern, edit)
    if is_beside_base:
        shutil.copytree(base, adapter, dirs_exist_ok=True)
    with pytest.raises(OSError, match=expected):
        load_pair(adapter)


def test_an_adapter_beside_its_base(adapter):
    shutil.copytree(adapter.parent / "base", adapter, dirs_exist_ok=True)
    assert_completes_as(load_pair(adapter), load_peft_model(adapter))
