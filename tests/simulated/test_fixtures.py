"""The simulated device and the CUDA mock detect the errors that they model."""

import pytest
import torch

from tests.simulated import cuda
from tests.simulated.device import DEVICE, State
from usd.models import hf_compat
from usd.worker.graphs.cuda_graph_capture import capture_cuda_graph

pytestmark = [pytest.mark.kinds("cuda"), pytest.mark.usefixtures("gpu")]


def test_device_rejects_host_tensors():
    on_device = torch.arange(3, device=DEVICE)
    assert (on_device + torch.tensor(1)).tolist() == [1, 2, 3]
    for mix_devices in (lambda: on_device + torch.arange(3), lambda: torch.arange(3)[on_device]):
        with pytest.raises(RuntimeError, match="same device"):
            mix_devices()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("operation", "expected_sync_count"),
    [
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: int(x[0]), 1),
        (lambda x: bool(x[0]), 1),
        (lambda x: x[[0, 1]], 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: torch.tensor([1], device=DEVICE), 1),
        (lambda x: torch.arange(3).to(DEVICE), 1),
        (lambda x: torch.arange(3).to(DEVICE, non_blocking=True), 0),
        (lambda x: x[x].float().softmax(0), 0),
    ],
)
def test_device_counts_host_syncs(operation, expected_sync_count, inference):
    on_device, initial_count = torch.arange(3, device=DEVICE), State.sync_count
    with torch.inference_mode(inference):
        operation(on_device)
    assert State.sync_count - initial_count == expected_sync_count


def test_graph_keeps_python_values_from_capture_time():
    inputs, output = torch.ones(2, device=DEVICE), torch.zeros(2, device=DEVICE)
    factors = [2]
    graph = capture_cuda_graph(lambda: output.copy_(inputs * factors[0]), DEVICE, None)
    inputs.fill_(5)
    factors[0] = 3
    graph.replay()
    assert output.tolist() == [10, 10]


@pytest.mark.parametrize("cleared", [False, True])
def test_workspace_is_freed_unless_cleared_around_captures(cleared, monkeypatch):
    if not cleared:
        monkeypatch.setattr(hf_compat, "clear_cublas_workspaces", lambda: None)
    cuda.clear_workspaces()
    matrix, output = torch.ones(2, 2, device=DEVICE), torch.zeros(2, 2, device=DEVICE)
    graphs = [
        capture_cuda_graph(lambda: output.copy_(matrix @ matrix), DEVICE, None) for _ in range(2)
    ]
    matrix.fill_(2)
    graphs.pop()
    if cleared:
        graphs[0].replay()
        assert output.tolist() == [[8, 8], [8, 8]]
    else:
        with pytest.raises(RuntimeError, match="illegal memory access"):
            graphs[0].replay()


def test_host_sync_and_nested_capture_raise_during_capture():
    on_device, side_stream = torch.ones(1, device=DEVICE), cuda.Stream()
    with cuda.capture_graph(cuda.Graph(), None, side_stream, "thread_local"):
        with pytest.raises(RuntimeError, match="not permitted"):
            on_device.item()
        with pytest.raises(RuntimeError, match="another"):
            cuda.capture_graph(cuda.Graph(), None, side_stream, "thread_local").__enter__()
