"""What a dialect implements: an `Endpoint` for each route, and a `StreamWriter` for streams."""

import io
import json
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic_core import to_json

from minivllm.api import shapes
from minivllm.api.checks import as_object
from minivllm.api.results import Choice
from minivllm.api.served import Catalog, Served
from minivllm.api.unsupported import Unsupported, refuse_unsupported
from minivllm.errors import RequestError
from minivllm.wire.messages import OutputDelta, Request, TokenizerInput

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


def sse_event(content: Mapping[str, Any]) -> bytes:
    """Frame an event that is named by its `type`."""
    return b"event: %b\n%b" % (content["type"].encode(), sse_data(content))


class StreamWriter:
    """Writes one streamed reply, framing included. The defaults are server-sent events."""

    content_type = "text/event-stream; charset=utf-8"

    def start(self, prompt_tokens: int, cached_tokens: int) -> bytes:
        """Return the first bytes. The counts are 0 if the request is still in the queue."""
        return b""

    def keep_alive(self) -> bytes:
        """Return what the dialect's clients take for a sign of life."""
        return b": waiting\n\n"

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
    event_media: ClassVar[str] = "text/event-stream"
    unsupported: ClassVar[Unsupported] = {}
    model_aliases: ClassVar[tuple[str, ...]] = ()
    loads_model: ClassVar[bool] = False  # even for a request that it answers by itself
    field_names: ClassVar[dict[str, str]] = {}  # for those that the core's errors call otherwise

    def __init__(self, fields: Any, request_id: str, catalog: Catalog) -> None:
        refuse_unsupported(as_object(fields), self.unsupported)
        self.body = self.body_type.check(fields)
        self.served = served = catalog.find(self.body.model, self.model_aliases)
        self.model = served.name
        self.answer = self._answer(served)
        try:
            if self.answer is None:
                self.request: TokenizerInput = self._message(request_id)
                self.request.model = served.alias
                if served.base and isinstance(self.request, Request):
                    self.request.adapter = served.name
        except RequestError as error:
            raise self.in_own_terms(error) from None

    def _answer(self, served: Served) -> Mapping[str, Any] | None:
        """Return the whole reply if it needs no other stage. There is then no `request`."""
        return None

    def _message(self, request_id: str) -> TokenizerInput:
        message: TokenizerInput = self.body.message(request_id)
        return message

    def in_own_terms(self, error: RequestError) -> RequestError:
        """Return an error of the core, with its field under this route's name for it."""
        if error.param not in self.field_names:
            return error
        name = self.field_names[error.param]
        message = str(error)
        if message.startswith(f"{error.param}: "):
            message = name + message.removeprefix(error.param)
        return RequestError(message, error.code, name, error.status)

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

    def _message(self, request_id: str) -> Request:
        request: Request = self.body.message(request_id)
        request.default_max_tokens = request.default_max_tokens or self.default_max_tokens
        return request

    def reply(self, result: list[Choice]) -> Mapping[str, Any]:
        raise NotImplementedError
