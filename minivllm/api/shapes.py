"""The JSON of replies. mypy holds the code to these types, and OpenAPI describes them."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from minivllm.wire.messages import FinishReason


class ErrorDetail(TypedDict):
    message: str
    type: str
    code: str
    param: str | None


class Error(TypedDict):
    error: ErrorDetail


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptDetails]


class Head(TypedDict):
    id: str
    object: str
    created: int
    model: str


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None


class Completion(Head):
    """Also a chunk of a stream."""

    choices: list[TextChoice]
    usage: NotRequired[Usage]


class NativeCompletion(Completion):
    text: str
    generated: str
    tokens_generated: int
    seed: int


class Candidate(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class FunctionCall(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class ToolCallPart(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatCompletion(Head):
    choices: list[ChatChoice]
    usage: Usage
    seed: NotRequired[int]
    dropped_messages: NotRequired[int]


class Delta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning_content: str
    tool_calls: list[ToolCallPart]


class ChatChunkChoice(TypedDict):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatChunk(Head):
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage]
    dropped_messages: NotRequired[int]


class NativeEvent(TypedDict):
    id: str
    token: str
    index: int | None
    finish_reason: FinishReason | None
    choice: NotRequired[int]
    reasoning_content: NotRequired[str]
    logprobs: NotRequired[list[TokenLogprob]]
    tool_calls: NotRequired[list[ToolCallPart]]
    usage: NotRequired[Usage]
    seed: NotRequired[int]
    dropped_messages: NotRequired[int]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embeddings(Head):
    data: list[Embedding]
    usage: EmbeddingUsage


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: NotRequired[str]
    parent: NotRequired[str]  # an adapter's base
    max_model_len: NotRequired[int]


class Models(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
