"""uvicorn, behind an acceptor that keeps the connections within their limit."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from minivllm.errors import RequestError
from minivllm.frontend import limits
from minivllm.frontend.http.connections import Connection, Connections
from minivllm.frontend.http.protocol import Http1Protocol
from minivllm.settings import Settings
from minivllm.utils.logs import log

ACCEPTS = 32  # in one turn of the event loop
LONGEST_PAUSE = 0.05  # seconds, of accepting


class HttpServer(uvicorn.Server):
    """A connection is only a socket until it sends something, so a silent one costs little."""

    def __init__(self, app: ASGIApp, settings: Settings, grace: int) -> None:
        """`grace` is how many seconds the last replies get, once `should_exit` is set."""
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=grace,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        super().__init__(config)
        http, grpc = limits.connection_limits(settings)
        self._connections = Connections(http)
        self._attaching: set[asyncio.Task[None]] = set()
        if http + grpc < settings.max_connections:
            log.info("the limit on open files lowers max_connections", to=http + grpc)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own handling would cut streams off without a last event

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._loop = asyncio.get_running_loop()
        assert sockets
        [self._listener] = sockets
        self._listener.setblocking(False)
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # for a client that never reads
            self._listener.setsockopt(socket.IPPROTO_TCP, option, int(1000 * limits.IDLE_TIMEOUT))
        self._listen()

    async def on_tick(self, counter: int) -> bool:
        self._connections.expire()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop.remove_reader(self._listener)
        error = RequestError("the server is shutting down", "shutting_down", status=503)
        waits = (self._connections.first_byte, self._connections.handshake, self._connections.body)
        for connection in [each for wait in waits for each in wait.since]:
            self._connections.drop(connection, error)
        await super().shutdown(sockets)

    def _listen(self) -> None:
        if not self.should_exit:
            self._loop.add_reader(self._listener, self._accept)

    def _pause(self, seconds: float) -> None:
        """Leave new connections in the kernel's backlog."""
        self._loop.remove_reader(self._listener)
        self._loop.call_later(min(seconds, LONGEST_PAUSE), self._listen)

    def _accept(self) -> None:
        for _ in range(ACCEPTS):
            if seconds := self._connections.room_in():
                return self._pause(seconds)
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # no file or no memory is left
                return self._pause(LONGEST_PAUSE)
            self._connections.add(connection := Connection(partial(self._close, client)))
            self._loop.add_reader(client.fileno(), self._wake, client, connection)

    def _close(self, client: socket.socket, _: RequestError) -> bool:
        self._loop.remove_reader(client.fileno())
        client.close()
        return True

    def _wake(self, client: socket.socket, connection: Connection) -> None:
        def attach() -> None:
            self._attaching.add(task := self._loop.create_task(self._attach(client, connection)))
            task.add_done_callback(self._attaching.discard)

        self._loop.remove_reader(client.fileno())
        connection.drop = partial(_hang_up, client)
        self._connections.expect(connection, self._connections.handshake)
        self._connections.pace(attach)

    async def _attach(self, client: socket.socket, connection: Connection) -> None:
        make = partial(Http1Protocol, self.config, self.server_state, self._connections, connection)
        try:
            await self._loop.connect_accepted_socket(make, client, ssl=self.config.ssl)
        except OSError:  # the handshake failed
            client.close()
            self._connections.forget(connection)


def _hang_up(client: socket.socket, _: RequestError) -> bool:
    """End a connection that may have a transport by now, which then closes the socket."""
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    return True
