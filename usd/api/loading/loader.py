"""Loads models and pairs by name, from the hub, directories or GGUF files."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import CONFIG_NAME, find_adapter_config_file, is_peft_available

from usd.api.loading.gguf_files import find_shards, open_shards
from usd.api.loading.weight_check import check_shapes, require_complete_weights
from usd.api.pair import Pair, check_cache_tokens
from usd.core.platform import get_default_device
from usd.core.process_group import ProcessGroup
from usd.worker.layer_replacement import CompilationConfig, Role
from usd.worker.worker_cache import get_worker

Name = str | os.PathLike[str]
DType = str | torch.dtype | None
Device = str | torch.device | None

DTYPES = ("auto", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class ModelLoader:
    """A model's name and the options for loading it."""

    name: Name
    revision: str | None = None
    dtype: DType = None
    device: Device = None
    trust_remote_code: bool = False
    local_files_only: bool = False
    cache_dir: Name | None = None
    subfolder: str | None = None
    quantization_config: Any = None
    attn_implementation: str | None = None

    def __post_init__(self) -> None:
        if not (self.dtype is None or isinstance(self.dtype, torch.dtype) or self.dtype in DTYPES):
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")
        try:
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).splitlines()[0]
            raise ValueError(f"Can't use the device {self.device!r}: {reason}") from None

    def load_tokenizer(self) -> Any:
        with self._wrap_errors():
            base = self._find_base()
            config = self._load_config(base)  # First, since its errors are the most specific.
            # An adapter has its own tokenizer only if one was saved with it.
            inherits = base and not get_tokenizer_config(os.fspath(self.name), **self._hub_options)
            return (base if base and inherits else self)._load(AutoTokenizer, config=config)

    def load_model(self, **placement: Any) -> Any:
        """Return the unoptimized model. `placement` is passed to `from_pretrained`."""
        options = placement or {"device_map": self.device or get_default_device()}
        for name in ("quantization_config", "attn_implementation"):
            if getattr(self, name) is not None:  # None would override the checkpoint's config.
                options[name] = getattr(self, name)
        with self._wrap_errors(), require_complete_weights():
            base = self._find_base()
            cls = _get_model_class(self._load_config(base))
            model = (base or self)._load_weights(cls, dtype=self.dtype or "auto", **options)
            if base:
                model.load_adapter(os.fspath(self.name), adapter_kwargs=self._hub_options)
        # transformers would name an adapter after its base, and a GGUF file after its directory.
        model.name_or_path = os.fspath(self.name)
        return model.eval()

    def load_optimized_model(self, role: Role, config: CompilationConfig | None = None) -> Any:
        """Return the model optimized in place, so that its weights are in memory only once."""
        model = self.load_model()
        get_worker(model, role, config or CompilationConfig(), inplace=True)
        return model

    def _find_base(self) -> "ModelLoader | None":
        """Return the base model's loader, if this is a PEFT adapter saved without its base."""
        name, options = os.fspath(self.name), self._hub_options
        if find_shards(name, options) or not (path := find_adapter_config_file(name, **options)):
            return None
        if not is_peft_available():
            raise ImportError("It is an adapter, which needs peft: pip install peft")
        if Path(name, self.subfolder or "", CONFIG_NAME).exists():
            return None
        adapter_config = json.loads(Path(path).read_bytes())
        if not (base := adapter_config.get("base_model_name_or_path")):
            raise ValueError("It is an adapter, and its config names no base model.")
        return replace(self, name=base, revision=adapter_config.get("revision"), subfolder=None)

    def _load_config(self, base: "ModelLoader | None") -> Any:
        if base is None:
            return self._load(AutoConfig)
        with base._wrap_errors("its base model"):
            return base._load(AutoConfig)

    @property
    def _hub_options(self) -> dict[str, Any]:
        return {
            "revision": self.revision or "main",
            "subfolder": self.subfolder or "",
            "cache_dir": self.cache_dir and os.fspath(self.cache_dir),
            "local_files_only": self.local_files_only,
        }

    def _load(self, cls: Any, gguf_path: Path | None = None, **options: Any) -> Any:
        """Call `cls.from_pretrained`. `gguf_path` defaults to shard 1, which has all metadata."""
        name, hub_options = os.fspath(self.name), self._hub_options
        options["trust_remote_code"] = self.trust_remote_code
        if path := gguf_path or next(iter(find_shards(name, hub_options)), None):
            # Given a bare name, transformers would prefer a file in the working directory.
            return cls.from_pretrained(str(path.parent), gguf_file=str(path), **options)
        return cls.from_pretrained(name, **hub_options, **options)

    def _load_weights(self, cls: Any, **options: Any) -> Any:
        if not (shard_paths := find_shards(os.fspath(self.name), self._hub_options)):
            # Without `adapter_kwargs`, the auto classes look for an adapter online even if offline.
            return self._load(cls, adapter_kwargs=self._hub_options, **options)
        with open_shards(shard_paths) as (gguf_path, end_token_ids):
            model = self._load(cls, gguf_path, **options)
        check_shapes(model)
        _add_eos_token_ids(model.generation_config, end_token_ids)
        return model

    @contextmanager
    def _wrap_errors(self, subject: str = "the model") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library that reads a checkpoint has its own errors.
            reason = _summarize_error(error)
            raise OSError(f"Can't load {subject} {os.fspath(self.name)!r}: {reason}") from error


