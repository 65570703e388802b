"""The JSON of Ollama's replies."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from minivllm.api.checks import Json
from minivllm.api.shapes import TokenLogprob
from minivllm.errors import RequestError


class OllamaError(TypedDict):
    error: str


def error_json(error: RequestError) -> OllamaError:
    return {"error": str(error)}


class OllamaAssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[Json]]


class OllamaReply(TypedDict, total=False):
    """Also a line of a stream. Only the last has the counts, and the durations in nanoseconds."""

    model: str
    created_at: str
    message: OllamaAssistantMessage  # in chat
    response: str  # with `thinking`, in generate
    thinking: str
    logprobs: list[TokenLogprob]
    done: bool
    done_reason: Literal["stop", "length", "load"]
    total_duration: int
    load_duration: int
    prompt_eval_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int


class OllamaEmbeddings(TypedDict):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    load_duration: int
    prompt_eval_count: int


class OllamaEmbedding(TypedDict):
    embedding: list[float]
