"""The OpenAI request schemas and their limits. Unknown fields are rejected."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import to_json

from usd.server.errors import convert_validation_error

MAX_BODY_BYTES = 8 << 20
MAX_SCHEMA_BYTES = 512 << 10  # For a response schema, and for all tools combined.
MAX_CHOICES = 128  # `n` times the prompt count.
MAX_MESSAGES = 10_000


def _check_schema_size(schema: Any) -> Any:
    if len(to_json(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the JSON exceeds {MAX_SCHEMA_BYTES} bytes")
    return schema


def _check_temperature(temperature: float) -> float:
    if 0 < temperature < 1e-20:  # The scaled logits would overflow.
        raise ValueError("must be 0 or at least 1e-20")
    return temperature


PositiveCount = Annotated[int, Field(ge=1)]
TopLogprobCount = Annotated[int, Field(ge=0, le=20)]
Temperature = Annotated[float, Field(ge=0, le=100), AfterValidator(_check_temperature)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
TokenIds = Annotated[list[int], Field(min_length=1, fail_fast=True)]
PromptList = Annotated[list[str | TokenIds], Field(min_length=1, max_length=MAX_CHOICES)]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class LenientModel(StrictModel):
    """Ignores unknown fields, since clients echo messages that other servers produced."""

    model_config = ConfigDict(extra="ignore")


class ContentPart(LenientModel):
    type: Literal["text"]
    text: str


Content = str | Annotated[list[ContentPart], Field(fail_fast=True)]


def get_content_text(content: Content) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


class FunctionCall(LenientModel):
    name: str
    arguments: str


class ToolCall(LenientModel):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(LenientModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None


class NamedFunction(StrictModel):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")


class Function(NamedFunction):
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(StrictModel):
    type: Literal["function"]
    function: Function


class NamedToolChoice(StrictModel):
    type: Literal["function"]
    function: NamedFunction


class JsonSchema(StrictModel):
    name: str | None = None
    description: str | None = None
    body: Annotated[dict[str, Any], AfterValidator(_check_schema_size), Field(alias="schema")]
    strict: bool = True  # Ignored: the schema is always enforced.


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Prediction(StrictModel):
    type: Literal["content"]
    content: Content


class StreamOptions(StrictModel):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class BaseRequest(StrictModel):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: PositiveCount | None = None
    n: Annotated[PositiveCount, Field(le=MAX_CHOICES)] = 1
    temperature: Temperature | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=1 << 24)] | None = None  # -1 and 0 disable top-k.
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=4096)
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=64)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Prediction | None = None
    # Requests share cached prefixes only if these three are equal.
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    user: str | None = None
    safety_identifier: str | None = None


class CompletionRequest(BaseRequest):
    prompt: str | TokenIds | PromptList
    logprobs: TopLogprobCount | None = None
    # Unsupported features: only their no-op values are accepted.
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""


class ChatCompletionRequest(BaseRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: PositiveCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0
    tools: Annotated[list[Tool], AfterValidator(_check_schema_size)] = Field([], max_length=1024)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool | None = None
    # Accepted and ignored.
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    # Unsupported features: only their no-op values are accepted.
    modalities: list[Literal["text"]] = Field([], max_length=1)
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False


def parse_request[T: BaseRequest](schema: type[T], data: Any) -> T:
    """Return `data` validated as `schema`. Raise a `FieldError` for the first invalid field."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise convert_validation_error(error) from None
