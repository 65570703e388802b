"""The two ends of the link between the scheduler and a worker on another machine.

The worker listens, so the server's machine opens no port for it.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import zmq
from msgspec.structs import replace

from minivllm.errors import MinivllmError
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.curve import Identity, address, admit_only
from minivllm.wire.folder import RunFolder
from minivllm.wire.parts import Message
from minivllm.wire.post import Post, waiting_frames

ALONE_FOR = 20  # seconds that a worker waits for the scheduler to be connected


class WorkerEnd:
    """A worker's sockets, in place of a `Post`. All that it sends goes to the scheduler."""

    def __init__(self, order: m.Spawn, fail: Callable[[BaseException], None]) -> None:
        self.name, self._fail, self._lock = order.child, fail, threading.Lock()
        self._context, identity = zmq.Context(), Identity()
        self._context.sndhwm = self._context.rcvhwm = 0
        self._guard = admit_only(self._context, order.callers)
        sockets = [self._context.socket(kind) for kind in (zmq.PULL, zmq.PUSH, zmq.DEALER)]
        self.inbox, self._outbox, self.to_shelf = sockets
        self._outbox.sndtimeo = 1000 * ALONE_FOR
        ports = (identity.listen(socket, order.host) for socket in sockets)
        self.door = m.Door(order.host, identity.key, *ports)

    def send(self, receiver: str, message: Message) -> None:
        frame = codec.encode(message)
        with self._lock:
            try:
                self._outbox.send(frame)
            except zmq.Again:
                where = address(self.door.host, self.door.outbox)
                cause = f"the {receiver} is not connected to {self.name} at {where}"
                self._fail(MinivllmError(f"{cause}; a firewall may be in the way"))

    def close(self, linger: float = 0.2) -> None:
        self._guard.stop()
        self._context.destroy(int(1000 * linger))


class SchedulerEnd(Post):
    """A `Post` that connects to each worker as it is spawned, so the stage sees no difference."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        super().__init__(folder, name)
        self._identity = Identity()
        self._doors: dict[str, m.Door] = {}

    def send(self, receiver: str, message: Message) -> None:
        if isinstance(message, m.Spawn):
            message = replace(message, callers=[self._identity.key])
        if receiver in m.STAGES or receiver in self._doors:
            try:
                super().send(receiver, message)
            except zmq.Again:  # the connection broke; with no heartbeats it will be replaced
                self._hang_up(receiver)
        if isinstance(message, m.HangUp):
            self._hang_up(receiver)

    def receive_waiting(self) -> Iterator[Message]:
        for frame in waiting_frames(self.inbox):
            match message := codec.decode(frame):
                case m.Spawned(child, _, m.Door() as door):
                    self._call(child, door)
                case m.Exited(child):
                    self._hang_up(child)
                case _ if isinstance(message, m.FromWorker | m.WorkerReady):
                    # No tap can reach the worker, and its clock may differ from ours.
                    route = (message.worker, self.name, codec.WIRE_NAMES[type(message)])
                    with self._lock:
                        self._outlet.publish(time.time(), *route, frame)
            yield message

    def _call(self, worker: str, door: m.Door) -> None:
        self._doors[worker], outbox = door, self._open(worker)
        outbox.sndtimeo = 0
        self._identity.call(outbox, door.host, door.inbox, door.key)
        self._identity.call(self.inbox, door.host, door.outbox, door.key)

    def _hang_up(self, worker: str) -> None:
        if door := self._doors.pop(worker, None):
            super().send(worker, m.HangUp())
            with contextlib.suppress(zmq.ZMQError):  # it has broken already
                self.inbox.disconnect(address(door.host, door.outbox))
