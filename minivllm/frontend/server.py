"""The frontend's process: uvicorn and the ring on one event loop, from start to shutdown."""

import asyncio
import contextlib
import ipaddress
import secrets
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil
import zmq

from minivllm.errors import RequestError
from minivllm.frontend.gateway import Gateway
from minivllm.frontend.http.app import create_app
from minivllm.frontend.http.server import HttpServer
from minivllm.settings import Settings
from minivllm.utils import host
from minivllm.utils.logs import log
from minivllm.utils.process import Parent, StopSignal, has_ended
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.loop import CHECK_INTERVAL
from minivllm.wire.transport import Transport

if TYPE_CHECKING:
    from minivllm.frontend.grpc.server import GrpcServer
    from minivllm.tracing.spans import Spans

GRACE = 1  # seconds for last events to reach their clients, and again for the stages to exit
WRITES_PER_SECOND = 8000  # to all streams together
SHORTEST_REST, LONGEST_REST = 0.005, 0.05  # seconds


@dataclass
class Frontend:
    settings: Settings
    transport: Transport
    parent: Parent
    folder: RunFolder
    spans: "Spans | None"

    def __post_init__(self) -> None:
        self._admin_key = self.settings.admin_key or secrets.token_urlsafe(32)
        self._lifelines = {s: self.transport.watch(s) for s in m.STAGES if s != m.FRONTEND}
        self._gateway = Gateway(self.settings, self.transport.send, spans=self.spans)
        self._failure: str | None = None
        self._stop_at = float("inf")  # the end of the drain
        self._changed = asyncio.Event()

    async def run(self, listener: socket.socket, early: StopSignal) -> int:
        """Serve until told to stop, or until a stage is lost. Return the exit code."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._on_signal)
        if early.received:
            self._on_signal()
        _on_readable(self.transport.inbox, self._receive_and_rest)
        for lifeline in self._lifelines.values():
            _on_readable(lifeline.monitor, self._check_stages)

        host.allow_many_files()
        loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not loopback and not self._gateway.keys.required:
            log.warning("anyone who can reach this machine can use the server; set api_key")
        grpc = await self._start_grpc()
        app = create_app(self._gateway, self.settings, loopback, self._admin_key)
        http = HttpServer(app, self.settings, GRACE)
        host.keep_pauses_short()
        host.return_large_blocks()
        serving = asyncio.create_task(http.serve([listener]))
        announcing = asyncio.create_task(self._announce())
        with self.folder.offer_admin_key(None if self.settings.admin_key else self._admin_key):
            await self._until_stopped()
        announcing.cancel()
        exit_code = 1 if self._failure else 0
        self._end_replies()
        http.should_exit = True
        if grpc:
            await grpc.stop(GRACE)
        await serving
        await self._stop_stages(exit_code)
        self.folder.sweep(self._lifelines)
        return exit_code

    async def _start_grpc(self) -> "GrpcServer | None":
        if not self.settings.grpc_port:
            return None
        host.require_extra("grpc", "grpc_port")
        from minivllm.frontend.grpc.server import GrpcServer

        server = GrpcServer(self._gateway, self.settings, self.settings.grpc_port)
        await server.start()
        return server

    async def _announce(self) -> None:
        await self._gateway.ready.wait()
        log.info(f"minivllm is ready at {self.settings.url}", model=self.settings.model)

    async def _until_stopped(self) -> None:
        gateway = self._gateway
        while not self._failure and time.monotonic() < self._stop_at:
            if gateway.stopping and not gateway.replies:
                return
            pause = 0.05 if gateway.stopping else CHECK_INTERVAL
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), pause)
            self._changed.clear()
            if self.parent.gone():
                self._fail("the parent process is gone")
            self.transport.mend()
            gateway.recovery.advance(time.monotonic())
            self._check_stages()

    def _receive_and_rest(self) -> None:
        """Read the inbox. With many streams, pause, so that each costly write has more tokens."""
        if (rest := min(LONGEST_REST, self._receive() / WRITES_PER_SECOND)) >= SHORTEST_REST:
            loop = asyncio.get_running_loop()
            loop.remove_reader(self.transport.inbox.fileno())
            loop.call_later(rest, _on_readable, self.transport.inbox, self._receive_and_rest)

    def _receive(self) -> int:
        """Handle the waiting messages, and return about how many streams have more to write."""
        streams = 0
        for message in self.transport.receive_waiting():
            if isinstance(message, m.Deltas):
                streams = max(streams, min(len(message.items), len(self._gateway.replies)))
            if isinstance(message, m.Fatal):
                self._fail(message.reason)
            else:
                self._gateway.handle(message)
        if failure := self._gateway.recovery.failure:
            self._fail(failure)
        return streams

    def _check_stages(self) -> None:
        """A lost stage comes back, unless its supervisor is lost too or has given up."""
        gateway = self._gateway
        for name, lifeline in self._lifelines.items():
            lifeline.update()
            hello = gateway.recovery.stages.get(name)
            lost = hello and not lifeline.connected and has_ended(hello.supervisor)
            if lost and (gateway.replies or not gateway.stopping):
                self._fail(f"the {name} has died, and cannot be restarted")

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._changed.set()

    def _on_signal(self) -> None:
        """The first signal starts the drain, and a second ends it."""
        wait = 0 if self._gateway.stopping else self.settings.drain_timeout_s
        self._gateway.stopping = True
        self._stop_at = time.monotonic() + wait
        for reply in self._gateway.replies.values():
            if isinstance(reply.request, m.Admin):  # no change outlives the server anyway
                self._gateway.fail(reply, _shutting_down())
        if wait and self._gateway.replies:
            log.info("finishing open requests", count=len(self._gateway.replies), at_most_s=wait)
        self._changed.set()

    def _end_replies(self) -> None:
        self._gateway.stopping = True
        error = _shutting_down()
        if self._failure:
            log.error(self._failure)
            error = RequestError(f"the server failed: {self._failure}", "engine_failed", status=500)
        for reply in self._gateway.replies.values():
            self._gateway.fail(reply, error)

    async def _stop_stages(self, exit_code: int) -> None:
        self.transport.send_all((name, m.Shutdown(exit_code)) for name in self._lifelines)
        give_up = time.monotonic() + GRACE
        while time.monotonic() < give_up:
            if not any(line.connected for line in self._lifelines.values()):
                return
            await asyncio.sleep(0.01)
        for name, hello in self._gateway.recovery.stages.items():
            with contextlib.suppress(psutil.Error):  # a stopped stage could not remove its files
                if self._lifelines[name].connected:
                    psutil.Process(hello.pid).resume()


def _shutting_down() -> RequestError:
    return RequestError("the server is shutting down", "shutting_down", status=503)


def _on_readable(source: "zmq.Socket[bytes]", drain: Callable[[], None]) -> None:
    """Call `drain` when there are messages. ZeroMQ signals only changes, so it must take all."""
    loop = asyncio.get_running_loop()
    loop.add_reader(source.fileno(), drain)
    loop.call_soon(drain)
