"""Run a request for as long as its client stays, and send its reply whole or as events."""

import asyncio
import time

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from minivllm.errors import RequestError
from minivllm.frontend import formats
from minivllm.frontend.gateway import Gateway, client_left
from minivllm.frontend.reply import Reply
from minivllm.wire.messages import Request

KEEP_ALIVE = 10.0  # seconds of silence before a comment, so that proxies keep the stream open
SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: formats.Json, status: int = 200) -> Response:
    return Response(formats.to_bytes(content), status, media_type="application/json")


def error_response(error: RequestError) -> Response:
    response = json_response(formats.error_json(error), error.status)
    if error.status == 503:
        response.headers["retry-after"] = "1"
    return response


class Generation(Response):
    """Submits in `__call__`, so that one `finally` covers every way in which the exchange ends."""

    def __init__(
        self, gateway: Gateway, request: Request, form: formats.Format, stream: bool
    ) -> None:
        super().__init__()
        self._gateway, self._request, self._format, self._stream = gateway, request, form, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = self._gateway.submit(self._request)
        except RequestError as error:
            return await error_response(error)(scope, receive, send)
        watcher = asyncio.create_task(self._watch(reply, receive))
        try:
            # No status line until the request has started, so that a refusal is a real status.
            while not (reply.started or reply.error):
                await reply.change()
            if self._stream and reply.started:
                await self._send_events(reply, send)
            else:
                await (await self._whole(reply))(scope, receive, send)
        finally:
            watcher.cancel()
            self._gateway.close(reply)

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
        pieces: list[str] = []
        while True:
            pieces += self._gateway.take(reply)
            if reply.ending:
                return json_response(self._format.whole("".join(pieces), reply.ending))
            if reply.error:
                return error_response(reply.error)
            await reply.change()

    async def _send_events(self, reply: Reply, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": SSE_HEADERS})
        index, sent_at = 0, time.monotonic()
        while True:
            pieces, over = self._gateway.take(reply), reply.over
            events = [
                self._format.token(text, index + i, reply.ending if i == len(pieces) - 1 else None)
                for i, text in enumerate(pieces)
            ]
            index += len(pieces)
            if reply.error:
                events.append(formats.event(formats.error_json(reply.error)))
            if events or time.monotonic() - sent_at >= KEEP_ALIVE:
                body, sent_at = b"".join(events) or b": waiting\n\n", time.monotonic()
                await send({"type": "http.response.body", "body": body, "more_body": not over})
            if over:
                return
            await reply.change()
