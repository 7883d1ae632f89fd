"""Tensor and data parallelism over two processes on loopback, and weight offloading."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import usd
from tests import two_ranks
from tests.model_factories import DEVICE, SMOL, load_tokenizer, make_tiny_model_for
from usd.layers.linear import PackedLinear
from usd.tools.bulk import generate_file
from usd.tools.model_digest import digest_model
from usd.tools.prompts import read_lines

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="runs on CPU ranks")


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def run_torchrun(*words):
    return subprocess.run(
        [*TORCHRUN, *map(str, words)],
        env=os.environ | ENVIRONMENT,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=200,
    )


@pytest.mark.slow
def test_two_ranks_match_one_rank_and_fail_if_one_is_killed(checkpoint_directories, tmp_path):
    target, draft = checkpoint_directories["target"], checkpoint_directories["good"]
    process = run_torchrun("-m", "tests.two_ranks", target, draft, tmp_path)
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert results[0] == results[1]
    assert results[0]["seeded"] == two_ranks.generate_seeded(usd.load(target))
    single_rank_pair = usd.load(target, draft)
    assert results[0]["by_rejection"] == two_ranks.generate_by_rejection(single_rank_pair)
    assert results[0]["ragged"] == results[0]["seeded"][1]
    assert results[0]["accepted"] > 0
    assert process.returncode != 0 and not (tmp_path / "survived").exists()


@pytest.mark.slow
def test_only_rank_zero_prints(checkpoint_directories):
    target, draft = checkpoint_directories["target"], checkpoint_directories["random"]
    arguments = ["--target", target, "--draft", draft, "--max-new-tokens", 6]
    process = run_torchrun("-m", "usd", "generate", *arguments, "--raw", "Hi")
    assert process.stdout == usd.load(target).complete("Hi", max_new_tokens=6).text + "\n"
    assert process.stderr.count("tokens per target pass") == 1
    assert process.returncode == 0, process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_gloo_threads_end_before_interpreter_shutdown(tmp_path):
    script = tmp_path / "threads.py"
    script.write_text(
        "import atexit, os, pathlib\n"
        "from usd.core.process_group import ProcessGroup\n"
        "def report():\n"
        "    names = [f.read_text() for f in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "    os.write(1, b'running ' if 'gloo' in str(names) else b'ended ')\n"
        "atexit.register(report)\n"
        "group = ProcessGroup.init_world()\n"
        "group.all_gather(1)\n"
        "report()\n"
    )
    process = run_torchrun(script)
    assert sorted(process.stdout.split()) == ["ended", "ended", "running", "running"], (
        process.stderr
    )


@pytest.mark.parametrize(
    "shard_flags", [["--shard-prompts"], pytest.param([], marks=pytest.mark.slow)], ids=str
)
@pytest.mark.slow
def test_two_ranks_write_the_same_rows_as_one(checkpoint_directories, tmp_path, shard_flags):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("".join(f"Prompt {index}\n" for index in range(5)))
    target = checkpoint_directories["target"]
    arguments = ["--target", target, "--prompts", prompts, "--output", tmp_path / "two"]
    arguments += ["--max-new-tokens", 5, "--temperature", 1, "--seed", 3, "--batch-size", 2]
    process = run_torchrun("-m", "usd", "generate", *arguments, *shard_flags)
    assert process.returncode == 0, process.stderr
    options = {"max_new_tokens": 5, "temperature": 1.0, "seed": 3}
    generate_file(usd.load(target), read_lines(prompts), tmp_path / "one", **options)
    expected, actual = ((tmp_path / name).read_text().splitlines() for name in ("one", "two"))
    assert sorted(actual) == sorted(expected)


def test_offloaded_target_stays_on_disk(tmp_path, steps):
    tokenizer = load_tokenizer(SMOL)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    make_tiny_model_for(tokenizer, **sizes).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    options = {"max_new_tokens": 12, "temperature": 1, "seed": 1}
    in_memory_pair = usd.load(tmp_path)
    expected = in_memory_pair.complete("Hi", **options).token_ids
    pair = usd.load(
        tmp_path, tmp_path, max_memory={"cpu": "52MB"}, offload_folder=tmp_path / "offload"
    )
    assert pair.complete("Hi", num_assistant_tokens=3, **options).token_ids == expected
    assert any(len(step.tree) > step.tree.depth and step.accepted for step in steps)
    assert digest_model(pair.model, tokenizer) == digest_model(in_memory_pair.model, tokenizer)
    last_layer = pair.get_workers()[0].model.model.layers[-1]
    assert last_layer.mlp.up_proj.weight.is_meta
    assert not any(isinstance(module, PackedLinear) for module in last_layer.modules())
