"""One process's sockets: a PULL inbox, a PUSH to each receiver, and a publisher for the tap."""

import contextlib
import struct
import threading
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Protocol

import zmq

from minivllm.errors import SettingsError
from minivllm.wire import codec
from minivllm.wire.folder import RunFolder
from minivllm.wire.messages import STAGES, HangUp, Message, Outgoing
from minivllm.wire.tap_publisher import TapPublisher

_READABLE = int(zmq.POLLIN)
_UINT64 = 0xCF  # msgpack's first byte for one
_STAMP = struct.Struct(">BII")


class Sockets(Protocol):
    """What a `Transport` has in common with the sockets of a worker on another machine."""

    name: str
    inbox: "zmq.Socket[bytes]"

    def send(self, receiver: str, message: Message) -> None: ...

    def receive_waiting(self) -> Iterator[Message]: ...

    def mend(self) -> None: ...


class Fence:
    """Drops what a lost stage had sent once its successor is heard, so each edge stays in order."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, int] = {}  # restarts, by sender

    def admits(self, sender: Hashable, restarts: int) -> bool:
        if restarts < self._latest.get(sender, 0):
            return False
        self._latest[sender] = restarts
        return True


class Transport:
    """Any thread may send; one thread receives.

    Sends never block or drop, since a bounded queue in a ring can deadlock. They also wait for a
    receiver that has not started yet, so the order in which the stages start does not matter.

    A frame is two msgpack objects: a number for its sender and that one's restarts, and a message.
    """

    def __init__(self, folder: RunFolder, name: str, restarts: int = 0) -> None:
        self.name = name
        self.restarts = restarts
        sender = STAGES.index(name) + 1 if name in STAGES else 0
        self._stamp = _STAMP.pack(_UINT64, sender, restarts)
        self._fence = Fence()
        folder.create()
        self._folder = folder
        self._context = zmq.Context()
        self._context.sndhwm = self._context.rcvhwm = 0
        self._context.reconnect_ivl = 20
        self.inbox = self._context.socket(zmq.PULL)
        self.inbox.bind(folder.inbox(name))
        self._publisher = TapPublisher(self._context, folder.tap(name))
        self._outboxes: dict[str, zmq.Socket[bytes]] = {}
        self._lock = threading.Lock()

    def send(self, receiver: str, message: Message) -> None:
        frame = codec.encode(message)
        with self._lock:
            if self._context.closed:
                return
            if isinstance(message, HangUp):
                if outbox := self._outboxes.pop(receiver, None):
                    outbox.close(linger=0)
                return
            if receiver not in self._outboxes:
                self._open(receiver).connect(self._folder.inbox(receiver))
            sent_at = time.time()  # before the receiver can have answered
            self._outboxes[receiver].send(self._stamp + frame)
            kind = codec.WIRE_NAMES[type(message)]
            self._publisher.publish(sent_at, self.name, receiver, kind, frame)

    def send_all(self, outgoing: Iterable[Outgoing]) -> None:
        for receiver, message in outgoing:
            self.send(receiver, message)

    def receive_waiting(self) -> Iterator[Message]:
        return map(codec.decode, self._current_frames())

    def mend(self) -> None:
        """Make this process's files again if they are gone, as after a cleaning of /tmp."""
        if not self._folder.has_sockets(self.name):
            with contextlib.suppress(SettingsError, OSError, zmq.ZMQError), self._lock:
                self._folder.renew(self.name)
                self.inbox.bind(self._folder.inbox(self.name))
                self._publisher.bind(self._folder.tap(self.name))

    def watch(self, receiver: str) -> "PeerMonitor":
        """Monitor the connection to `receiver`. Call this before the first send to it."""
        outbox = self._open(receiver)
        monitor = outbox.get_monitor_socket(zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED)
        outbox.connect(self._folder.inbox(receiver))
        return PeerMonitor(monitor)

    def close(self, linger: float = 0.2) -> None:
        """Wait up to `linger` seconds for the last messages to leave."""
        with self._lock:
            self._publisher.close()
            self._context.destroy(int(1000 * linger))

    def _current_frames(self) -> Iterator[memoryview]:
        for frame in waiting_frames(self.inbox):
            _, sender, restarts = _STAMP.unpack_from(frame) if frame[0] == _UINT64 else (0, 0, 0)
            if self._fence.admits(sender, restarts):
                yield without_stamp(frame)

    def _open(self, receiver: str) -> "zmq.Socket[bytes]":
        self._outboxes[receiver] = self._context.socket(zmq.PUSH)
        return self._outboxes[receiver]


class PeerMonitor:
    """Whether a peer has connected, and whether it still is. A kill shows at once."""

    def __init__(self, monitor: "zmq.Socket[bytes]") -> None:
        self.monitor = monitor
        self.seen = self.connected = False

    def update(self) -> None:
        while self.monitor.poll(0):
            self.monitor.recv_multipart()
            self.connected = not self.connected  # connections and losses alternate
            self.seen = True


def without_stamp(frame: bytes) -> memoryview:
    """A worker on another machine sends none."""
    return memoryview(frame)[_STAMP.size if frame[0] == _UINT64 else 0 :]


def waiting_frames(socket: "zmq.Socket[bytes]") -> Iterator[bytes]:
    while has_frame(socket):
        yield socket.recv()


def has_frame(socket: "zmq.Socket[bytes]") -> bool:
    """Poll cheaply: `Socket.poll` builds a poller, and a failed `recv` raises."""
    return bool(zmq.zmq_poll([(socket, _READABLE)], 0))
