"""One message, as a tap got it."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import msgpack

from minivllm.wire import codec
from minivllm.wire.messages import Message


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
        body: dict[str, Any] = msgpack.unpackb(self.frame)
        del body[codec.TAG]
        return body

    @functools.cached_property
    def message(self) -> Message:
        return codec.decode(self.frame)


class View:
    """A consumer of tapped messages, which prints, records or sums them up."""

    def see(self, tapped: Tapped) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        sys.stdout.flush()

    def close(self) -> None:
        """Finish, after the last message."""
