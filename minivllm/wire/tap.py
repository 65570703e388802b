"""Listen to a running server. Each process publishes a copy of everything that it sends."""

import time
from dataclasses import dataclass
from typing import Any

import msgpack
import zmq

from minivllm.wire.codec import TAG
from minivllm.wire.folder import RunFolder

SCAN_INTERVAL = 0.2  # seconds between looks for new processes


@dataclass(frozen=True)
class Tapped:
    time: float
    sender: str
    receiver: str
    type: str
    body: dict[str, Any]
    dropped: int  # this sender's messages missed just before this one


class Tap:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._attached: set[str] = set()
        self._absent: set[str] = set()
        self._counts: dict[str, int] = {}
        self._scanned_at = -SCAN_INTERVAL

    def next(self) -> Tapped | None:
        """The next message, or None after a short silence."""
        if time.monotonic() - self._scanned_at >= SCAN_INTERVAL:
            self._scan()
        if not self._socket.poll(int(1000 * SCAN_INTERVAL)):
            return None
        frame = self._socket.recv()
        unpacker = msgpack.Unpacker()
        unpacker.feed(frame)
        (sent_at, sender, receiver, count), body = unpacker
        dropped = max(0, count - 1 - self._counts.get(sender, count))
        self._counts[sender] = count
        return Tapped(sent_at, sender, receiver, body.pop(TAG), body, dropped)

    def close(self) -> None:
        self._context.destroy(0)

    def _scan(self) -> None:
        self._scanned_at = time.monotonic()
        present = set(self._folder.tapped())
        for name in present - self._attached:
            self._socket.connect(self._folder.tap(name))
        for name in self._absent - present:  # by now its last messages have had time to be read
            self._socket.disconnect(self._folder.tap(name))
            self._attached.remove(name)
        self._attached |= present
        self._absent = set() if self._socket.poll(0) else self._attached - present
