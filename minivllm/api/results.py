"""A request's pieces, gathered into choices."""

import hashlib
import struct
from dataclasses import dataclass, field

from minivllm.api import shapes
from minivllm.wire.messages import FinishInfo, Logprob, OutputDelta, Request


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the reply was cut


def call_id(job: str, index: int) -> str:
    return f"call_{hashlib.blake2b(f'{job}/{index}'.encode(), digest_size=12).hexdigest()}"


@dataclass
class Choice:
    finish: FinishInfo = field(init=False)
    texts: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    embedding: bytes = b""
    reasoning: str = ""

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def vector(self) -> list[float]:
        return list(struct.unpack(f"<{len(self.embedding) // 4}f", self.embedding))

    def add(self, delta: OutputDelta) -> None:
        self.texts.append(delta.text)
        self.reasoning += delta.reasoning
        if delta.token is not None:
            self.tokens.append(delta.token)
        self.logprobs += delta.logprobs or ()
        for part in delta.calls or ():
            if part.name is not None:
                self.calls.append(ToolCall(call_id(delta.sequence_id, part.index), part.name, ""))
            self.calls[part.index].arguments += part.arguments
        if delta.finish:
            self.finish, self.embedding = delta.finish, delta.embedding or b""


def new_choices(request: Request) -> list[Choice]:
    return [Choice() for _ in range(request.choices)]


def usage(finishes: dict[int, FinishInfo], n: int) -> shapes.Usage:
    """A prompt counts once, however many choices it has."""
    firsts = [finish for index, finish in finishes.items() if index % n == 0]
    prompt, cached = sum(e.prompt_tokens for e in firsts), sum(e.cached_tokens for e in firsts)
    completion = sum(finish.completion_tokens for finish in finishes.values())
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def total_usage(choices: list[Choice], n: int) -> shapes.Usage:
    return usage({index: choice.finish for index, choice in enumerate(choices)}, n)
