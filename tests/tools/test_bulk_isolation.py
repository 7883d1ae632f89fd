"""Errors while decoding, batching, and the work that a bulk run does for each line."""

from unittest.mock import patch

import pytest
import torch

import usd
from tests.model_factories import GPT2, load_tokenizer, make_tiny_model
from tests.tools.test_bulk import read_rows
from usd.api.input_processor import InputProcessor
from usd.tools.bulk import generate_file
from usd.tools.check import check
from usd.tools.rank import rank
from usd.worker import worker_cache
from usd.worker.hf_cache_model_runner import HFCacheModelRunner

NAN_TOKEN = 63
PROMPTS = [[2, 3], [4, 5, 6], [7, NAN_TOKEN], [8], [9, 10]]
OPTIONS = {"max_new_tokens": 4, "suppress_tokens": [NAN_TOKEN]}


def make_pair(family):
    return usd.Pair(make_tiny_model(family, vocabulary=80), load_tokenizer(GPT2))


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_decoding_error_fails_only_its_row(tmp_path, family):
    pair, path = make_pair(family), tmp_path / "out.jsonl"
    pair.prepare()
    embedding = pair.get_workers()[0].model.get_input_embeddings()
    lines = [*PROMPTS, {"prompt": [2, 3], "temperature": 1e-40}]
    expected = [pair.complete(prompt, **OPTIONS).token_ids for prompt in PROMPTS]
    pair.clear_cache()
    with pair.pin_models():  # Self-tests of the modified model would hit the NaN.
        embedding.weight.data[NAN_TOKEN] = torch.nan
        for written_count in (6, 2):
            summary = generate_file(pair, lines, path, **OPTIONS)
            assert (summary.written, summary.failed) == (written_count, 2)
            actual = read_rows(path)
            token_ids = [row.get("token_ids") for row in actual]
            assert token_ids == [*expected[:2], None, *expected[3:], None]
            assert all("NaN" in actual[index]["error"] for index in (2, 5))


def test_an_error_in_a_static_batch_fails_only_its_row_and_is_retried(tmp_path):
    pair, path = make_pair("bloom"), tmp_path / "out.jsonl"
    execute_model = HFCacheModelRunner.execute_model
    expected = [pair.complete(prompt, **OPTIONS).token_ids for prompt in PROMPTS]

    def execute_or_raise(runner, sequences, trees):
        if any(NAN_TOKEN in ids and len(ids) > 3 for ids in sequences.values()):
            raise torch.OutOfMemoryError("mock")
        return execute_model(runner, sequences, trees)

    with patch.object(HFCacheModelRunner, "execute_model", execute_or_raise):
        generate_file(pair, PROMPTS, path, method="plain", **OPTIONS)
    actual = [row.get("token_ids") or row["error"] for row in read_rows(path)]
    assert actual == [*expected[:2], "OutOfMemoryError: mock", *expected[3:]]
    assert generate_file(pair, PROMPTS, path, **OPTIONS).written == 1
    assert [row["token_ids"] for row in read_rows(path)] == expected


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_lines_and_choices_share_engine_steps(tmp_path, family):
    pair = make_pair(family)
    lines = [{"url": "/v1/completions", "body": {"prompt": [2, i], "n": 2}} for i in (3, 4, 5)]
    pair.complete_many([[1], [1, 2]], max_new_tokens=1)  # This runs the self-tests.
    with patch("usd.engine.engine.run_step", wraps=usd.engine.step.run_step) as run_step:
        summary = generate_file(pair, lines, tmp_path / "out", method="plain", max_new_tokens=4)
    assert (summary.failed, run_step.call_count) == (0, 4)


def test_a_run_fingerprints_once_and_prepares_each_line_once(tmp_path):
    pair, lines = make_pair("llama"), [*PROMPTS, {"prompt": [2, 3], "n": 3}]
    pair.prepare()
    with (
        patch.object(
            worker_cache, "compute_fingerprint", wraps=worker_cache.compute_fingerprint
        ) as fingerprint,
        patch.object(
            InputProcessor,
            "_call_generate",
            autospec=True,
            side_effect=InputProcessor._call_generate,
        ) as prepare_prompt,
    ):
        summary = generate_file(pair, lines, tmp_path / "out", batch_size=2, max_new_tokens=2)
    assert (summary.written, summary.failed, fingerprint.call_count) == (6, 0, 1)
    assert prepare_prompt.call_count == len(lines) + 1  # One more validates the run's options.


@pytest.mark.parametrize(
    "tool", [check, lambda pair, *args, **kwargs: rank(pair, [], *args, **kwargs)]
)
def test_check_and_rank_fingerprint_once(tool):
    pair = make_pair("llama")
    pair.prepare()
    with patch.object(
        worker_cache, "compute_fingerprint", wraps=worker_cache.compute_fingerprint
    ) as fingerprint:
        tool(pair, PROMPTS[:2], max_new_tokens=2)
    assert fingerprint.call_count == 1
