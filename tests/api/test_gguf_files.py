"""GGUF files, against the model that transformers loads from one unsplit, unpadded file."""

import errno
import tempfile

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from tests.api.test_loading import (
    LETTERS,
    PACKABLE_SIZES,
    TEXT,
    add_to_hub_cache,
    assert_completes_as,
    forbid_network,  # noqa: F401 (an autouse fixture)
    generate_ids,
    hide_package,
    load_pair,
    make_model,
)
from tests.model_factories import DEVICE
from usd.api.loading.loader import ModelLoader
from usd.cli.main import app

# A failed self-test would silently select a slower path.
pytestmark = pytest.mark.filterwarnings("error:.*self-test")

EOS_ID = len(LETTERS) - 1


def write_gguf(model, path, is_padded=False, token_ids=None, first_tokens=(), **split_options):
    """Write `model` to `path` in llama.cpp's Q8_0 format."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama", **split_options)
    writer.add_name("tiny")
    writer.add_context_length(128)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(
        [*first_tokens, *LETTERS[len(first_tokens) : -4], "ab", "abc", "<s>", "</s>"]
    )
    writer.add_token_types([1] * (len(LETTERS) - 2) + [3, 3])
    writer.add_token_merges(["a b", "ab c"])
    writer.add_bos_token_id(len(LETTERS) - 2)
    writer.add_eos_token_id(EOS_ID)
    for key, token_id in (token_ids or {}).items():
        writer.add_uint32(f"tokenizer.ggml.{key}", token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.cpu().state_dict().items():
        dtype = gguf.GGMLQuantizationType["Q8_0" if weight.dim() > 1 else "F32"]
        blocks = gguf.quantize(weight.numpy(), dtype)
        if is_padded:
            blocks = blocks.reshape((1,) * (4 - blocks.ndim) + blocks.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), blocks, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def gguf_file(tmp_path):
    (tmp_path / "files").mkdir()
    write_gguf(make_model(**PACKABLE_SIZES), tmp_path / "files" / "tiny.gguf")
    return tmp_path / "files" / "tiny.gguf"


def read_gguf(path, auto_class=AutoModelForCausalLM):
    return auto_class.from_pretrained(path.parent, gguf_file=path.name)


def test_a_gguf_file_by_its_path(gguf_file, tmp_path, monkeypatch):
    expected = read_gguf(gguf_file)
    # A file of the same name in the working directory must be ignored.
    write_gguf(make_model(seed=1, **PACKABLE_SIZES), tmp_path / gguf_file.name)
    monkeypatch.chdir(tmp_path)
    pair = load_pair("files/tiny.gguf", gguf_file)
    assert_completes_as(pair, expected)
    assert pair.model.name_or_path == "files/tiny.gguf"


def test_a_gguf_file_on_the_hub(gguf_file, tmp_path):
    offline = add_to_hub_cache(gguf_file.parent, tmp_path / "cache", "owner/repo")
    pair = load_pair("owner/repo/tiny.gguf", "owner/repo/tiny.gguf", **offline)
    assert_completes_as(pair, read_gguf(gguf_file))


def test_a_gguf_file_on_the_command_line(gguf_file):
    names = ["--target", str(gguf_file), "--draft", str(gguf_file), "--device", DEVICE]
    result = CliRunner().invoke(app, ["generate", *names, "--raw", "--max-new-tokens", "12", TEXT])
    tokenizer = read_gguf(gguf_file, AutoTokenizer)
    expected = tokenizer.decode(
        generate_ids(read_gguf(gguf_file), tokenizer), skip_special_tokens=True
    )
    assert expected and (result.exit_code, result.stdout.strip()) == (0, expected.strip())


def test_a_gguf_file_that_is_missing_or_broken(gguf_file):
    with pytest.raises(OSError, match=r"other\.gguf': No such file"):
        load_pair(gguf_file.with_name("other.gguf"))
    gguf_file.write_text("Not a model, though it has a model's name.")
    with pytest.raises(OSError, match=r"tiny\.gguf': .*GGUF"):
        load_pair(gguf_file)


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def write_shards(directory, **options):
    """Split 21 tensors. Without the last shard's `output.weight`, embeddings would be tied."""
    directory.mkdir(parents=True)
    write_gguf(
        make_model(**PACKABLE_SIZES), directory / "tiny.gguf", split_max_tensors=8, **options
    )
    return sorted(directory.iterdir())


def assert_same_weights(model, path):
    expected = read_gguf(path).state_dict()
    torch.testing.assert_close(model.cpu().state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("shard_index", "options"),
    [(0, {}), (2, {}), (0, {"small_first_shard": True}), (0, {"is_padded": True})],
    ids=["first", "last", "first without tensors", "padded"],
)
def test_any_shard_loads_all(shard_index, options, gguf_file, tmp_path, temporary_directory):
    loader = ModelLoader(write_shards(tmp_path / "split", **options)[shard_index])
    assert_same_weights(loader.load_model(), gguf_file)
    assert loader.load_tokenizer().get_vocab() == read_gguf(gguf_file, AutoTokenizer).get_vocab()
    assert list(temporary_directory.iterdir()) == []


