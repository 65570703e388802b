"""uvicorn, behind an acceptor that keeps the connections within their limit."""

import asyncio
import contextlib
import select
import socket
from collections.abc import Iterator
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from minivllm.errors import RequestError
from minivllm.frontend import limits
from minivllm.frontend.http.connections import Connection, Connections, turn
from minivllm.frontend.http.protocol import Http1Protocol
from minivllm.settings import Settings
from minivllm.utils.logs import log

WAKES = 16  # connections that get a protocol in one turn of the event loop
PARK_AFTER = 2  # seconds between requests
LONGEST_PAUSE = 0.05  # seconds, of accepting


class HttpServer(uvicorn.Server):
    """A silent connection is *parked*: it is only a socket, in a poller of our own.

    It then costs little memory, and thousands that speak or leave at once are taken in turns.
    """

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
            timeout_keep_alive=PARK_AFTER,
            timeout_graceful_shutdown=grace,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        super().__init__(config)
        self._connections = Connections(limits.http_connections(settings))
        self._poller = select.epoll()
        self._parked: dict[int, tuple[socket.socket, Connection]] = {}  # by descriptor
        self._attaching: set[asyncio.Task[None]] = set()
        if (most := limits.most_connections(settings)) < settings.max_connections:
            log.info("the limit on open files lowers max_connections", to=most)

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
        self._loop.add_reader(self._poller.fileno(), self._wake)
        self._listen()

    async def on_tick(self, counter: int) -> bool:
        self._connections.expire()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop.remove_reader(self._listener)
        self._loop.remove_reader(self._poller.fileno())
        error = RequestError("the server is shutting down", "shutting_down", status=503)
        for connection in [each for each in self._connections.open if each.wait]:
            self._connections.drop(connection, error)
        await super().shutdown(sockets)
        self._poller.close()

    def _listen(self) -> None:
        if not self.should_exit:
            self._loop.add_reader(self._listener, self._accept)

    def _pause(self, seconds: float) -> None:
        """Leave new connections in the kernel's backlog."""
        self._loop.remove_reader(self._listener)
        self._loop.call_later(min(seconds, LONGEST_PAUSE), self._listen)

    def _accept(self) -> None:
        for _ in turn():
            if seconds := self._connections.room_in():
                return self._pause(seconds)
            try:
                client, _address = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # no file or no memory is left
                return self._pause(LONGEST_PAUSE)
            self._connections.add(connection := Connection(partial(_hang_up, client)))
            self._park(connection, client)

    def _park(self, connection: Connection, client: socket.socket) -> None:
        connection.drop = partial(self._close, client)
        self._parked[client.fileno()] = (client, connection)
        self._poller.register(client, select.EPOLLIN | select.EPOLLRDHUP)

    def _unpark(self, client: socket.socket) -> None:
        self._poller.unregister(client)
        del self._parked[client.fileno()]

    def _close(self, client: socket.socket, _: RequestError | None = None) -> bool:
        self._unpark(client)
        client.close()
        return True

    def _wake(self) -> None:
        """Give a protocol to some of the parked connections that have spoken."""
        for (descriptor, events), _ in zip(self._poller.poll(0, WAKES), turn(), strict=False):
            client, connection = self._parked[descriptor]
            if events != select.EPOLLIN and not _has_data(client):  # it has left
                self._close(client)
                self._connections.forget(connection)
                continue
            self._unpark(client)
            connection.drop = partial(_hang_up, client)
            self._connections.expect(connection, self._connections.handshake)
            self._attaching.add(task := self._loop.create_task(self._attach(client, connection)))
            task.add_done_callback(self._attaching.discard)

    async def _attach(self, client: socket.socket, connection: Connection) -> None:
        def make() -> Http1Protocol:
            state = (self.config, self.server_state)
            return Http1Protocol(*state, self._connections, connection, self._park)

        try:
            await self._loop.connect_accepted_socket(make, client, ssl=self.config.ssl)
        except OSError:  # the handshake failed
            client.close()
            self._connections.forget(connection)


def _has_data(client: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    return False


def _hang_up(client: socket.socket, _: RequestError) -> bool:
    """End a connection that may have a transport by now, which then closes the socket."""
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    return True
