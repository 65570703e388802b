"""A reply as blocks of reasoning, text and calls, in the order in which the model wrote them."""

import base64
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from minivllm.api.checks import Json
from minivllm.api.results import call_id
from minivllm.wire.messages import FinishInfo, Logprob, OutputDelta

SEAL = "minivllm:"
Kind = Literal["reasoning", "text", "call"]
Step = Literal["open", "add", "close"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # with `call_id`, of a call
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    logprobs: list[list[Logprob]] = field(default_factory=list)  # for each piece
    complete: bool = False  # not while it is open, nor if the reply was cut in it

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json:
        """Return a call's arguments, as far as they were written."""
        with contextlib.suppress(ValueError):
            found = from_json(self.text, allow_inf_nan=False, allow_partial="trailing-strings")
            if isinstance(found, dict):
                return found
        return {}


class Blocks:
    """Splits one choice's deltas. Only the last block is open."""

    def __init__(self) -> None:
        self.found: list[Block] = []
        self.finish: FinishInfo | None = None
        self.reasoning_tokens = 0
        self._tokens = 0
        self._logprobs: list[Logprob] = []  # of tokens whose text is still held back

    def extend(self, deltas: Iterable[OutputDelta]) -> None:
        for delta in deltas:
            for _ in self.add(delta):
                pass

    def add(self, delta: OutputDelta) -> Iterator[tuple[Step, Block]]:
        """Yield each step as it is taken. After "add", the block's last piece is new."""
        self._tokens += delta.token is not None
        self._logprobs += delta.logprobs or ()
        calls = delta.calls or []
        if calls and calls[0].name is None:  # the open call ends before any text after it
            yield from self._write("call", calls[0].arguments)
            calls = calls[1:]
        if delta.reasoning:
            self.reasoning_tokens = self._tokens
        yield from self._write("reasoning", delta.reasoning)
        yield from self._write("text", delta.text)
        for call in calls:
            if call.name is not None:
                yield from self._open("call", call.name, call_id(delta.sequence_id, call.index))
            yield from self._write("call", call.arguments)
        if delta.finish:
            self.finish = delta.finish
            yield from self._close(complete=delta.finish.reason != "length")

    def _write(self, kind: Kind, piece: str) -> Iterator[tuple[Step, Block]]:
        if not piece:
            return
        if not self.found or self.found[-1].kind != kind:
            yield from self._open(kind)
        block = self.found[-1]
        block.pieces.append(piece)
        block.logprobs.append(self._logprobs)
        self._logprobs = []
        yield "add", block

    def _open(self, kind: Kind, name: str = "", call: str = "") -> Iterator[tuple[Step, Block]]:
        yield from self._close(complete=True)
        self.found.append(Block(kind, len(self.found), name, call))
        yield "open", self.found[-1]

    def _close(self, complete: bool) -> Iterator[tuple[Step, Block]]:
        if self.found:
            self.found[-1].complete = complete
            yield "close", self.found[-1]


def seal(reasoning: str) -> str:
    """Pack reasoning into the opaque string that clients send back. This is no encryption."""
    return SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Return the reasoning in a string from `seal`. Another server's string gives none."""
    if sealed.startswith(SEAL):
        with contextlib.suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(SEAL)).decode()
    return ""
