"""The loop that gives a stage its sockets. Stages themselves only take and return messages."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from minivllm.utils.logs import log
from minivllm.utils.process import Parent, StopSignal
from minivllm.wire.messages import FRONTEND, Epoch, Message, Outgoing, Shutdown
from minivllm.wire.transport import Transport, has_frame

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
