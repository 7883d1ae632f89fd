"""All that usd keeps for one model: its optimized copy, capabilities, runners and profiler."""

from typing import Any

from usd.models.length_limits import get_vocab_size
from usd.worker.layer_replacement import CompilationConfig, Role, count_parameters
from usd.worker.optimized_model import OptimizedModel
from usd.worker.profiling.profiler import LatencyProfiler, get_profile_key
from usd.worker.runner_cache import RunnerCache
from usd.worker.self_tests.capabilities import Capabilities


class ModelWorker:
    def __init__(self, model: Any, role: Role, config: CompilationConfig, inplace: bool) -> None:
        # Both are read before `inplace` replaces any layer of `model`.
        key, parameter_count = get_profile_key(model, role, config), count_parameters(model)
        optimized = OptimizedModel(model, role, inplace)
        self.capabilities = Capabilities(optimized)
        self.capabilities.select_attention_backend(config.compile)
        self.runners = RunnerCache(optimized, self.capabilities, original=model)
        self.runners.enable_graphs(model, config)
        self.profiler = LatencyProfiler(optimized, self.runners, key, weight_count=parameter_count)
        self.role, self.compilation = role, config
        self.model, self.device, self.limits = optimized.module, optimized.device, optimized.limits
        self.id_count, self.logit_count = get_vocab_size(model), optimized.logit_count
        self.process_group, self.failure_reason = optimized.process_group, optimized.failure_reason
        self.disabled_reasons = optimized.disabled_reasons
        self.lock, self.step_context = optimized.lock, optimized.step_context
