"""One request's results, held until its client takes them."""

import asyncio
from dataclasses import dataclass, field

from minivllm.errors import RequestError
from minivllm.wire.messages import Ending, Request

PIECE_BYTES = 64  # what holding a token costs, apart from its text


@dataclass(eq=False)
class Reply:
    request: Request
    arrived: float
    started: bool = False
    first_token_at: float | None = None
    pieces: list[str] = field(default_factory=list)  # a text for each token not yet taken
    held_bytes: int = 0
    held_since: float = 0.0
    ending: Ending | None = None  # the last of `pieces` is the last token
    error: RequestError | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def over(self) -> bool:
        return self.ending is not None or self.error is not None

    def wake(self) -> None:
        self._changed.set()

    async def change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
