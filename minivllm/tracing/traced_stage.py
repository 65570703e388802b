"""Trace a stage from outside, by the messages that it takes and gives."""

import time
from collections.abc import Callable

from minivllm.tracing.journeys import Journeys
from minivllm.tracing.phases import Journey
from minivllm.wire.loop import Stage
from minivllm.wire.messages import Outgoing
from minivllm.wire.parts import Message


class TracedStage(Stage):
    def __init__(self, stage: Stage, name: str, on_end: Callable[[Journey], None]) -> None:
        self._stage, self._name, self._journeys = stage, name, Journeys(on_end, name)

    def handle(self, message: Message, now: float) -> list[Outgoing]:
        self._journeys.see(time.time(), self._name, message)
        return self._watch(self._stage.handle(message, now))

    def flush(self, now: float) -> list[Outgoing]:
        return self._watch(self._stage.flush(now))

    def _watch(self, outgoing: list[Outgoing]) -> list[Outgoing]:
        self.wake_at = self._stage.wake_at
        for receiver, message in outgoing:
            self._journeys.see(time.time(), receiver, message)
        return outgoing