def test_shards_on_the_hub(gguf_file, tmp_path):
    write_shards(tmp_path / "repository" / "Q8_0")
    offline = add_to_hub_cache(tmp_path / "repository", tmp_path / "cache", "owner/repo")
    name = "owner/repo/Q8_0/tiny-00001-of-00003.gguf"
    assert_completes_as(load_pair(name, **offline), read_gguf(gguf_file))
    next((tmp_path / "cache").rglob("tiny-00002-*")).unlink()
    with pytest.raises(OSError, match=r"Can't download Q8_0/tiny-00002-of-00003\.gguf"):
        load_pair(name, **offline)


def test_a_shard_that_is_truncated_missing_or_renamed(tmp_path):
    first, second, _ = write_shards(tmp_path / "split")
    second.write_bytes(second.read_bytes()[:-1000])
    with pytest.raises(OSError, match=r"tiny-00002-of-00003\.gguf is truncated"):
        load_pair(first)
    second.unlink()
    with pytest.raises(OSError, match=r"shard tiny-00002-of-00003\.gguf is missing"):
        load_pair(first)
    with pytest.raises(OSError, match=r"renamed\.gguf is shard 1 of 3"):
        load_pair(first.rename(first.with_name("renamed.gguf")))


def test_a_full_temporary_directory(tmp_path, temporary_directory, monkeypatch):
    def fail_to_write(writer):
        raise OSError(errno.ENOSPC, "No space left on device")

    first = write_shards(tmp_path / "split")[0]
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", fail_to_write)
    with pytest.raises(OSError, match=r"No space left on device\. Set TMPDIR"):
        load_pair(first)
    assert list(temporary_directory.iterdir()) == []


def test_shapes_padded_to_four_dimensions(gguf_file, tmp_path):
    write_gguf(make_model(**PACKABLE_SIZES), path := tmp_path / "padded.gguf", is_padded=True)
    assert gguf.GGUFReader(path).tensors[1].shape.tolist() == [256, 256, 1, 1]
    assert_same_weights(ModelLoader(path).load_model(), gguf_file)


def test_an_ordinary_file_is_not_copied(gguf_file, monkeypatch):
    monkeypatch.delattr(gguf, "GGUFWriter")
    assert ModelLoader(gguf_file).load_model().generation_config.eos_token_id == EOS_ID


def test_a_missing_or_misshapen_tensor_is_rejected(tmp_path):
    model = make_model(**PACKABLE_SIZES)
    down_proj = model.model.layers[1].mlp.down_proj
    down_proj.weight.data = down_proj.weight.data[:1]
    write_gguf(model, tmp_path / "misshapen.gguf")
    with pytest.raises(OSError, match=r"down_proj\.weight is \[1, 256\] instead of \[256, 256\]"):
        load_pair(tmp_path / "misshapen.gguf")
    del down_proj.weight
    write_gguf(model, tmp_path / "incomplete.gguf")
    with pytest.raises(OSError, match=r"checkpoint: model\.layers\.1\.mlp\.down_proj\.weight"):
        load_pair(tmp_path / "incomplete.gguf")


@pytest.mark.parametrize("key", ["eot_token_id", "eom_token_id"])
def test_generation_stops_at_the_end_of_a_turn_or_message(key, gguf_file, tmp_path):
    token_ids = generate_ids(read_gguf(gguf_file), read_gguf(gguf_file, AutoTokenizer))
    end_id, path = token_ids[3], tmp_path / "chat.gguf"
    write_gguf(make_model(**PACKABLE_SIZES), path, token_ids={key: end_id})
    completion = load_pair(path).complete(TEXT, max_new_tokens=12)
    assert completion.token_ids == token_ids[: token_ids.index(end_id) + 1]
    assert completion.finish_reason == "eos"


@pytest.mark.parametrize(
    ("first_tokens", "expected"),
    [
        (["<end_of_turn>"], [EOS_ID, 0]),
        (["<|end|>"], [EOS_ID, 0]),
        (["<|end|>", "<|return|>"], EOS_ID),
    ],
    ids=["Gemma", "Phi-3", "gpt-oss"],
)
def test_end_tokens_that_the_metadata_omits(first_tokens, expected, tmp_path):
    write_gguf(make_model(**PACKABLE_SIZES), tmp_path / "chat.gguf", first_tokens=first_tokens)
    assert (
        ModelLoader(tmp_path / "chat.gguf").load_model().generation_config.eos_token_id == expected
    )


def test_without_the_gguf_package(gguf_file, monkeypatch):
    hide_package(monkeypatch, "gguf")
    with pytest.raises(OSError, match=r"install.*gguf"):
        load_pair(gguf_file)
