import gc
import os

import pytest
import torch

import usd.engine.step
from tests.model_factories import (
    GPT2,
    SMOL,
    load_real_model,
    load_tokenizer,
    make_perturbed_copy,
    make_tiny_model_for,
)
from usd.worker.profiling.latency_profile import LatencyProfile
from usd.worker.profiling.profiler import LatencyProfiler

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)  # The tests run in several processes, which share the cores.

TARGET_PROFILE = LatencyProfile((1, 64), (1.0, 2.0))
DRAFTER_PROFILE = LatencyProfile((1, 64), (0.01, 0.02))


def pytest_collection_finish():
    """Exclude imported objects from garbage collection, which otherwise dominates the run time."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_unconfigure():
    """Unfreeze the objects, which Triton would otherwise report as leaks."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def fake_latency_profiles(request, monkeypatch, tmp_path_factory):
    """Give the drafter a low latency, so that tiny models speculate and runs are deterministic."""
    monkeypatch.setenv("USD_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "costs"))
    if not request.node.get_closest_marker("measured_costs"):
        set_latency_profiles(monkeypatch, TARGET_PROFILE, DRAFTER_PROFILE)


def set_latency_profiles(monkeypatch, target, drafter):
    profiles = {"target": target, "drafter": drafter}
    monkeypatch.setattr(LatencyProfiler, "get_profile", lambda self, *_, **__: profiles[self.role])


@pytest.fixture(params=["gpt2 drafts", "SmolLM2 drafts"])
def real_models(request):
    """Return a target, its tokenizer, a drafter and its tokenizer."""
    target, drafter = (SMOL, GPT2) if request.param == "gpt2 drafts" else (GPT2, SMOL)
    return (
        load_real_model(target),
        load_tokenizer(target),
        load_real_model(drafter),
        load_tokenizer(drafter),
    )


@pytest.fixture
def steps(monkeypatch):
    """Return a list that collects every nonempty `StepOutput`, from any entry point."""
    recorded_steps, verify_trees = [], usd.engine.step.verify_trees

    def verify_and_record(*args, **kwargs):
        outputs = verify_trees(*args, **kwargs)
        recorded_steps.extend(output for output in outputs if output.tokens)
        return outputs

    monkeypatch.setattr(usd.engine.step, "verify_trees", verify_and_record)
    return recorded_steps


@pytest.fixture(scope="session")
def checkpoint_directories(tmp_path_factory):
    """Return the directories of a tiny target with a chat template, and of two drafters for it."""
    root = tmp_path_factory.mktemp("models")
    target_tokenizer, draft_tokenizer = load_tokenizer(SMOL), load_tokenizer(GPT2)
    target = make_tiny_model_for(target_tokenizer)
    checkpoints = {
        "target": (target, target_tokenizer),
        "good": (make_perturbed_copy(target, 0.01), target_tokenizer),
        "random": (make_tiny_model_for(draft_tokenizer, seed=1), draft_tokenizer),
    }
    for name, (model, tokenizer) in checkpoints.items():
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return {name: str(root / name) for name in checkpoints}
