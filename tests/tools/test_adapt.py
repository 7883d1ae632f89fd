import itertools
import json
import random
import re

import pytest
import torch
from safetensors.torch import load_file

import usd
from tests import model_factories
from tests.test_scaling_out import run_torchrun
from usd.api.loading.loader import ModelLoader
from usd.spec_decode.draft_model.runner import PagedDraftRunner
from usd.tools.adapt import adapt, run, teacher_data, trainer
from usd.tools.adapt.dataset_split import DatasetSplit
from usd.tools.adapt.output_directory import OutputDirectory
from usd.tools.adapt.teacher_data import PromptSample
from usd.tools.adapt.training_examples import ExampleBuilder

pytestmark = pytest.mark.skipif(
    model_factories.DEVICE != "cpu", reason="accelerate keeps its first device"
)
PROMPTS = ["".join(random.Random(n).choices("abcdefgh", k=5)) for n in range(30)]
OPTIONS = {"max_new_tokens": 12, "temperature": 0}


def make_letter_pair():
    """The two tokenizers assign different ids to the same letters."""
    model = model_factories.make_tiny_model(vocabulary=8, num_hidden_layers=1)
    drafter = model_factories.make_tiny_model("gpt2", 1, 8, n_layer=1)
    return usd.Pair(
        model,
        model_factories.make_byte_tokenizer("abcdefgh"),
        drafter,
        model_factories.make_byte_tokenizer("hgfedcba"),
    )


@pytest.fixture(autouse=True)
def speed_up_training(monkeypatch):
    """Tiny random models need a higher learning rate and more epochs."""
    monkeypatch.setattr(trainer, "LEARNING_RATE", 2e-2)
    monkeypatch.setattr(run, "EPOCHS", 8)


def clone_weights(model):
    return {name: weight.clone() for name, weight in model.state_dict().items()}


def assert_weights_equal(actual, expected):
    assert actual and all(torch.equal(weight, expected[name]) for name, weight in actual.items())


@pytest.mark.slow
def test_adaptation_improves_the_drafter_and_changes_no_output_or_model(tmp_path):
    pair = make_letter_pair()
    before = clone_weights(pair.model), clone_weights(pair.draft_model)
    result = adapt(pair, PROMPTS, tmp_path, **OPTIONS)
    assert result.gained and result.after.tokens_per_pass > 1.1 * result.before.tokens_per_pass
    assert (result.kept_back, result.answers, result.answer_tokens) == (3, 27, 27 * 12)
    assert_weights_equal(before[0], clone_weights(pair.model))
    assert_weights_equal(before[1], clone_weights(pair.draft_model))
    loader = ModelLoader(tmp_path)
    adapted = usd.Pair(pair.model, pair.tokenizer, loader.load_model(), loader.load_tokenizer())
    prompts, options = (
        [prompt[::-1] for prompt in PROMPTS],
        OPTIONS | {"temperature": 0.3, "seed": 1},
    )
    old = pair.complete_many(prompts, **options, batch_size=2)
    new = adapted.complete_many(prompts, **options, batch_size=2)
    assert [output.text for output in old] == [output.text for output in new]
    assert sum(output.stats.passes for output in new) < sum(output.stats.passes for output in old)
    manifest = json.loads((tmp_path / "usd-adapt.json").read_text())
    assert (
        manifest["format"] == 1 and manifest["target"]["weights"] != manifest["drafter"]["weights"]
    )


def test_a_worse_drafter_is_not_saved(tmp_path, monkeypatch):
    def randomize_weights(self, *_):
        for weight in self.weights.values():
            weight.data.normal_()

    monkeypatch.setattr(trainer.Trainer, "step", randomize_weights)
    pair = make_letter_pair()
    pair = usd.Pair(
        pair.model, pair.tokenizer, model_factories.make_perturbed_copy(pair.model, 0.01)
    )
    result = adapt(pair, PROMPTS[:12], tmp_path, **OPTIONS)
    assert not result.gained and result.after == result.before
    assert_weights_equal(load_file(tmp_path / "model.safetensors"), clone_weights(pair.draft_model))


