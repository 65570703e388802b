"""One process's sockets: a PULL inbox, a PUSH to each receiver, and a publisher for the tap."""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import Protocol

import zmq

from minivllm.wire import codec
from minivllm.wire.folder import RunFolder
from minivllm.wire.messages import HangUp, Message, Outgoing
from minivllm.wire.tap_publisher import TapPublisher

_READABLE = int(zmq.POLLIN)


class Sockets(Protocol):
    """What a `Transport` has in common with the sockets of a worker on another machine."""

    name: str
    inbox: "zmq.Socket[bytes]"

    def send(self, receiver: str, message: Message) -> None: ...


class Transport:
    """Any thread may send; one thread receives.

    Sends never block or drop, since a bounded queue in a ring can deadlock. They also wait for a
    receiver that has not started yet, so the order in which the stages start does not matter.
    """

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.name = name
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
            self._outboxes[receiver].send(frame)
            kind = codec.WIRE_NAMES[type(message)]
            self._publisher.publish(sent_at, self.name, receiver, kind, frame)

    def send_all(self, outgoing: Iterable[Outgoing]) -> None:
        for receiver, message in outgoing:
            self.send(receiver, message)

    def receive_waiting(self) -> Iterator[Message]:
        return map(codec.decode, waiting_frames(self.inbox))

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

    def _open(self, receiver: str) -> "zmq.Socket[bytes]":
        self._outboxes[receiver] = self._context.socket(zmq.PUSH)
        return self._outboxes[receiver]


class PeerMonitor:
    """Whether a peer has connected, and whether it is lost. A killed peer is lost at once."""

    def __init__(self, monitor: "zmq.Socket[bytes]") -> None:
        self.monitor = monitor
        self.seen = self.lost = False

    def update(self) -> None:
        while self.monitor.poll(0):
            self.monitor.recv_multipart()
            self.lost = self.seen  # connections and losses alternate
            self.seen = True


def waiting_frames(socket: "zmq.Socket[bytes]") -> Iterator[bytes]:
    while has_frame(socket):
        yield socket.recv()


def has_frame(socket: "zmq.Socket[bytes]") -> bool:
    """Poll cheaply: `Socket.poll` builds a poller, and a failed `recv` raises."""
    return bool(zmq.zmq_poll([(socket, _READABLE)], 0))
