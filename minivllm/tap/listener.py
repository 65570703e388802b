"""Listen to a running server. Each process publishes a copy of everything that it sends."""

import functools
import math
import sys
import time
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

import msgpack
import zmq

from minivllm.wire import codec
from minivllm.wire.folder import RunFolder
from minivllm.wire.messages import IMAGE_FIELDS, Message
from minivllm.wire.transport import waiting_frames

SCAN_INTERVAL = 0.2  # seconds between scans for new processes
PAUSE = 0.1  # seconds between reads: waking for each message would take time from the worker
MAX_MESSAGES = 50_000  # of one read


@dataclass
class Tapped:
    """A message and its route. The frame is decoded only if a view needs that."""

    time: float  # Unix time, at the sender
    sender: str
    receiver: str
    dropped: int  # this sender's messages missed just before this one
    type: str
    frame: bytes

    @functools.cached_property
    def body(self) -> dict[str, Any]:
        body: dict[str, Any] = msgpack.unpackb(self.frame, object_hook=_without_images)
        del body[codec.TAG]
        return body

    @functools.cached_property
    def message(self) -> Message:
        return codec.decode(self.frame)


def _without_images(fields: dict[str, Any]) -> dict[str, Any]:
    """A tokenized request, as the frontend keeps it, has its images too."""
    if isinstance(admitted := fields.get("admitted"), dict):
        fields["admitted"] = {name: f"({len(data)} bytes)" for name, data in admitted.items()}
    for name in (*IMAGE_FIELDS, "request"):
        if isinstance(data := fields.get(name), bytes) and data:
            fields[name] = f"({len(data)} bytes)"
    return fields


class View:
    """A consumer of tapped messages, which prints, records or sums them up."""

    def see(self, tapped: Tapped) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        sys.stdout.flush()

    def close(self) -> None:
        """Finish, after the last message."""


class Tap:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.SUB)
        self._socket.rcvhwm = 5000
        self._socket.subscribe(b"")
        self._attached: set[str] = set()
        self._absent: set[str] = set()
        self._counts: dict[str, int] = {}  # each sender's latest message number
        self._held: list[Tapped] = []
        self._scan()

    def take(self, last: bool = False) -> list[Tapped]:
        """Wait a moment, and return what has come, in the order in which it was sent.

        The newest are held back until the next call, since another process's may yet precede them.
        """
        if time.monotonic() - self._scanned_at >= SCAN_INTERVAL:
            self._scan()
        settled = math.inf if last else time.time()
        time.sleep(PAUSE)
        self._held += map(self._read, islice(waiting_frames(self._socket), MAX_MESSAGES))
        found = sorted(self._held, key=attrgetter("time"))
        self._held = [each for each in found if each.time > settled]
        return found[: len(found) - len(self._held)]

    def close(self) -> None:
        self._context.destroy(0)

    def _read(self, copy: bytes) -> Tapped:
        sent_at, sender, receiver, count, kind, frame = msgpack.unpackb(copy)
        dropped = max(0, count - 1 - self._counts.get(sender, count))
        self._counts[sender] = count
        return Tapped(sent_at, sender, receiver, dropped, kind, frame)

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