@pytest.mark.parametrize(
    "interrupted", [(teacher_data, "_convert_completion"), (trainer.Trainer, "step")], ids=str
)
def test_an_interrupted_run_resumes_from_saved_state(tmp_path, monkeypatch, interrupted):
    monkeypatch.setattr(run, "CHECKPOINT_INTERVAL_SECONDS", 0)
    pair, calls, original = make_letter_pair(), [], getattr(*interrupted)

    def count_and_interrupt(*args):
        calls.append(None)
        if len(calls) == 9:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(*interrupted, count_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        adapt(pair, PROMPTS[:13], tmp_path, **OPTIONS)
    result = adapt(pair, PROMPTS[:13], tmp_path, **OPTIONS)
    expected_count = 13 if interrupted[0] is teacher_data else 11 * 8 // run.BATCH_SIZE_PER_RANK
    assert result.answers == 11 and len(calls) == expected_count + 1
    assert (
        adapt(pair, PROMPTS[:13], tmp_path, **OPTIONS) == result
        and len(calls) == expected_count + 1
    )


@pytest.mark.parametrize(
    ("owner", "method_name", "failing_call"),
    [
        (OutputDirectory, "update_manifest", 1),
        (OutputDirectory, "update_manifest", 3),
        (OutputDirectory, "add_output", 4),
        (OutputDirectory, "save_checkpoint", 2),
        (OutputDirectory, "save_model", 1),
        (type(model_factories.make_byte_tokenizer("a")), "_save_pretrained", 1),
    ],
    ids=["first manifest", "manifest", "teacher output", "checkpoint", "model", "tokenizer"],
)
def test_a_failed_write_is_an_os_error_and_the_run_resumes(
    owner, method_name, failing_call, tmp_path, monkeypatch
):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(run, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(run, "EPOCHS", 3)
    method, call_counter, saved_files = getattr(owner, method_name), itertools.count(1), {}

    def read_files():
        paths = (path for path in tmp_path.rglob("*") if "staging" not in path.parts)
        return {path: path.read_bytes() for path in paths if path.is_file()}

    def write_with_size_limit(*args, **kwargs):
        """Each library then raises its own error, as on a full disk."""
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if next(call_counter) == failing_call:
            saved_files.update(read_files())
            resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
        try:
            return method(*args, **kwargs)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(owner, method_name, write_with_size_limit)
    pair = make_letter_pair()
    with pytest.raises(OSError, match=f"^Can't write to {re.escape(str(tmp_path))}: .*resumes"):
        adapt(pair, PROMPTS[:6], tmp_path, **OPTIONS)
    assert read_files() == saved_files and not (tmp_path / "work" / "staging").exists()
    result = adapt(pair, PROMPTS[:6], tmp_path, **OPTIONS)
    assert (result.answers, result.answer_tokens) == (5, 5 * 12)
    assert ModelLoader(tmp_path).load_model().config.model_type == "gpt2"


def test_an_unrelated_directory_or_run_config_is_rejected(tmp_path):
    pair = make_letter_pair()
    (tmp_path / "config.json").write_text("mine")
    for output in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(ValueError, match="not empty and has no valid usd-adapt"):
            adapt(pair, PROMPTS, output, **OPTIONS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    adapt(pair, PROMPTS[:2], tmp_path / "new", **OPTIONS)
    with pytest.raises(ValueError, match="differs in its prompts"):
        adapt(pair, PROMPTS[:3], tmp_path / "new", **OPTIONS)
    pair.model.lm_head.weight.data[0] += 1
    with pytest.raises(ValueError, match="differs in its target"):
        adapt(pair, PROMPTS[:2], tmp_path / "new", **OPTIONS)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", "a"], {}, "two different"),
        (["a", "b" * 9000], {}, "Prompt 2"),
        (["a", "b"], {"minutes": 0}, "minutes"),
        (["a", "b"], {"temperature": -1}, "temperature"),
    ],
)
def test_invalid_input_creates_no_directory(tmp_path, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        adapt(make_letter_pair(), prompts, tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_the_validation_set_is_excluded_from_training():
    response = {"role": "assistant", "content": "x"}
    chats = [[{"role": "user", "content": prompt}, response] for prompt in PROMPTS]
    split = DatasetSplit([*chats, *(chat[:1] for chat in chats)], do_sample=True)
    training_set = list(split.iterate_training_set())
    validation_prompts = [sample.prompt for sample in split.validation_set]
    assert not any(sample.prompt in validation_prompts for sample in training_set)
    assert [sample.response for sample in training_set].count("x") == 27
    assert len(training_set) == 27 * 9


def get_teacher_output(pair, prompt, response=None, **options):
    samples = iter([PromptSample(0, prompt, response)])
    return next(teacher_data.generate_teacher_outputs(pair, samples, options, lambda: False))


def test_a_given_response_gets_the_same_labels_as_a_generated_one(monkeypatch):
    monkeypatch.setattr(teacher_data, "PREFILL_CHUNK_SIZE", 5)
    pair = make_letter_pair()
    generated = get_teacher_output(pair, "abc", **OPTIONS)
    monkeypatch.setattr(pair, "submit", None)
    scored = get_teacher_output(
        pair, "abc", "".join("abcdefgh"[i] for i in generated.ids), **OPTIONS
    )
    assert scored.ids == generated.ids and (scored.top_ids == generated.top_ids).all()
    assert scored.top_logprobs == pytest.approx(generated.top_logprobs, abs=1e-4)


def test_an_example_has_the_drafters_inference_input_and_labels_in_draft_ids(monkeypatch):
    pair = model_factories.make_tiny_pair(eos_token_id=2)
    chat = [{"role": "user", "content": "When?"}]
    output = get_teacher_output(pair, chat, "In 1999, unbelievably.")
    output.top_ids[:, 0], output.top_logprobs[:] = output.ids, -torch.inf
    output.top_ids[:, 1] = pair.tokenizer.encode(" cat")
    output.top_logprobs[:, :2] = torch.tensor([0.6, 0.2]).log()
    example = ExampleBuilder(pair, {}).build_example(chat, output)
    assert (
        pair.draft_tokenizer.decode(example.labels[:, 0]) == "In 1999, unbelievably.<|endoftext|>"
    )
    assert set(example.labels[:, 1]) == set(pair.draft_tokenizer.encode(" cat"))
    assert example.weights[:, :2].flatten() == pytest.approx([0.75, 0.25] * len(example.labels))

    draft_inputs, run_drafter, ids = [], PagedDraftRunner.run, iter([*output.ids[:-1], 9, 9])
    monkeypatch.setattr(
        PagedDraftRunner, "run", lambda *args: draft_inputs.extend(args[2]) or run_drafter(*args)
    )
    forced = {"prefix_allowed_tokens_fn": lambda *_: [next(ids)], "num_assistant_tokens": 1}
    pair.complete(chat, max_new_tokens=len(output.ids) + 1, **forced)
    assert draft_inputs[-1] in (example.ids, example.ids[:-1])


@pytest.mark.slow
def test_the_command_runs_on_two_ranks(checkpoint_directories, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:6]))
    arguments = [
        "--target",
        checkpoint_directories["target"],
        "--draft",
        checkpoint_directories["random"],
        "--prompts",
        file,
    ]
    arguments += ["--output", tmp_path / "out", "--max-new-tokens", 6, "--temperature", 0]
    process = run_torchrun("-m", "usd", "adapt", *arguments)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("5 responses of 30 tokens") == 1
    assert (
        usd.load(checkpoint_directories["target"], tmp_path / "out")
        .complete("Hi", max_new_tokens=3)
        .token_ids
    )
