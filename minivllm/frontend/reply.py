"""One request's results, held until its client takes them."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from minivllm.errors import RequestError
from minivllm.wire.messages import Admin, Asked, FinishInfo, OutputDelta, Request

DELTA_BYTES = 200  # what holding a token costs, apart from its text; likewise each logprob


def size_of(delta: OutputDelta) -> int:
    entries = sum(1 + len(each.top) for each in delta.logprobs) if delta.logprobs else 0
    return DELTA_BYTES * (1 + entries) + len(delta.text) + len(delta.embedding or b"")


@dataclass(eq=False)
class Reply:
    request: Asked | Admin
    arrived: float
    started: list[str] = field(default_factory=list)  # jobs
    prompt_tokens: int = 0  # of the prompts that have started
    first_token_at: float | None = None
    token_at: dict[int, float] = field(default_factory=dict)  # each choice's latest
    span: Any = None  # if there is tracing
    deltas: list[tuple[int, OutputDelta]] = field(
        default_factory=list
    )  # untaken, with their choices
    held_bytes: int = 0
    held_since: float = 0.0
    taken_bytes: int = 0
    finishes: dict[int, FinishInfo] = field(default_factory=dict)
    answer: dict[str, Any] | None = None  # the tokenizer's, or to an admin change
    error: RequestError | None = None
    over: bool = False  # every choice has ended, or it has its answer or an error
    _changed: asyncio.Future[None] | None = None

    def __post_init__(self) -> None:
        asked = self.request
        self.choices, self.n = (asked.choices, asked.n) if isinstance(asked, Request) else (1, 1)
        self.queued = 0 if isinstance(asked, Admin) else self.choices  # those not yet started

    def unfinished(self) -> list[int]:
        return [index for index in range(self.choices) if index not in self.finishes]

    def wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    def change(self) -> asyncio.Future[None]:
        """Done at the next `wake`, so look for news first. One task may wait at a time."""
        self._changed = asyncio.Future()
        return self._changed

    async def start(self) -> None:
        """Wait until it has started. Raises the error of one that never does."""
        while not (self.started or self.over):
            await self.change()
        if self.error and not self.started:
            raise self.error
