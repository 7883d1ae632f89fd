"""These tests run in a process of their own, as `pytest tests/simulated`."""

import threading

import pytest
import torch
from transformers import PreTrainedModel

from tests.simulated import cuda, device
from usd.core import platform, self_test
from usd.kernels.triton import availability
from usd.worker.graphs import cuda_graph_runner

# CUDA with Triton's kernels in its slow interpreter; CUDA without Triton; and a non-CUDA GPU.
GPU_TYPES = [pytest.param("triton", marks=pytest.mark.slow), "cuda", "apple"]


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("kinds")
        metafunc.parametrize("gpu", marker.args if marker else GPU_TYPES, indirect=True)


@pytest.fixture
def gpu(request, monkeypatch):
    """Configure the simulated device as one of `GPU_TYPES`, and return that type."""
    gpu_type = request.param
    monkeypatch.setattr(device.State, "is_apple", gpu_type == "apple")
    monkeypatch.setattr(platform, "CUDA_DEVICE_TYPES", {"sim"} if gpu_type != "apple" else set())
    monkeypatch.setattr(availability, "is_installed", lambda: gpu_type == "triton")
    monkeypatch.setattr(
        torch._C, "_cuda_clearCublasWorkspaces", cuda.clear_workspaces, raising=False
    )
    # The hub has kernels for real devices only, and raises for any other device type.
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda *_, **__: None)
    for counter in ("capture_count", "replay_count", "failed_capture_count"):
        monkeypatch.setattr(cuda.State, counter, 0)
    if gpu_type == "triton":
        _patch_triton_launch(monkeypatch)
        monkeypatch.setattr(cuda_graph_runner, "CAPTURE_SIZES", cuda_graph_runner.CAPTURE_SIZES[:5])
    return gpu_type


@pytest.fixture
def unvalidated_kernels(monkeypatch):
    """Start without any kernel's self-test result, and discard this test's results after it."""
    monkeypatch.setattr(self_test, "_kernel_results", {})


def _patch_triton_launch(monkeypatch):
    """Make Triton's interpreter accept only simulated tensors, and record launches in graphs."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    from usd.kernels.triton import attention

    patch_language, patches = interpreter._patch_lang, {}
    interpret, lock = interpreter.InterpretedFunction.run, threading.Lock()

    def patch_language_once(function):
        """The interpreter spends most of its time on patching the language again for each call."""
        if function.__module__ not in patches:
            patches[function.__module__] = patch_language(function)
        return patches[function.__module__]

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    monkeypatch.setattr(attention, "SPLITS", interpreter.tl.constexpr(2))

    def launch_kernel(kernel, *args, **options):
        if any(type(argument) is torch.Tensor for argument in args):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        host_args = device.unwrap_tensors(args)

        @torch.inference_mode()
        def run_kernel():
            with lock:
                patches.clear()
                interpret(kernel, *host_args, **options)

        run_kernel()
        cuda.record_kernel(run_kernel)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch_kernel)
