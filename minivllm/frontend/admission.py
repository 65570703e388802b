"""Refuse new requests while too many choices are waiting to start."""

from minivllm.errors import RequestError
from minivllm.utils.logs import log


class Admission:
    def __init__(self, high: int, low: int) -> None:
        self._high, self._low = high, low
        self.depth, self.refused = 0, 0
        self.shedding = False

    def set_marks(self, high: int, low: int) -> None:
        if (high, low) != (self._high, self._low):
            self._high, self._low, self.shedding = high, low, self.shedding and high <= self._high
            self.count(0)

    def count(self, change: int) -> None:
        self.depth += change
        if self.shedding and self.depth < max(1, self._low):
            self.shedding = False
            log.info("the queue has room again", depth=self.depth)
        if not self.shedding and self.depth >= self._high:
            self.shedding = True
            log.warning("the queue is full, so new requests get 503", depth=self.depth)

    def refusal(self) -> RequestError:
        self.refused += 1
        message = f"the server is overloaded, with {self.depth} requests waiting; try again"
        return RequestError(message, "overloaded", status=503)
