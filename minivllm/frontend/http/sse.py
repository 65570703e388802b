"""A stream's events as bytes."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from minivllm.api.events import Events
from minivllm.wire.messages import OutputDelta

_MARK = "\0"


def event(content: Mapping[str, Any]) -> bytes:
    """Escaped to ASCII: some SSE clients also split lines at U+2028 and U+0085."""
    return b"data: %b\n\n" % to_json(content, ensure_ascii=True)


class EventWriter:
    """Most of a choice's events differ only in their text, so the rest is encoded once."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._around: dict[int, tuple[bytes, bytes, bytes]] = {}  # by choice

    def write(self, index: int, delta: OutputDelta, prompt_tokens: int) -> bytes:
        plain = delta.text and not (
            delta.finish or delta.logprobs or delta.calls or delta.reasoning
        )
        if plain and (around := self._around.get(index)):
            return around[0] + to_json(delta.text, ensure_ascii=True) + around[2]
        found = b"".join(map(event, self._events.of(index, delta, prompt_tokens)))
        if plain and not self._events.counts:
            [sample] = self._events.of(index, delta._replace(text=_MARK), prompt_tokens)
            self._around[index] = event(sample).rpartition(to_json(_MARK))
        return found
