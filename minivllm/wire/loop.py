"""The loop that gives a stage its sockets. Stages themselves only take and return messages."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil
import zmq

from minivllm.utils.logs import log
from minivllm.wire.messages import FRONTEND, Fatal, Message, Outgoing, Shutdown
from minivllm.wire.transport import Sockets, Transport

CHECK_INTERVAL = 0.5  # seconds between checks of the parent and of signals

# Runs a slow function off the loop, and passes the message that it returns to the stage's `handle`.
Defer = Callable[[Callable[[], Message]], object]
Send = Callable[[Message], None]  # sends to one receiver


class Stage:
    """One process's logic, with no sockets. Times are seconds on a monotonic clock."""

    wake_at = math.inf  # call `flush` then, even if no message has come

    def handle(self, message: Message, now: float) -> list[Outgoing]:
        raise TypeError(f"{type(self).__name__} cannot handle {type(message).__name__}")

    def flush(self, now: float) -> list[Outgoing]:
        """Run once the inbox is empty, so that messages that came together are batched."""
        return []


class StopSignal:
    """A flag that SIGTERM and SIGINT set, in place of ending the process."""

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "received", True))


class Parent:
    """Notices that whatever started this process has died without stopping it."""

    def __init__(self) -> None:
        self._pid = os.getppid()
        self._launcher: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            # honcho runs each entry from a multiprocessing child, which outlives honcho itself.
            parent = psutil.Process(self._pid)
            command = parent.cmdline()
            above = parent.parent()
            if above and "multiprocessing.forkserver" in " ".join(command):
                self._launcher = above.parent()
            elif above and (command == above.cmdline() or "--multiprocessing-fork" in command):
                self._launcher = above

    def gone(self) -> bool:
        try:
            dead = self._launcher is not None and self._launcher.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            dead = True
        return dead or os.getppid() != self._pid


def run_stage(stage: Stage, transport: Transport, stop: StopSignal, parent: Parent) -> int:
    """Run until the frontend says to stop, and return the exit code.

    A signal counts only while there is no frontend, because the frontend drains first.
    """
    frontend = transport.watch(FRONTEND)
    poller = zmq.Poller()
    for socket in (transport.inbox, frontend.monitor):
        poller.register(socket, zmq.POLLIN)
    check_at = 0.0
    while True:
        for message in transport.receive_waiting():
            if isinstance(message, Shutdown):
                return message.exit_code
            transport.send_all(stage.handle(message, time.monotonic()))
        now = time.monotonic()
        transport.send_all(stage.flush(now))
        if now >= check_at:
            check_at = now + CHECK_INTERVAL
            frontend.update()
            if frontend.lost or (not frontend.seen and parent.gone()):
                lost = FRONTEND if frontend.lost else "parent process"
                log.error(f"stopping: the {lost} is gone")
                return 1
            if stop.received and not frontend.seen:
                return 0
        timeout = max(0, min(stage.wake_at, check_at) - time.monotonic())
        if frontend.monitor in dict(poller.poll(math.ceil(1000 * timeout))):
            check_at = 0


def defer_to_threads(
    transport: Sockets,
    threads: int,
    receiver: str = "",
    fail: Callable[[BaseException], None] | None = None,
) -> Defer:
    """Send each result to `receiver` or to this process. Errors go to `fail` or stop the server."""
    pool = ThreadPoolExecutor(threads)

    def run(work: Callable[[], Message]) -> None:
        try:
            transport.send(receiver or transport.name, work())
        except BaseException as error:  # Rust panics are not Exceptions
            if fail:
                return fail(error)
            log.exception("a background job failed")
            transport.send(FRONTEND, Fatal(f"the {transport.name} failed: {type(error).__name__}"))

    return lambda work: pool.submit(run, work)
