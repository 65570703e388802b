"""One request's results, buffered until its client takes them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minivllm.errors import RequestError
from minivllm.frontend.keys import Caller
from minivllm.wire.messages import (
    Admin,
    FinishInfo,
    OutputDelta,
    Progress,
    Request,
    Resume,
    TokenizerInput,
    make_sequence_id,
)

DELTA_BYTES = 200  # what buffering a token costs, apart from its text; likewise each logprob


def size_of(delta: OutputDelta) -> int:
    entries = sum(1 + len(each.top) for each in delta.logprobs) if delta.logprobs else 0
    return DELTA_BYTES * (1 + entries) + len(delta.text) + len(delta.embedding or b"")


@dataclass(eq=False)
class Reply:
    request: TokenizerInput | Admin
    arrived: float
    caller: Caller
    started: dict[str, Progress] = field(default_factory=dict)  # by sequence id
    tokenized: bytes = b""  # once the scheduler has taken it
    losses: int = 0  # of stages while it was in the ring, since its last progress
    prompt_tokens: int = 0  # of the prompts that have started
    cached_tokens: int = 0  # likewise
    first_token_at: float | None = None
    token_at: dict[int, float] = field(default_factory=dict)  # each choice's latest
    span: Any = None  # if there is tracing
    deltas: list[tuple[int, OutputDelta]] = field(default_factory=list)  # by choice; not yet taken
    buffered_bytes: int = 0
    buffered_since: float = 0.0
    taken_bytes: int = 0
    finishes: dict[int, FinishInfo] = field(default_factory=dict)
    answer: dict[str, Any] | None = None  # the tokenizer's, or to an admin change
    error: RequestError | None = None
    over: bool = False  # every choice has ended, or there is an answer or an error
    _changed: asyncio.Future[None] | None = None

    def __post_init__(self) -> None:
        self.n = self.request.n if isinstance(self.request, Request) else 1
        self.choices = self.request.choices if isinstance(self.request, Request) else 1
        self.is_admin = isinstance(self.request, Admin)
        self.queued = 0 if self.is_admin else self.choices  # not yet started

    def unfinished(self) -> list[int]:
        return [index for index in range(self.choices) if index not in self.finishes]

    def progress(self) -> int:
        """Return a count that rises with whatever comes from the ring."""
        sequences = self.started.values()
        return len(self.finishes) + sum(1 + len(s.tokens) + s.prompt_logprobs for s in sequences)

    def resume(self) -> Resume:
        finished = {make_sequence_id(self.request.id, index) for index in self.finishes}
        going_on = {name: each for name, each in self.started.items() if name not in finished}
        return Resume(self.request.id, self.tokenized, going_on, sorted(finished))

    def wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    def change(self) -> asyncio.Future[None]:
        """Return a future that the next `wake` ends, so check the reply first. One waiter only."""
        self._changed = asyncio.Future()
        return self._changed

    async def start(self, enough: Callable[[], bool] = lambda: False) -> None:
        """Wait until a choice has started, or `enough`. Raise the error of one that never does."""
        while not (self.started or self.over or enough()):
            await self.change()
        if self.error and not self.started:
            raise self.error
