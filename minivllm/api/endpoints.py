"""The table of what can be asked for, by path, and the one way in which a body is accepted."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from minivllm.api import bodies, shapes
from minivllm.api.bodies import Body, ChatBody, CompletionBody, EmbeddingBody
from minivllm.api.checks import as_object
from minivllm.api.formats import Format
from minivllm.api.results import Choice
from minivllm.errors import RequestError
from minivllm.wire.messages import Asked, Request

Writer = Callable[[Format, list[Choice]], Mapping[str, Any]]

NOT_FOR_TEXT: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "truncation": ("disabled",),
}
NOT_FOR_CHAT: dict[str, tuple[Any, ...]] = {"echo": ()}


@dataclass(frozen=True)
class Endpoint:
    summary: str
    body: type[Body]
    reply: type
    write: Writer | None = None  # None: the tokenizer answers
    event: type | None = None
    default_max_tokens: int | None = None
    lacks: dict[str, tuple[Any, ...]] = field(default_factory=dict)


_EMBED = Endpoint("Embed texts.", EmbeddingBody, shapes.Embeddings, Format.embeddings)
ENDPOINTS = {
    "/v1/completions": Endpoint(
        "Continue prompts, in OpenAI's form.",
        CompletionBody,
        shapes.Completion,
        Format.completion,
        shapes.Completion,
        16,
        NOT_FOR_TEXT,
    ),
    "/v1/chat/completions": Endpoint(
        "Continue a conversation, in OpenAI's form.",
        ChatBody,
        shapes.ChatCompletion,
        Format.chat,
        shapes.ChatChunk,
        None,
        NOT_FOR_CHAT,
    ),
    "/generate": Endpoint(
        "Continue prompts.",
        CompletionBody,
        shapes.NativeCompletion,
        Format.native_completion,
        shapes.NativeEvent,
        512,
        NOT_FOR_TEXT,
    ),
    "/chat": Endpoint(
        "Continue a conversation.",
        ChatBody,
        shapes.ChatCompletion,
        Format.chat,
        shapes.NativeEvent,
        None,
        NOT_FOR_CHAT,
    ),
    "/v1/embeddings": _EMBED,
    "/embeddings": _EMBED,
    "/tokenize": Endpoint(
        "Turn text or a conversation into ids.", bodies.TokenizeBody, shapes.Tokenized
    ),
    "/detokenize": Endpoint("Turn ids into text.", bodies.DetokenizeBody, shapes.Detokenized),
}


@dataclass(frozen=True)
class Call:
    """A request that has passed every check that needs no tokenizer."""

    path: str
    body: Body
    message: Asked
    model: str

    def format(self) -> Format:
        assert isinstance(self.message, Request)
        as_base64 = isinstance(self.body, EmbeddingBody) and self.body.encoding_format == "base64"
        return Format(self.message, self.model, not self.path.startswith("/v1/"), as_base64)

    def reply(self, choices: list[Choice]) -> Mapping[str, Any]:
        write = ENDPOINTS[self.path].write
        assert write
        return write(self.format(), choices)


def new_request_id() -> str:
    return f"req-{secrets.token_hex(8)}"


def accept(path: str, fields: Any, request_id: str, names: list[str]) -> Call:
    """`names` are the model's; replies use the first."""
    fields, endpoint = as_object(fields), ENDPOINTS[path]
    bodies.refuse_unsupported(fields, bodies.UNSUPPORTED)
    bodies.refuse_unsupported(fields, endpoint.lacks)
    body = endpoint.body.check(fields)
    if body.model:
        check_model(body.model, names)
    message = body.message(request_id)
    if isinstance(message, Request):
        message.default_max_tokens = endpoint.default_max_tokens
    return Call(path, body, message, names[0])


def check_model(name: str, names: list[str]) -> None:
    if name.lower() not in map(str.lower, names):
        message = f"the model {name[:200]!r} is not served here; use {names[0]!r}"
        raise RequestError(message, "model_not_found", "model", 404)
