"""The open connections: how many there are, what each waits for, and which one gives way."""

import asyncio
import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from minivllm.errors import RequestError
from minivllm.frontend import limits

SPARE = 16  # one connection in this many stays free of requests, to give refusals and /health
MAX_OPEN_HEADS = 1024  # of those that came in part; this bounds their memory
AT_A_TIME = 8  # paced calls in one turn of the event loop
TURN = 0.002  # seconds of one kind of work, likewise


def turn() -> Iterator[None]:
    """Yield once, and then until the event loop should move on."""
    until = time.monotonic() + TURN
    yield
    while time.monotonic() < until:
        yield


@dataclass(eq=False)
class Wait:
    """Something that a client has yet to send, and the connections that wait for it."""

    what: str
    timeout: float
    grace: float  # seconds before such a connection may have to give way
    since: "OrderedDict[Connection, float]" = field(default_factory=OrderedDict)

    def oldest(self) -> "tuple[Connection, float]":
        return next(iter(self.since.items()))


@dataclass(eq=False, slots=True)
class Connection:
    drop: Callable[[RequestError], bool]  # returns False to stay, as a reply is still being read
    wait: Wait | None = None  # None while the server has the next move


class Connections:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.open: set[Connection] = set()
        self.first_byte = Wait("a request", limits.HEAD_TIMEOUT, 0.25)
        self.handshake = Wait("the first bytes", limits.HEAD_TIMEOUT, 1)
        self.head = Wait("the request's head", limits.HEAD_TIMEOUT, 1)
        self.body = Wait("more of the body", limits.BODY_TIMEOUT, 2)
        self.idle = Wait("another request", limits.IDLE_TIMEOUT, 0.25)
        self._waits = (self.first_byte, self.handshake, self.head, self.body, self.idle)
        self._paced: OrderedDict[Callable[[], None], None] = OrderedDict()
        self._scheduled = False

    def expect(self, connection: Connection, wait: Wait | None) -> None:
        """Start a connection's wait, or start it again."""
        if connection.wait:
            del connection.wait.since[connection]
        connection.wait = wait if connection in self.open else None
        if connection.wait:
            connection.wait.since[connection] = time.monotonic()
        if len(self.head.since) > MAX_OPEN_HEADS:
            self.drop(self.head.oldest()[0], self._crowded())

    def forget(self, connection: Connection) -> None:
        self.open.discard(connection)
        connection.drop = lambda _: True  # or it and its protocol would wait for the GC
        self.expect(connection, None)

    def drop(self, connection: Connection, error: RequestError) -> None:
        if connection.drop(error):
            self.forget(connection)
        else:
            self.expect(connection, connection.wait)

    def refusal(self) -> RequestError | None:
        """Return why no more requests can be served now, if so."""
        busy = len(self.open) - sum(len(wait.since) for wait in self._waits)
        return self._crowded() if busy >= self.limit - math.ceil(self.limit / SPARE) else None

    def room_in(self) -> float:
        """Return the seconds until a new connection can have a place, as far as is known."""
        if len(self.open) < self.limit:
            return 0
        wait = self._next_to_go()
        return max(0, wait.oldest()[1] + wait.grace - time.monotonic()) if wait else math.inf

    def add(self, connection: Connection) -> None:
        """Give it a place: at the limit, that of the one which has kept us waiting longest."""
        while len(self.open) >= self.limit and not self.room_in() and (wait := self._next_to_go()):
            self.drop(wait.oldest()[0], self._crowded())
        self.open.add(connection)
        self.expect(connection, self.first_byte)

    def expire(self) -> None:
        """Close a connection that has waited too long, and come back for the next."""
        for wait in self._waits:
            if wait.since and time.monotonic() - wait.oldest()[1] >= wait.timeout:
                self.drop(wait.oldest()[0], limits.timed_out(wait.what, wait.timeout))
                self.pace(self.expire)

    def pace(self, call: Callable[[], None]) -> None:
        """Make a call soon, but so few in each turn of the loop that streams get their turns."""
        self._paced[call] = None
        self._schedule()

    def _schedule(self) -> None:
        if self._paced and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._run_paced)

    def _run_paced(self) -> None:
        try:
            for _ in itertools.islice(turn(), AT_A_TIME):
                if self._paced:
                    self._paced.popitem(last=False)[0]()
        finally:
            self._scheduled = False
            self._schedule()

    def _next_to_go(self) -> Wait | None:
        waits = (wait for wait in self._waits if wait.since)
        return min(waits, key=lambda wait: wait.oldest()[1] + wait.grace, default=None)

    def _crowded(self) -> RequestError:
        message = f"the server is overloaded, at its limit of {self.limit} connections; try again"
        return RequestError(message, "overloaded", status=503)
