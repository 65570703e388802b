"""Refuse new requests while too many choices are waiting to start."""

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

    def set_marks(self, high: int, low: int) -> None:
        if (high, low) != (self.high, self.low):
            self.shedding = self.shedding and high <= self.high
            self.high, self.low = high, low
            self._update()

    def count(self, request_id: str, waiting: int, n: int = 1) -> None:
        """Note how many of a request's choices are now waiting. One prompt's `n` count in full."""
        self.depth -= self._counted.pop(request_id, 0)
        if waiting:
            self._counted[request_id] = min(waiting, max(n, self.high // SHARES))
            self.depth += self._counted[request_id]
        self._update()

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
