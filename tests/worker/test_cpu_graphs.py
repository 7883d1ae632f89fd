"""CPU graph replays against eager forward passes, bitwise."""

import pytest
import torch

import usd
from tests.model_factories import DEVICE, make_batch, make_perturbed_copy, make_tiny_model
from tests.worker.workers import get_packed_forward
from usd.worker.graphs import cpu_graph, cpu_graph_runner

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="CPU graphs need a CPU")
OPTIONS = make_batch([5, 9, 33, 7], [8, 2]) | {"max_new_tokens": 40}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def get_graphs(model):
    graph_runner = get_packed_forward(model).cpu_graphs
    return graph_runner.graphs if graph_runner else {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "phi", "mistral", "gemma3_text"])
def test_replay_is_bitwise_equal(family, dtype, monkeypatch):
    def generate_logits():
        model = make_tiny_model(family).to(dtype)
        draft_options = {"assistant_model": make_perturbed_copy(model), "num_assistant_tokens": 2}
        output = usd.generate(model, **OPTIONS, **LOGITS, **draft_options)
        return torch.stack(output.logits), bool(get_graphs(model))

    logits, has_graphs = generate_logits()
    monkeypatch.setattr(cpu_graph_runner, "MAX_TOKENS", 0)
    eager_logits, eager_has_graphs = generate_logits()
    assert has_graphs and not eager_has_graphs and torch.equal(logits, eager_logits)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x + 1 if x[0] else x,
        lambda x: x[x > 1],
        lambda x: x + torch.rand(3),
    ],
)
def test_value_dependent_function_is_not_captured(function):
    with torch.inference_mode():
        assert cpu_graph.capture_cpu_graph(function, torch.tensor([1.0, 2.0, 3.0]))[1] is None


def test_graph_preserves_aliasing_of_views_and_inplace_operators():
    def function(x):
        doubled = x * 2
        half, incremented = doubled[:, :2], doubled + 1
        half.add_((x * 3).T.contiguous().T[:, 2:])
        return torch.cat([-incremented, doubled.double().float()]).T.reshape(-1)

    with torch.inference_mode():
        _, graph = cpu_graph.capture_cpu_graph(function, torch.ones(3, 4))
        for x in torch.randn(2, 3, 4):
            assert torch.equal(graph(x), function(x))


def test_wrong_replay_is_never_used(monkeypatch):
    model, replay = make_tiny_model(), cpu_graph.CpuGraph.__call__
    monkeypatch.setattr(cpu_graph.CpuGraph, "__call__", lambda *args: replay(*args).flip(-1))
    with pytest.warns(UserWarning, match="runs without replays"):
        assert torch.equal(usd.generate(model, **OPTIONS), model.generate(**OPTIONS))
    assert not get_graphs(model)


@pytest.mark.parametrize("change", ["global hook", "patched class"])
def test_hooks_and_patches_added_after_capture_run(change, monkeypatch, request):
    model, inputs = make_tiny_model(), make_batch([5]) | {"max_new_tokens": 30}
    usd.generate(model, **inputs, method="plain")
    assert get_graphs(model)
    mlp_class = type(model.model.layers[0].mlp)
    if change == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(
            lambda module, _, output: -output if type(module) is mlp_class else None
        )
        request.addfinalizer(hook.remove)
    else:
        monkeypatch.setattr(mlp_class, "forward", lambda self, x: -x)
    assert torch.equal(usd.generate(model, **inputs, method="plain"), model.generate(**inputs))
