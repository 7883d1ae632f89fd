"""Tests that need a real GPU. The other GPU tests are in `tests/simulated`."""

import pytest
import torch

import usd
from tests.model_factories import DEVICE, make_batch, make_perturbed_copy, make_tiny_model
from tests.worker.workers import get_target_worker
from usd.layers.rms_norm import FusedRMSNorm

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs USD_TEST_DEVICE=cuda")
SAMPLING = {"do_sample": True, "temperature": 0.8, "repetition_penalty": 1.3, "seed": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.filterwarnings("error:.*runs without")
def test_every_fast_path_passes_its_self_test(dtype):
    model = make_tiny_model().to(dtype)
    usd.generate(
        model, **make_batch([5, 9, 33]), assistant_model=make_perturbed_copy(model), **SAMPLING
    )
    worker = get_target_worker(model)
    worker.runners.capture_graphs()
    assert worker.capabilities.packed_forward.backend == "triton"
    assert len(worker.runners.cuda_graphs.capture_sizes) == 15
    assert isinstance(worker.model.model.norm, FusedRMSNorm)


def test_engine_step_has_at_most_two_host_syncs(steps):
    model = make_tiny_model()
    options = (
        make_batch([5, 9, 33, 7, 5, 9, 21])
        | SAMPLING
        | {"assistant_model": make_perturbed_copy(model)}
    )

    def count_syncs_and_steps(length):
        usd.generate(model, **options, max_new_tokens=length)  # Captures the graphs.
        steps.clear()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as sync_warnings:
                usd.generate(model, **options, max_new_tokens=length)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return torch.tensor([len(sync_warnings), len(steps)])

    sync_count, step_count = count_syncs_and_steps(100) - count_syncs_and_steps(20)
    assert sync_count <= 2 * step_count
