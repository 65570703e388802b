"""Trace a stage from outside, by the messages that it takes and gives."""

import time
from collections.abc import Callable

from minivllm.tracing.phases import RequestTimeline
from minivllm.tracing.tracer import RequestTracer
from minivllm.wire.loop import Stage
from minivllm.wire.messages import Message, Outgoing


class TracedStage(Stage):
    def __init__(self, stage: Stage, name: str, on_end: Callable[[RequestTimeline], None]) -> None:
        self._stage, self._name, self._tracer = stage, name, RequestTracer(on_end, name)

    def handle(self, message: Message, now: float) -> list[Outgoing]:
        self._tracer.see(time.time(), self._name, message)
        return self._watch(self._stage.handle(message, now))

    def flush(self, now: float) -> list[Outgoing]:
        return self._watch(self._stage.flush(now))

    def _watch(self, outgoing: list[Outgoing]) -> list[Outgoing]:
        self.wake_at = self._stage.wake_at
        for receiver, message in outgoing:
            self._tracer.see(time.time(), receiver, message)
        return outgoing
