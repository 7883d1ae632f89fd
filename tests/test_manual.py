"""Runs the examples and the docs' Python blocks, with small models substituted."""

import re
import runpy
import sys
import wave
from pathlib import Path

import pytest
import transformers

from tests.model_factories import DEVICE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the examples choose their own device")


@pytest.fixture(autouse=True)
def substitute_small_models(monkeypatch, checkpoint_directories):
    substitutes = {
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": checkpoint_directories["target"],
        "HuggingFaceTB/SmolLM2-135M-Instruct": checkpoint_directories["target"],
        "openai-community/gpt2": checkpoint_directories["random"],
        "openai-community/gpt2-large": checkpoint_directories["random"],
        "distilbert/distilgpt2": checkpoint_directories["random"],
        "openai/whisper-small": "openai/whisper-tiny",
    }
    for name in ("Config", "Tokenizer", "Processor", "ModelForCausalLM"):
        patch_from_pretrained(monkeypatch, getattr(transformers, f"Auto{name}"), substitutes)
    patch_from_pretrained(monkeypatch, transformers.WhisperForConditionalGeneration, substitutes)


def patch_from_pretrained(monkeypatch, cls, substitutes):
    from_pretrained = cls.from_pretrained

    def load_substitute(name, *args, **kwargs):
        return from_pretrained(substitutes.get(name, name), *args, **kwargs)

    monkeypatch.setattr(cls, "from_pretrained", load_substitute)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_example_runs(path, tmp_path, monkeypatch, capsys):
    with wave.open(str(tmp_path / "silence.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(32000))
    monkeypatch.setattr(sys, "argv", [str(path), str(tmp_path / "silence.wav")])
    runpy.run_path(str(path), run_name="__main__")
    output = capsys.readouterr().out
    assert output.strip() and "Unchanged: False" not in output


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if PYTHON_BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in PYTHON_BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
