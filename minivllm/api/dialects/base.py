"""What a dialect implements: an `Endpoint` for each route, and a `StreamWriter` for streams."""

import io
import json
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic_core import to_json

from minivllm.api import shapes
from minivllm.api.checks import as_object, check_model
from minivllm.api.results import Choice
from minivllm.errors import RequestError
from minivllm.wire.messages import OutputDelta, Request, TokenizerInput

Unsupported = dict[str, tuple[Any, ...]]  # fields, each with the values that ask for nothing
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def encode_json(content: Mapping[str, Any], on_thread: bool = False) -> bytes:
    """Encode a whole reply. A thread uses the slower way, as the faster never frees the GIL."""
    if not on_thread:
        return _ENCODER.encode(content).encode()
    text = io.StringIO()
    text.writelines(_ENCODER.iterencode(content))
    return text.getvalue().encode()


def sse_data(content: Mapping[str, Any]) -> bytes:
    """Frame an event, escaped to ASCII: some SSE clients also split lines at U+2028 and U+0085."""
    return b"data: %b\n\n" % to_json(content, ensure_ascii=True)


class StreamWriter:
    """Writes one streamed reply, framing included. The defaults are server-sent events."""

    content_type = "text/event-stream; charset=utf-8"
    keep_alive = b": waiting\n\n"

    def delta(self, index: int, delta: OutputDelta, prompt_tokens: int) -> bytes:
        """Return the events for a delta of choice `index`. `prompt_tokens` is the count so far."""
        raise NotImplementedError

    def error(self, error: RequestError) -> bytes:
        """Return the last bytes of a stream that failed."""
        return sse_data(Endpoint.error(error))

    def end(self) -> bytes:
        """Return the last bytes of a stream that succeeded."""
        return b""


class Endpoint:
    """A route. An instance is one request, which has passed every check that needs no tokenizer."""

    summary: ClassVar[str]  # this and the four types make the route's OpenAPI entry
    body_type: ClassVar[Any]  # a `Checked` with a field `model` and a method `message(request_id)`
    reply_type: ClassVar[type]
    event_type: ClassVar[type | None] = None
    error_type: ClassVar[type] = shapes.Error
    unsupported: ClassVar[Unsupported] = {}

    def __init__(self, fields: Any, request_id: str, model_names: list[str]) -> None:
        fields = as_object(fields)
        for name, neutral in self.unsupported.items():
            value = fields.get(name)
            if value is not None and value is not False and value not in neutral:
                raise RequestError(f"{name} is not supported here", "unsupported_parameter", name)
        self.body = self.body_type.check(fields)
        if self.body.model:
            check_model(self.body.model, model_names)
        self.model = model_names[0]
        self.request: TokenizerInput = self.body.message(request_id)

    def reply(self, result: Any) -> Mapping[str, Any]:
        """Return the JSON of a whole reply. Here `result` is the content of an `Answer`."""
        return dict(result)

    def stream(self, accept: str) -> StreamWriter | None:
        """Return a writer if the body or the Accept header asks for a stream."""
        return None

    @staticmethod
    def error(error: RequestError) -> Mapping[str, Any]:
        """Return an error's JSON. OpenAI's shape is the default, for routes of no dialect too."""
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        return {
            "error": {"message": str(error), "type": kind, "code": error.code, "param": error.param}
        }


class ModelEndpoint(Endpoint):
    """A route whose requests run the model, so that their result is a list of choices."""

    request: Request
    default_max_tokens: ClassVar[int | None] = None

    def __init__(self, fields: Any, request_id: str, model_names: list[str]) -> None:
        super().__init__(fields, request_id, model_names)
        self.request.default_max_tokens = self.default_max_tokens

    def reply(self, result: list[Choice]) -> Mapping[str, Any]:
        raise NotImplementedError
