"""The loop that gives a stage its sockets. Stages themselves only take and return messages."""

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import psutil
import zmq

from minivllm.utils.logs import log
from minivllm.wire.messages import FRONTEND, Epoch, Message, Outgoing, Shutdown
from minivllm.wire.transport import Sockets, Transport, has_frame

CHECK_INTERVAL = 0.5  # seconds between checks of the parent and of signals
FRONTEND_WAIT = 3.0  # seconds that a restarted stage looks for the frontend

# Runs a slow function off the loop, and passes the message that it returns to the stage's `handle`.
Defer = Callable[[Callable[[], Message]], object]
Send = Callable[[Message], None]  # sends to one receiver


class Stage:
    """One process's logic, with no sockets. Times are seconds on a monotonic clock."""

    wake_at = math.inf  # call `flush` then, even if no message has come

    def handle(self, message: Message, now: float) -> list[Outgoing]:
        raise TypeError(f"{type(self).__name__} cannot handle {type(message).__name__}")

    def begin_epoch(self, epoch: Epoch) -> None:
        """Drop every request, since the frontend will send again those that are still open."""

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
    """Notices that whatever started a Procfile entry has died without stopping it."""

    def __init__(self, entry: int) -> None:
        """`entry` is the pid of the frontend, or of a stage's supervisor."""
        self._chain: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            self._chain.append(psutil.Process(entry))
            self._chain.append(parent := psutil.Process(self._chain[0].ppid()))
            # honcho runs each entry from a multiprocessing child, which outlives honcho itself.
            command = parent.cmdline()
            above = parent.parent()
            if above and "multiprocessing.forkserver" in " ".join(command):
                self._chain += filter(None, [above.parent()])
            elif above and (command == above.cmdline() or "--multiprocessing-fork" in command):
                self._chain.append(above)

    def gone(self) -> bool:
        return any(has_ended(each.pid) for each in self._chain)


def has_ended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, OSError):  # no file is left to open, say
        return False


@dataclass
class StageLoop:
    stage: Stage
    transport: Transport
    stop: StopSignal
    parent: Parent
    on_turn: Callable[[], None]  # called about every `CHECK_INTERVAL`, as long as the loop turns

    def __post_init__(self) -> None:
        self._frontend = self.transport.watch(FRONTEND)
        self._began = time.monotonic()
        self._check_at = 0.0

    def run(self) -> int:
        """Run until the frontend says to stop, and return the exit code."""
        stage, transport = self.stage, self.transport
        poller = zmq.Poller()
        for socket in (transport.inbox, self._frontend.monitor):
            poller.register(socket, zmq.POLLIN)
        while True:
            for message in transport.receive_waiting():
                if isinstance(message, Shutdown):
                    return message.exit_code
                transport.send_all(stage.handle(message, now := time.monotonic()))
                if now >= self._check_at:
                    break
            transport.send_all(stage.flush(now := time.monotonic()))
            if now >= self._check_at and (code := self._check(now)) is not None:
                return code
            timeout = max(0, min(stage.wake_at, self._check_at) - time.monotonic())
            if self._frontend.monitor in dict(poller.poll(math.ceil(1000 * timeout))):
                self._check_at = 0

    def _check(self, now: float) -> int | None:
        """A signal counts only while there is no frontend, because the frontend drains first."""
        self._check_at = now + CHECK_INTERVAL
        self.on_turn()
        self.transport.mend()
        frontend = self._frontend
        frontend.update()
        if frontend.connected or (frontend.seen and has_frame(self.transport.inbox)):
            return None
        restarted = self.transport.restarts > 0
        if frontend.seen or (restarted and now - self._began > FRONTEND_WAIT):
            log.error("stopping: the frontend is gone")
            return 1
        if self.parent.gone():
            log.error("stopping: the parent process is gone")
            return 1
        return 0 if self.stop.received and not restarted else None


class Threads:
    """A `Defer` that sends each result to `receiver`, or else to this process."""

    def __init__(
        self,
        transport: Sockets,
        count: int,
        fail: Callable[[BaseException], None],
        receiver: str = "",
    ) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._send = functools.partial(transport.send, receiver or transport.name)
        self._fail = fail
        self._began: dict[int, float] = {}  # each running job's start, by thread
        self._jobs: set[Future[None]] = set()

    def __call__(self, work: Callable[[], Message]) -> None:
        self._jobs.add(job := self._pool.submit(self._run, work))
        job.add_done_callback(self._jobs.discard)

    def longest_job(self) -> float:
        """Return for how many seconds the oldest of the running jobs has run."""
        now = time.monotonic()
        return now - min(self._began.copy().values(), default=now)

    def wait(self) -> None:
        wait(self._jobs.copy())

    def _run(self, work: Callable[[], Message]) -> None:
        self._began[threading.get_ident()] = time.monotonic()
        try:
            self._send(work())
        except BaseException as error:  # Rust panics are not Exceptions
            self._fail(error)
        finally:
            del self._began[threading.get_ident()]
