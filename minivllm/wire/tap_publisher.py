"""Where a process publishes a copy of what it sends, for any tap that listens."""

from collections import Counter, deque

import msgpack
import zmq

BACKLOG = 10_000  # messages kept for a slow tap; the counts show how many more were dropped
LARGE = 8 << 10  # bytes of one message
LARGE_BACKLOG = 64 << 20  # bytes of all the large messages that are kept
POLL_INTERVAL = 0.05  # seconds between checks for a subscriber


class TapPublisher:
    """Publishing never blocks, and is nearly free with no subscriber. Not thread-safe."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", address: str) -> None:
        self._socket = context.socket(zmq.XPUB)
        self._socket.sndhwm = BACKLOG
        self.bind = self._socket.bind
        self.bind(address)
        self._counts = Counter[str]()  # by sender
        self._subscribed = False
        self._polled_at = 0.0
        self._large: deque[tuple[zmq.MessageTracker, int]] = deque()
        self._large_bytes = 0

    def publish(self, time: float, sender: str, receiver: str, kind: str, frame: bytes) -> None:
        self._counts[sender] += 1
        if abs(time - self._polled_at) >= POLL_INTERVAL:
            self._polled_at = time
            while self._socket.poll(0):  # only the first to come and the last to go are reported
                self._subscribed = self._socket.recv() == b"\x01"
        if self._subscribed and (len(frame) < LARGE or self._has_room()):
            copy = msgpack.packb((time, sender, receiver, self._counts[sender], kind, frame))
            send = self._socket.send if len(frame) < LARGE else self._send_large
            send(copy)

    def close(self) -> None:
        self._socket.close(linger=20)

    def _has_room(self) -> bool:
        while self._large and self._large[0][0].done:
            self._large_bytes -= self._large.popleft()[1]
        return self._large_bytes < LARGE_BACKLOG

    def _send_large(self, copy: bytes) -> None:
        """Track bytes: ZeroMQ's limit counts messages, so a stopped tap could hold gigabytes."""
        tracked = zmq.Frame(copy, track=True, copy=False)
        assert tracked.tracker
        self._large.append((tracked.tracker, len(copy)))
        self._large_bytes += len(copy)
        self._socket.send(tracked, copy=False)
