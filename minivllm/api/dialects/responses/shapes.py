"""The JSON of the Responses API's replies."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from minivllm.api.checks import Json

Status = Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(TypedDict):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    output: list[Json]
    error: Json | None
    incomplete_details: Json | None
    usage: ResponseUsage | None


class Event(TypedDict):
    """Its other fields depend on its type."""

    type: str
    sequence_number: int
    response: NotRequired[Response]


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class ItemList(TypedDict):
    object: Literal["list"]
    data: list[Json]
    first_id: str
    last_id: str
    has_more: bool
