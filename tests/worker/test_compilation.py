from functools import partial

import pytest
import torch

import usd
from tests.model_factories import make_batch, make_tiny_model
from usd.worker.layer_replacement import CompilationConfig
from usd.worker.worker_cache import get_worker


@pytest.mark.slow
def test_layers_and_shapes_share_compiled_graphs(monkeypatch, steps):
    def count_graphs(layer_count):
        compiled, runs = [], []

        def record_graph(graph, _):
            compiled.append(graph)
            return lambda *inputs: runs.append(graph) or graph(*inputs)

        torch.compiler.reset()
        monkeypatch.setattr(torch, "compile", partial(original_compile, backend=record_graph))
        model = make_tiny_model(num_hidden_layers=layer_count)
        options = make_batch([5, 9, 33, 7, 5, 9, 21]) | {"max_new_tokens": 8}
        get_worker(model, "target", CompilationConfig(compile=True))
        runs.clear()  # Those of the self-tests.
        steps.clear()
        # The drafter has no paged runner, and so isn't compiled.
        draft_options = {"assistant_model": make_tiny_model("bloom"), "num_assistant_tokens": 2}
        output = usd.generate(model, **options, **draft_options, compile=True)
        assert torch.equal(output, model.generate(**options))
        assert any(len(step.tree) > step.tree.depth for step in steps)
        assert len(runs) >= layer_count * len(steps)
        return len(compiled)

    original_compile = torch.compile
    assert 0 < count_graphs(2) == count_graphs(5)
