"""Measures a model's forward latency, or reads an earlier measurement from the cache directory."""

import platform
from typing import Any

import torch
import transformers

from usd.core.platform import get_device_name
from usd.core.process_group import ProcessGroup
from usd.worker.layer_replacement import CompilationConfig, Role, get_packed_layers
from usd.worker.optimized_model import OptimizedModel
from usd.worker.paged_model_runner import PagedModelRunner
from usd.worker.profiling import latency_profile
from usd.worker.profiling.latency_profile import LatencyProfile
from usd.worker.runner_cache import RunnerCache, create_dummy_tree
from usd.worker.self_tests.reference_logits import create_dummy_inputs

# The time of a multiply-add in a CPU's attention, relative to one in a packed linear layer.
KERNEL_ATTENTION_SLOWDOWN, TORCH_ATTENTION_SLOWDOWN = 1.5, 5.0


class LatencyProfiler:
    def __init__(self, model: OptimizedModel, runners: RunnerCache, key: str, weight_count: int):
        self._model, self._runners, self.role = model, runners, model.role
        self._key, self._weight_count = key, weight_count
        self._backend = runners.packed_forward.backend if runners.packed_forward else None
        self._profiles: dict[bool, LatencyProfile] = {}

    def get_profile(self, is_paged: bool, refresh: bool = False) -> LatencyProfile:
        """Return the profile of the paged runner, or else of the `HFCacheModelRunner`."""
        with self._model.lock:
            if refresh or is_paged not in self._profiles:
                times = self._get_latencies(is_paged, refresh)
                kv_size_ratio, attention_time_ratio = self._estimate_context_ratios()
                self._profiles[is_paged] = LatencyProfile(
                    token_counts=tuple(times),
                    seconds=tuple(times.values()),
                    kv_size_ratio=kv_size_ratio,
                    is_batched=is_paged or self.role == "target",
                    attention_time_ratio=attention_time_ratio,
                )
            return self._profiles[is_paged]

    def _estimate_context_ratios(self) -> tuple[float, float]:
        """Return them from shapes, since measuring them would take a long prompt."""
        forward = self._runners.packed_forward
        specs = forward.kv_cache_spec.tensor_specs if forward else ()
        config = self._model.module.config.get_text_config(decoder=True)
        kv_size = sum(spec.head_count * spec.head_dim for spec in specs)
        fma_count = getattr(config, "num_attention_heads", 1) * sum(spec.head_dim for spec in specs)
        slowdown = TORCH_ATTENTION_SLOWDOWN if self._model.device.type == "cpu" else 1
        if self._backend == "cpu":
            slowdown = KERNEL_ATTENTION_SLOWDOWN
        return kv_size / self._weight_count, slowdown * fma_count / self._weight_count

    def _get_latencies(self, is_paged: bool, refresh: bool) -> dict[int, float]:
        graphs, packed_count = self._runners.cuda_graphs, len(get_packed_layers(self._model.module))
        features = (is_paged and self._backend, packed_count, graphs and graphs.disabled_reason)
        key = f"{self._key} {features}"
        stored = None if refresh else latency_profile.load_latencies(key)
        if (times := self._model.process_group.broadcast_object(stored)) is None:
            times = self._measure_latencies(is_paged)
            latency_profile.save_latencies(key, times)
        return times

    def _measure_latencies(self, is_paged: bool) -> dict[int, float]:
        runner: Any
        if is_paged and (forward := self._runners.packed_forward):
            runner = PagedModelRunner(forward, graphs=self._runners.cuda_graphs)
            self._runners.capture_graphs(runner)  # Otherwise captures would count as latency.
            sequences = {runner.create_block_table(): [1]}
        else:
            runner = self._runners.create_hf_runner(create_dummy_inputs(self._model.module))
            sequences = {0: [1, 2]}

        @torch.no_grad()
        def run_forward(token_count: int) -> None:
            tree = create_dummy_tree(token_count - 1, is_branching=is_paged)
            runner.execute_model(sequences, [tree])[0][0, 0].item()

        max_chain_length = min(32, self._model.limits.get_max_draft_depth(2))
        max_token_count = latency_profile.TOKEN_COUNTS[-1] if is_paged else max_chain_length
        broadcast = self._model.process_group.broadcast_object
        return latency_profile.profile_forward_latency(run_forward, max_token_count, broadcast)


def get_profile_key(model: Any, role: Role, config: CompilationConfig) -> str:
    """Return a string of everything that the forward latency of `model` depends on."""
    model_config = model.config.to_dict() | {"_name_or_path": None}
    architecture = (type(model).__name__, model_config, model.dtype, role, config)
    placement = (getattr(model, "hf_device_map", None), ProcessGroup.from_model(model).world_size)
    hardware = (get_device_name(model.device), platform.node(), platform.machine())
    software = (torch.__version__, transformers.__version__, torch.get_num_threads())
    return repr((architecture, placement, hardware, software, latency_profile.TOKEN_COUNTS))
