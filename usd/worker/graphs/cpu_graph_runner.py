"""An LRU cache of CPU graphs, which replays small forward passes by their input shapes."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from usd.models.hooks import has_global_hooks
from usd.worker.graphs.cpu_graph import CpuGraph, capture_cpu_graph

MAX_TOKENS = 48  # A larger pass is compute-bound, and its shape seldom recurs.
MAX_GRAPHS = 64
MIN_CALLS_TO_CAPTURE = 2  # With one shape, since a capture costs what about five replays save.


class CpuGraphRunner:
    """Replaces `forward(input_ids, positions, logits_indices)`, which must be idempotent."""

    def __init__(self, model_name: str) -> None:
        self._model_name, self._call_counts = model_name, Counter[tuple[int, ...]]()
        self.graphs: dict[tuple[int, ...], CpuGraph] = {}  # Least recently used first.
        self._is_validated = False
        self.disabled_reason: str | None = None

    def __call__(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self.disabled_reason or len(inputs[0]) > MAX_TOKENS or has_global_hooks():
            return forward(*inputs)
        key = (*map(len, inputs), torch.get_num_threads())
        if graph := self.graphs.pop(key, None):
            self.graphs[key] = graph
            return graph(*inputs) if self._is_validated else self._validate(graph, forward, *inputs)
        self._call_counts[key] += 1
        if self._call_counts[key] < MIN_CALLS_TO_CAPTURE:
            return forward(*inputs)
        logits, graph = capture_cpu_graph(forward, *inputs)
        self._call_counts[key] = 0
        self.disabled_reason = None if graph else "its forward pass can't be captured"
        if graph:
            self.graphs[key] = graph
            if len(self.graphs) > MAX_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
        return logits

    def _validate(self, graph: CpuGraph, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `forward(*inputs)`, which `graph` must equal bitwise on new ids and positions."""
        if not graph.are_inputs_new(*inputs[:2]):
            return forward(*inputs)
        try:
            replayed = graph(*inputs)
        except Exception:  # Whatever the error, `forward` still works.
            replayed = torch.empty(0)
        logits = forward(*inputs)
        self._is_validated = torch.equal(replayed.nan_to_num(), logits.nan_to_num())
        if not self._is_validated:
            self.disabled_reason = reason = "one fails its self-test"
            self.graphs.clear()
            warnings.warn(f"{self._model_name} runs without replays: {reason}.", stacklevel=1)
        return logits
