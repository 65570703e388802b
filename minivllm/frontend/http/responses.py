"""Run a request for as long as its client stays, and send its reply whole or as a stream."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from minivllm.api.dialects.base import Endpoint, StreamWriter, encode_json
from minivllm.api.endpoints import dialect_of
from minivllm.errors import RequestError
from minivllm.frontend.gateway import LARGE_REPLY, Gateway, client_left
from minivllm.frontend.intake import detached
from minivllm.frontend.reply import Reply

KEEP_ALIVE = 10.0  # seconds of silence before a keep-alive, so that proxies leave the stream open
UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
JSON = "application/json"
# Without a header the SDKs send these again, to kill more workers or to wait as long once more.
NOT_TO_RETRY = ("request_failed", "queue_timeout", "not_finite")


def json_response(content: Mapping[str, Any], status: int = 200) -> Response:
    return Response(encode_json(content), status, media_type=JSON)


def error_response(error: RequestError, scope: Scope) -> Response:
    """Answer with an error, in the shape of the caller's dialect."""
    dialect = dialect_of(scope["path"], Headers(scope=scope))
    response = json_response(dialect.error(error), error.status)
    if error.status in (429, 503):
        response.headers["retry-after"] = str(error.retry_after)
    if error.code in NOT_TO_RETRY:
        response.headers["x-should-retry"] = "false"
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


def _encode_answer(reply: Mapping[str, Any]) -> bytes:
    """Encode a reply whose long lists are JSON already."""
    raw = {name: msgspec.Raw(each) for name, each in reply.items() if isinstance(each, bytes)}
    return msgspec.json.encode({**reply, **raw}) if raw else encode_json(reply)


@dataclass
class Exchange:
    """A response that submits its own request, so that one `finally` covers every way to end."""

    gateway: Gateway
    endpoint: Endpoint
    writer: StreamWriter | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = (f"POST {scope['path']}", Headers(scope=scope), scope["caller"])
        streaming: StreamWriter | None = None
        try:
            with self.gateway.exchange(self.endpoint.request, *origin) as reply:
                watcher = asyncio.create_task(self._watch(reply, receive))
                try:
                    await reply.start(lambda: self._waited_too_long(reply))
                    if streaming := self.writer:
                        return await self._stream(reply, streaming, scope, send)
                    await Response(await self._whole(reply), media_type=JSON)(scope, receive, send)
                finally:
                    watcher.cancel()
        except RequestError as raised:
            error = self.endpoint.in_own_terms(detached(raised))
            if streaming:
                await send({"type": "http.response.body", "body": streaming.error(error)})
            else:
                await error_response(error, scope)(scope, receive, send)

    def _waited_too_long(self, reply: Reply) -> bool:
        """Return whether a stream's status line should go out before its request has started.

        Until then a refusal is a real status. But a client gives up on a silent server.
        """
        late = self.gateway.clock() - reply.arrived >= KEEP_ALIVE
        return late and self.writer is not None and self.gateway.queue_is_patient()

    async def _watch(self, reply: Reply, receive: Receive) -> None:
        """Wake the reply now and then, and fail it when its client leaves."""
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE / 2):
                    if (await receive())["type"] == "http.disconnect":
                        return self.gateway.fail(reply, client_left())
            except TimeoutError:
                reply.wake()

    async def _whole(self, reply: Reply) -> bytes:
        if reply.answer is not None:
            return _encode_answer(self.endpoint.reply(reply.answer))
        result = await self.gateway.gather(reply)
        if reply.taken_bytes > LARGE_REPLY:
            return await asyncio.to_thread(lambda: encode_json(self.endpoint.reply(result), True))
        return encode_json(self.endpoint.reply(result))

    async def _stream(self, reply: Reply, writer: StreamWriter, scope: Scope, send: Send) -> None:
        """Send the deltas as they come. The reply's error is raised after those before it."""
        headers = [(b"content-type", writer.content_type.encode()), *UNBUFFERED]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        send = scope["send_body"]
        first = writer.start(reply.prompt_tokens, reply.cached_tokens)
        if first := first + (b"" if reply.started else writer.keep_alive()):
            await send({"type": "http.response.body", "body": first, "more_body": True})
        sent_at = time.monotonic()
        while True:
            deltas = self.gateway.take(reply)
            body = b"".join([writer.delta(i, delta, reply.prompt_tokens) for i, delta in deltas])
            if reply.over and not reply.error:
                await send({"type": "http.response.body", "body": body + writer.end()})
                return
            if body or time.monotonic() - sent_at >= KEEP_ALIVE:
                body = body or writer.keep_alive()
                sent_at = time.monotonic()
                await send({"type": "http.response.body", "body": body, "more_body": True})
            if not reply.deltas:  # some may have come while we sent
                if reply.error:
                    raise reply.error
                if not reply.over:
                    await reply.change()
