"""A request's deltas, gathered into choices and counted."""

import hashlib
import struct
import time
from dataclasses import dataclass, field

from minivllm.api import shapes
from minivllm.wire.messages import FinishInfo, Logprob, OutputDelta, Request


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the reply was cut


def call_id(sequence_id: str, index: int) -> str:
    return "call_" + hashlib.blake2b(f"{sequence_id}/{index}".encode(), digest_size=12).hexdigest()


def token_text(token_bytes: bytes) -> str:
    """Decode a token. Part of a character is written as bytes, so that such tokens differ."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


@dataclass
class Choice:
    finish: FinishInfo = field(init=False)
    deltas: list[OutputDelta] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    embedding: bytes = b""
    reasoning: str = ""
    began_at: float = 0.0  # when its first delta came, by the monotonic clock

    @property
    def text(self) -> str:
        return "".join([delta.text for delta in self.deltas])

    def vector(self) -> list[float]:
        return list(struct.unpack(f"<{len(self.embedding) // 4}f", self.embedding))

    def add(self, delta: OutputDelta) -> None:
        self.began_at = self.began_at or time.monotonic()
        self.deltas.append(delta)
        self.reasoning += delta.reasoning
        if delta.token is not None:
            self.tokens.append(delta.token)
        self.logprobs += delta.logprobs or ()
        for part in delta.calls or ():
            if part.name is not None:
                self.calls.append(ToolCall(call_id(delta.sequence_id, part.index), part.name, ""))
            self.calls[part.index].arguments += part.arguments
        if delta.finish:
            self.finish = delta.finish
            self.embedding = delta.embedding or b""


class StreamUsage:
    """The token counts of a stream, from the deltas that have been written."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._finishes: dict[int, FinishInfo] = {}
        self.tokens: dict[int, int] = {}  # by choice

    def add(self, index: int, delta: OutputDelta) -> None:
        self.tokens[index] = self.tokens.get(index, 0) + (delta.token is not None)
        if delta.finish:
            self._finishes[index] = delta.finish

    def so_far(self, prompt_tokens: int) -> shapes.Usage:
        return _counts(prompt_tokens, sum(self.tokens.values()))

    def final(self) -> shapes.Usage | None:
        """Return the request's usage once every choice has finished."""
        finished = len(self._finishes) == self._request.choices
        return usage(self._finishes, self._request.n) if finished else None


def _counts(prompt: int, output: int) -> shapes.Usage:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def usage(finishes: dict[int, FinishInfo], n: int) -> shapes.Usage:
    """Add up the choices' tokens. A prompt counts once, however many choices it has."""
    firsts = [finish for index, finish in finishes.items() if index % n == 0]
    prompt = sum(finish.prompt_tokens for finish in firsts)
    counts = _counts(prompt, sum(finish.completion_tokens for finish in finishes.values()))
    counts["prompt_tokens_details"] = {"cached_tokens": sum(f.cached_tokens for f in firsts)}
    return counts


def total_usage(choices: list[Choice], n: int) -> shapes.Usage:
    return usage({index: choice.finish for index, choice in enumerate(choices)}, n)
