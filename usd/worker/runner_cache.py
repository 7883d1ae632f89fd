"""Creates a model's runners and graphs, and keeps the runners whose KV caches outlive a call."""

from collections.abc import Mapping, Sequence
from typing import Any

from usd.core.draft_tree import ROOT, DraftTree
from usd.core.memory import trim_heap
from usd.core.platform import get_cuda_module, get_total_memory
from usd.models.hooks import has_global_hooks, has_user_hooks
from usd.models.module_tree import has_hooks
from usd.worker.graphs.cpu_graph_runner import CpuGraphRunner
from usd.worker.graphs.cuda_graph_runner import CudaGraphRunner
from usd.worker.hf_cache_model_runner import HFCacheModelRunner
from usd.worker.layer_replacement import CompilationConfig, count_weight_bytes
from usd.worker.optimized_model import OptimizedModel
from usd.worker.packed_forward import PackedForward
from usd.worker.paged_model_runner import PagedModelRunner
from usd.worker.self_tests.capabilities import Capabilities

MAX_RETAINED_TOKENS = 8192  # By default, a KV cache grows only this far for finished sequences.


class RunnerCache:
    def __init__(self, model: OptimizedModel, capabilities: Capabilities, original: Any) -> None:
        self._model, self._capabilities = model, capabilities
        self.packed_forward = capabilities.packed_forward
        # A hook on the user's model may depend on state that no fingerprint covers.
        self._prefix_caching = not has_user_hooks(original)
        self.cuda_graphs: CudaGraphRunner | None = None
        self._paged_runners: dict[int | None, PagedModelRunner] = {}  # By `cache_tokens`.
        self._last_hf_runner: dict[str | None, HFCacheModelRunner] = {}  # By its cache salt.

    def enable_graphs(self, original: Any, config: CompilationConfig) -> None:
        """Use CUDA graphs or CPU graphs for the user's model `original`, or record why not."""
        if (forward := self.packed_forward) is None:
            return
        on_cpu = self._model.device.type == "cpu"
        is_hooked = any(map(has_hooks, original.modules())) or has_global_hooks()
        conditions = {
            "they are turned off": not config.graphs,
            "they need a CPU or a CUDA device": not (on_cpu or get_cuda_module(self._model.device)),
            "the model is sharded": self._model.process_group.world_size > 1,
            "a replay wouldn't call the model's hooks": is_hooked,
            "autocast is on": self._model.autocast_dtype,
            "the layers are compiled": on_cpu and config.compile,
            "they need the attention kernel": on_cpu and forward.backend != "cpu",
        }
        if reasons := [reason for reason, applies in conditions.items() if applies]:
            self._model.disabled_reasons["graphs"] = reasons[0]
        elif on_cpu:
            forward.cpu_graphs = CpuGraphRunner(type(original).__name__)
        else:
            self.cuda_graphs = CudaGraphRunner(forward, self._model.reference.tolerance)

    def capture_graphs(self, runner: PagedModelRunner | None = None) -> None:
        """Capture a CUDA graph for each size now, so that no request waits for a capture.

        Graphs that gather KV belong to one `runner`. Without it, one is captured as a self-test.
        """
        if (graphs := self.cuda_graphs) and self.packed_forward:
            sizes = graphs.capture_sizes[: 1 if graphs.gathers_kv and not runner else None]
            runner = runner or PagedModelRunner(self.packed_forward, graphs=graphs)
            with self._model.step_context():
                for size in sizes:
                    if size in graphs.capture_sizes:  # A failed capture removes larger sizes.
                        tree = create_dummy_tree(size - 1, is_branching=True)
                        runner.execute_model({runner.create_block_table(): [1]}, [tree])

    def get_paged_runner(self, cache_tokens: int | None) -> PagedModelRunner:
        """Return the runner, and so the prefix cache, of all callers with this `cache_tokens`."""
        assert self.packed_forward is not None
        if cache_tokens not in self._paged_runners:
            capacity = cache_tokens or self._get_default_capacity(self.packed_forward)
            runner = PagedModelRunner(
                self.packed_forward,
                capacity=capacity,
                retained_capacity=cache_tokens or min(MAX_RETAINED_TOKENS, capacity // 4),
                graphs=self.cuda_graphs,
                prefix_caching=self._prefix_caching,
            )
            self._paged_runners.setdefault(cache_tokens, runner)
        return self._paged_runners[cache_tokens]

    def _get_default_capacity(self, forward: PackedForward) -> int:
        """Return a slot count from total memory, since free memory would vary between runs."""
        total_bytes = get_total_memory(forward.device)
        spare_bytes = max(total_bytes - count_weight_bytes(self._model.module), total_bytes // 10)
        cache_bytes = spare_bytes // (2 if self._model.role == "target" else 8)
        capacity = max(1, cache_bytes // forward.kv_cache_spec.slot_bytes)
        return self._model.process_group.broadcast_object(capacity)

    def create_hf_runner(
        self,
        inputs: Mapping[str, Any],
        prompts: Sequence[list[int]] = ([],),
        prompt_lengths: Sequence[int] = (0,),
        cached_length: int = 0,
        allow_drafts: bool = True,
    ) -> HFCacheModelRunner:
        return HFCacheModelRunner(
            self._capabilities.get_stateless_module(),
            inputs=inputs,
            prompts=prompts,
            prompt_lengths=prompt_lengths,
            cached_length=cached_length,
            allow_drafts=allow_drafts,
            supports_chains=self._capabilities.supports_chains,
        )

    def restore_prefix_cache(
        self, runner: HFCacheModelRunner, max_length: int, salt: str | None
    ) -> bool:
        """Return whether `runner`, of one unpadded row, can cache prefixes. If so, enable that."""
        is_cacheable = self._prefix_caching and self._capabilities.supports_chains
        if not is_cacheable or max_length > self._model.limits.max_cacheable_length:
            return False
        with self._model.lock:
            runner.reuse_cache(self._last_hf_runner.pop(salt, None))
        return True

    def save_prefix_cache(self, runner: HFCacheModelRunner, salt: str | None) -> None:
        self._last_hf_runner = {salt: runner}

    def clear_cache(self) -> None:
        """Free all cached KV. Running requests recompute theirs."""
        with self._model.lock:
            self._last_hf_runner = {}
            for runner in list(self._paged_runners.values()):
                runner.clear()
        trim_heap()


def create_dummy_tree(size: int, is_branching: bool) -> DraftTree:
    chain = DraftTree.from_chain([1] * size)
    return DraftTree(chain.tokens, (ROOT,) * size, chain.sources) if is_branching else chain
