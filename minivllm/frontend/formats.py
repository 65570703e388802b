"""The JSON of replies, events and errors, in OpenAI's form and in the native one."""

import json
import time
from typing import Any, Protocol

from minivllm.errors import RequestError
from minivllm.wire.messages import Ending, Request

Json = dict[str, Any]
# Escaped to ASCII: some SSE clients also split lines at U+2028 and U+0085.
_dumps = json.JSONEncoder(separators=(",", ":")).encode


def to_bytes(content: Json) -> bytes:
    return _dumps(content).encode()


def event(content: Json) -> bytes:
    return b"data: %s\n\n" % to_bytes(content)


def error_json(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": str(error), "type": kind, "code": error.code, "param": error.param}
    }


def _usage(ending: Ending) -> Json:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.completion_tokens,
        "total_tokens": ending.prompt_tokens + ending.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": ending.cached_tokens},
    }


def _head(request: Request, model: str) -> Json:
    return {
        "id": request.id,
        "object": "text_completion",
        "created": int(time.time()),
        "model": model,
    }


def _choices(text: str, reason: str | None) -> Json:
    return {"choices": [{"index": 0, "text": text, "logprobs": None, "finish_reason": reason}]}


class Format(Protocol):
    def whole(self, text: str, ending: Ending) -> Json: ...

    def token(self, text: str, index: int, ending: Ending | None) -> bytes:
        """The events for one token; `ending` comes with the last."""


class OpenAIFormat:
    def __init__(self, request: Request, model: str, include_usage: bool) -> None:
        self._head, self._include_usage = _head(request, model), include_usage

    def whole(self, text: str, ending: Ending) -> Json:
        return self._chunk(text, ending) | {"usage": _usage(ending)}

    def token(self, text: str, index: int, ending: Ending | None) -> bytes:
        events = event(self._chunk(text, ending))
        if ending is None:
            return events
        if self._include_usage:
            events += event(self._head | {"choices": [], "usage": _usage(ending)})
        return events + b"data: [DONE]\n\n"

    def _chunk(self, text: str, ending: Ending | None) -> Json:
        reason = ending.reason.removesuffix("_sequence") if ending else None
        return self._head | _choices(text, reason)


class NativeFormat:
    def __init__(self, request: Request, model: str) -> None:
        self._head, self._id, self._seed = _head(request, model), request.id, request.seed

    def whole(self, text: str, ending: Ending) -> Json:
        extras = {"text": text, "generated": text, "tokens_generated": ending.completion_tokens}
        return self._head | _choices(text, ending.reason) | extras | self._summary(ending)

    def token(self, text: str, index: int, ending: Ending | None) -> bytes:
        content: Json = {"id": self._id, "token": text, "index": index, "finish_reason": None}
        if ending:
            content |= {"finish_reason": ending.reason} | self._summary(ending)
        return event(content)

    def _summary(self, ending: Ending) -> Json:
        return {"usage": _usage(ending), "seed": self._seed}
