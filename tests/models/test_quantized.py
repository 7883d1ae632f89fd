"""Models quantized by the real libraries, against their own `generate`."""

import pytest
import torch
from torch.profiler import profile
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

import usd
from tests.api.test_loading import hide_package
from tests.model_factories import DEVICE, make_batch, make_byte_tokenizer, make_tiny_model
from usd.models.fingerprint import compute_fingerprint
from usd.worker.layer_replacement import CompilationConfig, count_weight_bytes
from usd.worker.worker_cache import get_worker

# Wide enough to be packed, with weights small enough for an accurate int8 drafter.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "spread": 0.06}
LETTERS = [chr(ord("!") + index) for index in range(128)]  # Enough to pack the LM head.
PROMPT = [5, 9, 33, 7, 5, 9, 21]
OPTIONS = {"max_new_tokens": 12}
SCHEMES = ["torchao int8", "torchao FP8", "W4A16", "bitsandbytes 4-bit"]

pytestmark = pytest.mark.filterwarnings("error:.*self-test")  # A fallback fails the test.


def make_quantization_config(scheme):
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig

    if scheme == "bitsandbytes 4-bit":
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return TorchAoConfig(Int8WeightOnlyConfig() if "int8" in scheme else Float8WeightOnlyConfig())


def save_w4a16(model, directory):
    from compressed_tensors import ModelCompressor, quantization

    config = quantization.QuantizationConfig(
        config_groups={"W4A16": ["Linear"]}, ignore=["lm_head"], quantization_status="frozen"
    )
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.copy_(layer.weight.unflatten(1, (-1, 128)).abs().amax(2) / 7)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)


def load_model(directory, **options):
    return AutoModelForCausalLM.from_pretrained(directory, device_map=DEVICE, **options)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Return a checkpoint directory for each scheme, and the unquantized one under "plain"."""
    directories = {scheme: tmp_path_factory.mktemp("quantized") for scheme in ("plain", *SCHEMES)}
    for scheme, directory in directories.items():
        if scheme == "plain":
            make_tiny_model(vocabulary=len(LETTERS), **WIDE).save_pretrained(directory)
        elif scheme == "W4A16":
            save_w4a16(load_model(directories["plain"]), directory)
        else:
            load_model(
                directories["plain"], quantization_config=make_quantization_config(scheme)
            ).save_pretrained(directory)
        make_byte_tokenizer(LETTERS).save_pretrained(directory)
    return directories


def assert_matches_generate(pair, model):
    text = "".join(LETTERS[token] for token in PROMPT)
    completion = pair.complete(text, num_assistant_tokens=3, **OPTIONS)
    inputs = make_batch(pair.tokenizer(text).input_ids)
    assert completion.token_ids == model.generate(**inputs, **OPTIONS)[0, -12:].tolist()
    assert completion.stats.tokens_per_pass > 1.2


@pytest.mark.parametrize("role", ["target", "drafter"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_generate_matches_transformers(checkpoints, scheme, role, steps):
    names = (scheme, "plain") if role == "target" else ("plain", scheme)
    model, drafter = (load_model(checkpoints[name]) for name in names)
    inputs = make_batch(PROMPT) | OPTIONS
    # usd runs first, since some libraries modify a model in its first forward pass.
    actual = usd.generate(model, **inputs, assistant_model=drafter, num_assistant_tokens=3)
    assert len(steps) < 10
    workers = [
        get_worker(model, "target", CompilationConfig()),
        get_worker(drafter, "drafter", CompilationConfig()),
    ]
    assert torch.equal(usd.generate(model, **inputs, assistant_model=drafter), actual)
    assert all(worker.capabilities.supports_trees(1) for worker in workers)
    assert get_worker(model, "target", CompilationConfig()) is workers[0]
    assert get_worker(drafter, "drafter", CompilationConfig()) is workers[1]
    assert torch.equal(actual, model.generate(**inputs))
    assert torch.equal(actual, load_model(checkpoints[names[0]]).generate(**inputs))


@pytest.mark.parametrize("role", ["target", "drafter"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_checkpoint_loaded_by_name(checkpoints, scheme, role):
    names = (scheme, "plain") if role == "target" else ("plain", scheme)
    pair = usd.load(*(checkpoints[name] for name in names), device=DEVICE)
    assert_matches_generate(pair, load_model(checkpoints[names[0]]))


@pytest.mark.parametrize("scheme", ["torchao int8", "bitsandbytes 4-bit"])
def test_quantization_at_load_time(checkpoints, scheme):
    plain = checkpoints["plain"]
    pair = usd.load(
        plain, plain, quantization_config=make_quantization_config(scheme), device=DEVICE
    )
    assert count_weight_bytes(pair.model) < 0.4 * count_weight_bytes(pair.draft_model)
    assert_matches_generate(
        pair, load_model(plain, quantization_config=make_quantization_config(scheme))
    )
    pair = usd.load(
        plain, plain, draft_quantization_config=make_quantization_config(scheme), device=DEVICE
    )
    assert count_weight_bytes(pair.draft_model) < 0.4 * count_weight_bytes(pair.model)


STORED_TENSORS = {
    "torchao int8": lambda layer: (layer.weight.qdata, layer.weight.scale),
    "torchao FP8": lambda layer: (layer.weight.qdata, layer.weight.scale),
    "W4A16": lambda layer: (layer.weight_packed, layer.weight_scale),
    "bitsandbytes 4-bit": lambda layer: (layer.weight, layer.weight.quant_state.absmax),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fingerprint_detects_one_bit_of_a_value_or_scale(checkpoints, scheme):
    model = load_model(checkpoints[scheme])
    for tensor in STORED_TENSORS[scheme](model.model.layers[1].mlp.down_proj):
        before = compute_fingerprint(model, thorough=True)
        tensor.data.view(-1).view(torch.uint8)[-100] ^= 1
        assert compute_fingerprint(model, thorough=True) != before


@pytest.mark.skipif(DEVICE != "cpu", reason="measures CPU memory")
def test_fingerprint_of_4_bit_weights_allocates_little_memory(tmp_path):
    model = make_tiny_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    model = load_model(tmp_path, quantization_config=make_quantization_config("bitsandbytes 4-bit"))
    with profile(profile_memory=True) as trace:
        compute_fingerprint(model, thorough=True)
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in trace.events())
    assert 0 < allocated < 0.25 * count_weight_bytes(model)


@pytest.mark.parametrize(
    ("scheme", "package"),
    [
        ("torchao int8", "torchao"),
        ("W4A16", "compressed-tensors"),
        ("bitsandbytes 4-bit", "bitsandbytes"),
    ],
)
def test_error_names_the_missing_library(checkpoints, scheme, package, monkeypatch):
    hide_package(monkeypatch, package)
    with pytest.raises(OSError, match=f"(?i)install.*{package}"):
        usd.load(checkpoints[scheme])
