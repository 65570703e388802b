"""Run a request for as long as its client stays, and send its reply whole or as events."""

import asyncio
import io
import json
import time
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from minivllm.api.endpoints import Call
from minivllm.api.events import Events
from minivllm.api.formats import error_json
from minivllm.errors import RequestError
from minivllm.frontend.gateway import LARGE_REPLY, Gateway, client_left
from minivllm.frontend.http.sse import EventWriter, event
from minivllm.frontend.reply import Reply

KEEP_ALIVE = 10.0  # seconds of silence before a comment, so that proxies keep the stream open
SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def json_response(content: Mapping[str, Any], status: int = 200) -> Response:
    return Response(_ENCODER.encode(content), status, media_type="application/json")


def error_response(error: RequestError) -> Response:
    response = json_response(error_json(error), error.status)
    if error.status == 503:
        response.headers["retry-after"] = "1"
    if error.code == "request_failed":  # or the openai SDK would send it to kill more workers
        response.headers["x-should-retry"] = "false"
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


def _encode_gently(content: Mapping[str, Any]) -> Response:
    """For a thread: the faster encoder would hold the GIL from start to end."""
    text = io.StringIO()
    text.writelines(_ENCODER.iterencode(content))
    return Response(text.getvalue(), media_type="application/json")


class Exchange(Response):
    """Submits in `__call__`, so that one `finally` covers every way in which the exchange ends."""

    def __init__(self, gateway: Gateway, call: Call, events: Events | None) -> None:
        super().__init__()
        self._gateway, self._call, self._events = gateway, call, events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            route, headers = f"POST {self._call.path}", Headers(scope=scope)
            with self._gateway.exchange(self._call.message, route, headers) as reply:
                watcher = asyncio.create_task(self._watch(reply, receive))
                try:
                    await reply.start()  # no status line before that, so a refusal is a real status
                    if self._events:
                        return await self._send_events(reply, self._events, scope, send)
                    await (await self._whole(reply))(scope, receive, send)
                finally:
                    watcher.cancel()
        except RequestError as error:
            await error_response(error)(scope, receive, send)

    async def _watch(self, reply: Reply, receive: Receive) -> None:
        """Wake the reply now and then, and fail it when its client leaves."""
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE / 2):
                    if (await receive())["type"] == "http.disconnect":
                        return self._gateway.fail(reply, client_left())
            except TimeoutError:
                reply.wake()

    async def _whole(self, reply: Reply) -> Response:
        if reply.answer is not None:
            return json_response(reply.answer)
        choices = await self._gateway.gather(reply)
        if reply.taken_bytes > LARGE_REPLY:
            return await asyncio.to_thread(lambda: _encode_gently(self._call.reply(choices)))
        return json_response(self._call.reply(choices))

    async def _send_events(self, reply: Reply, events: Events, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": SSE_HEADERS})
        send, write, sent_at = scope["send_body"], EventWriter(events).write, time.monotonic()
        while True:
            deltas, over = self._gateway.take(reply), reply.over
            lines = [write(index, delta, reply.prompt_tokens) for index, delta in deltas]
            if reply.error:
                lines.append(event(error_json(reply.error)))
            elif over and self._call.path.startswith("/v1/"):
                lines.append(b"data: [DONE]\n\n")
            if lines or time.monotonic() - sent_at >= KEEP_ALIVE:
                body, sent_at = b"".join(lines) or b": waiting\n\n", time.monotonic()
                await send({"type": "http.response.body", "body": body, "more_body": not over})
            if over:
                return
            if not (reply.deltas or reply.over):  # some may have come while we sent
                await reply.change()
