"""Refuse new requests while too many choices are waiting to start."""

from collections import Counter
from dataclasses import dataclass, field

from minivllm.errors import RequestError
from minivllm.utils.logs import log

SHARES = 4  # a list of prompts counts for at most this part of `high`, to leave room for others


@dataclass
class Admission:
    high: int  # the depth at which shedding starts
    low: int  # the depth below which shedding ends
    depth: int = 0
    refused: int = 0
    shedding: bool = False
    _counted: dict[str, int] = field(default_factory=dict)  # by request
    _depths: Counter[str] = field(default_factory=Counter)  # by caller, of those that wait

    def set_marks(self, high: int, low: int) -> None:
        if (high, low) != (self.high, self.low):
            self.shedding = self.shedding and high <= self.high
            self.high, self.low = high, low
            self._update()

    def count(self, request_id: str, waiting: int, n: int = 1, caller: str = "") -> None:
        """Note how many of a request's choices are now waiting. One prompt's `n` count in full."""
        change = -self._counted.pop(request_id, 0)
        if waiting:
            self._counted[request_id] = min(waiting, max(n, self.high // SHARES))
            change += self._counted[request_id]
        self.depth += change
        self._depths[caller] += change
        if not self._depths[caller]:
            del self._depths[caller]
        self._update()

    def sheds(self, caller: str) -> bool:
        """A full queue still takes a caller that has less than an even share of `low` in it."""
        return self.shedding and self._depths[caller] * len(self._depths) >= max(1, self.low)

    def refusal(self) -> RequestError:
        self.refused += 1
        message = f"the server is overloaded, with {self.depth} requests waiting; try again"
        return RequestError(message, "overloaded", status=503)

    def _update(self) -> None:
        if self.shedding and self.depth < max(1, self.low):
            self.shedding = False
            log.info("the queue has room again", depth=self.depth)
        if not self.shedding and self.depth >= self.high:
            self.shedding = True
            log.warning("the queue is full, so new requests get 503", depth=self.depth)
