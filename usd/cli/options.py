"""Options and option groups that several commands share."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from usd.cli.display import print_status
from usd.tools.prompts.reader import to_chat

if TYPE_CHECKING:
    from usd.api.loading.loader import ModelLoader
    from usd.api.pair import Pair

_TARGET_HELP = "The target model: a Hub name, a directory, a .gguf file or owner/repo/file.gguf."
_DRAFT_HELP = "The draft model, in the same forms as --target. Default: n-gram lookup only."
_PROMPTS_HELP = "One prompt per line, or JSON Lines, JSON, CSV or TSV."
_KWARGS_FORMAT = """a JSON object, such as '{"enable_thinking": false}'"""

DType = Literal["auto", "float32", "bfloat16", "float16"]
Draft = Annotated[str | None, Option(help=_DRAFT_HELP)]
Revision = Annotated[str | None, Option(help="The target's branch, tag or commit.")]
DraftRevision = Annotated[str | None, Option(help="The drafter's branch, tag or commit.")]
Offline = Annotated[bool, Option("--offline", help="Use only local files.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run a checkpoint's code.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Raw = Annotated[bool, Option("--raw", help="Do not apply the chat template.")]
Prompts = Annotated[Path | None, Option(metavar="FILE", help=_PROMPTS_HELP)]
ShowDrafts = Annotated[
    bool, Option("--show-drafts", help="Colour tokens by source: drafter, lookup or target.")
]
Trace = Annotated[Path | None, Option(metavar="FILE.html", help="Write a trace of every step.")]


@dataclass(frozen=True)
class ModelArgs:
    target: Annotated[str, Option(help=_TARGET_HELP)]
    dtype: Annotated[DType | None, Option(help="Target dtype. Default: the checkpoint's.")] = None
    device: Annotated[str | None, Option(help="Default: any accelerator, else cpu.")] = None
    revision: Revision = None
    draft_dtype: Annotated[DType | None, Option(help="Default: the checkpoint's dtype.")] = None
    draft_device: Annotated[str | None, Option(help="Default: the value of --device.")] = None
    draft_revision: DraftRevision = None
    device_map: Annotated[str | None, Option(help="Target placement, as in transformers.")] = None
    max_memory: Annotated[
        list[str] | None,
        Option(metavar="DEVICE=SIZE", help="Such as 0=20GiB or cpu=4GiB. Repeat for each device."),
    ] = None
    offload_folder: Annotated[Path | None, Option(help="Directory for offloaded weights.")] = None
    compile: Annotated[bool, Option("--compile", help="Run torch.compile on the layers.")] = False
    no_graphs: Annotated[bool, Option("--no-graphs", help="Disable CUDA and CPU graphs.")] = False
    cache_tokens: Annotated[
        int | None, Option(help="KV cache capacity in tokens. Default: limited by free memory.")
    ] = None
    offline: Offline = False
    trust_remote_code: TrustRemoteCode = False

    def load_pair(
        self, draft: str | None, tensor_parallel: bool = False, optimize: bool = True
    ) -> "Pair":
        """Return the pair. With `optimize=False`, its models stay as transformers loads them."""
        from usd.api.loading.loader import get_placement_options, load_pair
        from usd.worker.layer_replacement import CompilationConfig

        if draft is None and (self.draft_dtype or self.draft_device or self.draft_revision):
            raise ValueError("--draft-dtype, --draft-device and --draft-revision require --draft.")
        placement = get_placement_options(
            self.device, self.device_map, self._parse_memory(), self.offload_folder, tensor_parallel
        )
        return load_pair(
            self._create_loader(self.target, self.device, revision=self.revision, dtype=self.dtype),
            self.create_draft_loader(draft) if draft else None,
            placement,
            compilation_config=CompilationConfig(compile=self.compile, graphs=not self.no_graphs),
            optimize=optimize,
            cache_tokens=self.cache_tokens,
            report_status=print_status,
        )

    def create_draft_loader(self, name: str) -> "ModelLoader":
        device = self.draft_device or self.device
        return self._create_loader(
            name, device, revision=self.draft_revision, dtype=self.draft_dtype
        )

    def _create_loader(self, name: str, device: str | None, **options: Any) -> "ModelLoader":
        from usd.api.loading.loader import ModelLoader

        options |= {"trust_remote_code": self.trust_remote_code, "local_files_only": self.offline}
        return ModelLoader(name, device=device, **options)

    def _parse_memory(self) -> dict[int | str, int | str] | None:
        limits: dict[int | str, int | str] = {}
        for entry in self.max_memory or []:
            device, _, size = entry.partition("=")
            if not (device and size):
                raise ValueError(f"--max-memory must be DEVICE=SIZE, e.g. cpu=4GiB, not {entry!r}.")
            limits[int(device) if device.isdigit() else device] = size
        return limits or None


@dataclass(frozen=True)
class SamplingArgs:
    """Omitted options default to the target's generation config."""

    max_new_tokens: Annotated[int | None, Option(help="Maximum output length in tokens.")] = None
    temperature: Annotated[float | None, Option(help="0 selects greedy decoding.")] = None
    top_k: Annotated[int | None, Option(help="0 disables top-k filtering.")] = None
    top_p: Annotated[float | None, Option(help="Cumulative probability to keep.")] = None
    min_p: Annotated[float | None, Option(help="Minimum ratio to the top probability.")] = None
    repetition_penalty: Annotated[float | None, Option(help="1 disables the penalty.")] = None
    stop_strings: Annotated[
        list[str] | None, Option("--stop", help="Stop after this string. Repeatable.")
    ] = None
    seed: Annotated[int | None, Option(help="Random seed, for reproducible output.")] = None

    def to_options(self) -> dict[str, Any]:
        from usd.api.options import check_options

        options = {name: value for name, value in asdict(self).items() if value is not None}
        check_options({name: value for name, value in options.items() if name != "seed"})
        return options


