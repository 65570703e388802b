"""uvicorn's HTTP/1.1, with limits on a client's time and bytes, and with no upgrades."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

import httptools
from uvicorn.config import Config
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from minivllm.errors import RequestError
from minivllm.frontend import limits
from minivllm.frontend.http.connections import Connection, Connections, Wait
from minivllm.frontend.http.responses import error_response

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_PIPELINED = 64  # requests that wait behind the one being answered


class PacedFlow(FlowControl):
    """Uploads take turns to be read, since hundreds at once would hold up the loop."""

    def __init__(self, transport: asyncio.Transport, connections: Connections) -> None:
        super().__init__(transport)
        self._connections = connections

    def resume_reading(self) -> None:
        if self.read_paused:
            self._connections.pace(self._resume)

    def _resume(self) -> None:
        if not self._transport.is_closing():
            super().resume_reading()


class Http1Protocol(HttpToolsProtocol):
    """Tells `Connections` what it waits for. A request that must end has a `refusal` in its scope.

    Every upgrade is declined, such as the `h2c` of Java's client. The parser takes what follows
    such a head for the new protocol, so the request is parsed again without its `Upgrade`.
    """

    def __init__(
        self,
        config: Config,
        state: ServerState,
        connections: Connections,
        connection: Connection,
        park: Callable[[Connection, socket.socket], None],
    ) -> None:
        # The parser calls this for each chunk, and a body may have millions: no Python runs then.
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # type: ignore[method-assign, assignment]
        super().__init__(config, state, {})
        self._connections = connections
        self._connection = connection
        self._park = park
        self._parked = False  # the connection has gone on without this protocol
        self._reading: Wait | None = None  # the part of a request that has begun
        self._head_bytes = 0  # since the last of a body, so that trailers count too
        self._body_began = 0.0
        self._unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = PacedFlow(transport, self._connections)
        self._connection.drop = self._drop

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        if not self._parked:
            self._connections.forget(self._connection)

    def data_received(self, data: bytes) -> None:
        if self.transport.is_closing():
            return
        self._unset_keepalive_if_required()
        try:
            self._head_bytes += len(data)
            self._feed(data)
            self._pass_on_body()
            self._check_limits()
        except RequestError as error:
            return self._connections.drop(self._connection, error)
        if len(data) > HIGH_WATER_LIMIT and not self.flow.read_paused:  # a refused body goes on
            self.flow.pause_reading()
            self.flow.resume_reading()
        self._note_wait()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._reading = self._connections.head

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            raise _head_too_large()
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES and len(self._head()) > MAX_HEAD_BYTES:
            raise _head_too_large()
        if len(self.pipeline) >= MAX_PIPELINED:
            raise RequestError(f"over {MAX_PIPELINED} requests are pipelined")
        if not self.parser.should_upgrade():
            self.scope["refusal"] = self._connections.refusal()  # type: ignore[typeddict-unknown-key]
            super().on_headers_complete()
            self._reading = self._connections.body
            self._body_began = time.monotonic()
            self._head_bytes = 0

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._pass_on_body()
            super().on_message_complete()
            self._reading = None
            self._head_bytes = 0

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self.cycle.body.clear()  # what was read of a refused body
        super().on_response_complete()
        self._note_wait()

    def timeout_keep_alive_handler(self) -> None:
        if self.scheme == "http":  # TLS has state in the transport
            self._connections.pace(self._park_if_idle)

    def _park_if_idle(self) -> None:
        transport = self.transport
        unused = not (transport.is_closing() or transport.get_write_buffer_size())
        if unused and self._connection.wait is self._connections.idle:
            with contextlib.suppress(OSError):  # no file is left
                own = transport.get_extra_info("socket")
                self._park(self._connection, socket.fromfd(own.fileno(), own.family, own.type))
                self._parked = True
                transport.abort()

    def _feed(self, data: bytes) -> None:
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    raise RequestError("CONNECT is not supported") from None
                data = self._head() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, RequestError):
                    raise error.__context__ from None
                raise RequestError("this is not a valid HTTP request") from None

    def _pass_on_body(self) -> None:
        if self._chunks:
            super().on_body(b"".join(self._chunks))
            self._chunks.clear()
            self._head_bytes = 0

    def _check_limits(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            raise _head_too_large()
        late = time.monotonic() - self._body_began > limits.UPLOAD_TIMEOUT
        if late and self._connection.wait is self._reading is self._connections.body:
            raise limits.timed_out("the whole body", limits.UPLOAD_TIMEOUT)

    def _note_wait(self) -> None:
        """Only a body's time starts again with each byte."""
        cycle, uploading = self.cycle, self._reading is self._connections.body
        answering = cycle and not cycle.response_complete
        if self.pipeline or (answering and (cycle.response_started or not uploading)):
            wait = None
        else:
            wait = self._reading or (self._connections.idle if cycle else self._connection.wait)
        if uploading or wait is not self._connection.wait:
            self._connections.expect(self._connection, wait)

    def _drop(self, error: RequestError) -> bool:
        """Close the connection. A request that has begun, and has no answer yet, is told why."""
        unsent = self.transport.get_write_buffer_size()
        if error.status in (408, 503) and unsent not in (0, self._unsent):
            self._unsent = unsent
            return False
        in_body = self._reading is self._connections.body
        if in_body:
            self.scope["refusal"] = error  # type: ignore[typeddict-unknown-key]
            can_answer = not (self.pipeline or self.cycle.response_started)
        else:
            begun = self._reading or error.status not in (408, 503)
            can_answer = bool(begun) and (not self.cycle or self.cycle.response_complete)
        if can_answer and not self.transport.is_closing():
            self.transport.write(_as_bytes(error, self.scope["path"] if in_body else ""))
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()
        self.loop.call_soon(self.transport.abort)  # after the write, without waiting for the peer
        return True

    def _head(self) -> bytes:
        """Return the request's head, without its `Upgrade`."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])


def _head_too_large() -> RequestError:
    message = f"the request's head is over {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers"
    return RequestError(message, "head_too_large", status=431)


def _as_bytes(error: RequestError, path: str) -> bytes:
    response = error_response(error, {"path": path, "headers": []})
    headers = [b"%b: %b\r\n" % each for each in (*response.raw_headers, (b"connection", b"close"))]
    return b"".join([STATUS_LINE[error.status], *headers, b"\r\n", response.body])