def _summarize_error(error: BaseException) -> str:
    """Return one line with the cause, and with the remedy if there is a known one."""
    lines = (str(error).strip() or repr(error)).splitlines()
    if isinstance(error, ImportError):
        return " ".join(lines)  # Any line may name the package to install.
    summary, login = lines[0].removesuffix("."), "log in with `hf auth login` or set HF_TOKEN."
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return f"{summary}. Request access on the model's page on the hub, then {login}"
        if isinstance(cause, RepositoryNotFoundError):
            return f"{summary}. If the repository is private, {login}"
        cause = cause.__cause__
    return lines[0]


def _add_eos_token_ids(generation_config: Any, token_ids: list[int]) -> None:
    configured = generation_config.eos_token_id
    eos_ids = [configured] if isinstance(configured, int) else list(configured or ())
    if added_ids := sorted(set(token_ids) - set(eos_ids)):
        generation_config.eos_token_id = eos_ids + added_ids


def _get_model_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    has_remote_code = AutoModelForCausalLM.__name__ in getattr(config, "auto_map", {})
    is_causal = has_remote_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # Some vision-language models are registered only as such, though they accept text alone.
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return AutoModelForCausalLM


def get_placement_options(
    device: Device,
    device_map: Any,
    max_memory: Mapping[int | str, int | str] | None,
    offload_folder: Name | None,
    tensor_parallel: bool,
) -> dict[str, Any]:
    """Return the `from_pretrained` keywords that split the target across devices, if any."""
    is_mapped = device_map is not None or max_memory is not None
    if is_mapped + tensor_parallel + (device is not None) > 1:
        raise ValueError("Choose one of a device, a device map and tensor parallelism.")
    if offload_folder is not None and not is_mapped:
        raise ValueError("offload_folder requires device_map or max_memory.")
    if tensor_parallel:
        world_size = ProcessGroup.init_world().world_size
        return {"distributed_config": DistributedConfig(tp_size=world_size)}
    if not is_mapped:
        return {}
    return {
        "device_map": device_map or "auto",
        "max_memory": max_memory and dict(max_memory),
        "offload_folder": offload_folder and os.fspath(offload_folder),
    }


def load(
    target: Name,
    draft: Name | None = None,
    *,
    dtype: DType = None,
    device: Device = None,
    revision: str | None = None,
    subfolder: str | None = None,
    quantization_config: Any = None,
    attn_implementation: str | None = None,
    draft_dtype: DType = None,
    draft_device: Device = None,
    draft_revision: str | None = None,
    draft_subfolder: str | None = None,
    draft_quantization_config: Any = None,
    draft_attn_implementation: str | None = None,
    compile: bool = False,
    graphs: bool = True,
    cache_tokens: int | None = None,
    device_map: Any = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    offload_folder: Name | None = None,
    tensor_parallel: bool = False,
    trust_remote_code: bool = False,
    local_files_only: bool = False,
    cache_dir: Name | None = None,
) -> Pair:
    """Load a target and a drafter, by default in their checkpoints' dtypes and on any accelerator.

    `target` and `draft` each name a model or a PEFT adapter, on the hub or in a directory, or a
    GGUF file, by its path or as `owner/repo/file.gguf`.

    `device_map`, `max_memory` and `offload_folder` place the target as in transformers. With
    `tensor_parallel`, each process of `torchrun` loads one shard of it, and rank 0 drafts.
    """
    placement = get_placement_options(
        device, device_map, max_memory, offload_folder, tensor_parallel
    )
    shared = (trust_remote_code, local_files_only, cache_dir)
    overrides = (subfolder, quantization_config, attn_implementation)
    draft_overrides = (draft_subfolder, draft_quantization_config, draft_attn_implementation)
    if draft is None and any((draft_dtype, draft_device, draft_revision, *draft_overrides)):
        raise ValueError("draft_dtype, draft_device and the other draft_ options need a drafter.")
    draft_options = (draft_revision, draft_dtype, draft_device or device, *shared, *draft_overrides)
    drafter = None if draft is None else ModelLoader(draft, *draft_options)
    loader = ModelLoader(target, revision, dtype, device, *shared, *overrides)
    compilation_config = CompilationConfig(compile, graphs)
    return load_pair(loader, drafter, placement, compilation_config, cache_tokens=cache_tokens)


def load_pair(
    target: ModelLoader,
    draft: ModelLoader | None,
    placement: Mapping[str, Any],
    compilation_config: CompilationConfig,
    optimize: bool = True,
    cache_tokens: int | None = None,
    report_status: Callable[[str], None] = lambda status: None,
) -> Pair:
    """Return the pair. Unless `optimize`, the models stay unchanged and it optimizes copies."""
    check_cache_tokens(cache_tokens)
    if "distributed_config" in placement and not ProcessGroup.init_world().is_main_process:
        draft = None
    # Tokenizers first: a wrong name then fails before any weights are fetched.
    report_status("Loading the tokenizers")
    tokenizer, draft_tokenizer = target.load_tokenizer(), draft and draft.load_tokenizer()
    report_status("Loading the models")
    options: dict[str, Any] = {**asdict(compilation_config), "cache_tokens": cache_tokens}
    # Both load before either is prepared, so that a failed download wastes no preparation.
    draft_model = draft and draft.load_model()
    model = target.load_model(**placement)
    pair = Pair(model, tokenizer, draft_model, draft_tokenizer, **options)
    if optimize:
        if draft_model is not None:
            report_status("Preparing the drafter")
            get_worker(draft_model, "drafter", compilation_config, inplace=True)
        report_status("Preparing the target")
        get_worker(model, "target", compilation_config, inplace=True)
        report_status("Profiling the models, unless this machine has stored profiles")
        pair.prepare()
    return pair