@dataclass(frozen=True)
class ChatArgs:
    system: Annotated[str | None, Option(help="System message for chats that have none.")] = None
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help=f"Chat template variables: {_KWARGS_FORMAT}.")
    ] = None

    def to_options(self, raw: bool = False) -> dict[str, Any]:
        """Return the options for the pair. `system` is applied by `build_chats` instead."""
        if raw and (self.system or self.chat_template_kwargs):
            raise ValueError("--raw is incompatible with --system and --chat-template-kwargs.")
        if (text := self.chat_template_kwargs) is None:
            return {}
        with suppress(ValueError):
            if isinstance(template_kwargs := json.loads(text), dict):
                return {"chat_template_kwargs": template_kwargs}
        raise ValueError(f"--chat-template-kwargs must be {_KWARGS_FORMAT}, not {text!r}.")

    def build_chats(self, prompts: list[Any], tokenizer: Any, raw: bool = False) -> list[Any]:
        return [to_chat(prompt, tokenizer, raw=raw, system=self.system) for prompt in prompts]


@dataclass(frozen=True)
class SpeculativeArgs:
    method: Annotated[
        Literal["text", "intersection", "plain"], Option(help="plain disables speculation.")
    ] = "text"
    num_assistant_tokens: Annotated[
        int | None, Option(help="Fixed draft depth. Default: chosen per engine step.")
    ] = None

    def to_options(self) -> dict[str, Any]:
        from usd.core.request import SpeculativeParams

        SpeculativeParams(self.method, self.num_assistant_tokens)  # Validates the values.
        return asdict(self)


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with each dataclass parameter replaced by its fields, for typer."""
    groups: dict[str, Any] = {}
    options: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            options += inspect.signature(groups[name]).parameters.values()
        else:
            options.append(parameter)

    @wraps(command)
    def run_command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    options = [option.replace(kind=inspect.Parameter.KEYWORD_ONLY) for option in options]
    vars(run_command)["__signature__"] = inspect.Signature(options)
    run_command.__annotations__ = {option.name: option.annotation for option in options}
    return run_command
