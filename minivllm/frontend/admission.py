"""Refuse new requests while too many choices are waiting to start."""

from dataclasses import dataclass

from minivllm.errors import RequestError
from minivllm.utils.logs import log


@dataclass
class Admission:
    high: int  # the depth at which shedding starts
    low: int  # the depth below which shedding ends
    depth: int = 0
    refused: int = 0
    shedding: bool = False

    def set_marks(self, high: int, low: int) -> None:
        if (high, low) != (self.high, self.low):
            self.shedding = self.shedding and high <= self.high
            self.high, self.low = high, low
            self.count(0)

    def count(self, change: int) -> None:
        self.depth += change
        if self.shedding and self.depth < max(1, self.low):
            self.shedding = False
            log.info("the queue has room again", depth=self.depth)
        if not self.shedding and self.depth >= self.high:
            self.shedding = True
            log.warning("the queue is full, so new requests get 503", depth=self.depth)

    def refusal(self) -> RequestError:
        self.refused += 1
        message = f"the server is overloaded, with {self.depth} requests waiting; try again"
        return RequestError(message, "overloaded", status=503)
