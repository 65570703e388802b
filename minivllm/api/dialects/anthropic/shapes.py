"""The JSON of Anthropic's replies."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from minivllm.api.checks import Json


class MessageErrorDetail(TypedDict):
    type: str
    message: str


class MessageError(TypedDict):
    type: Literal["error"]
    error: MessageErrorDetail


class MessageUsage(TypedDict):
    input_tokens: int  # those not found in the cache
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Message(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: str | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageEvent(TypedDict):
    type: str
    message: NotRequired[Message]
    index: NotRequired[int]
    content_block: NotRequired[Json]
    delta: NotRequired[Json]
    usage: NotRequired[MessageUsage]


class TokenCount(TypedDict):
    input_tokens: int
