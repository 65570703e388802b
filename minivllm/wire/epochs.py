"""Keep a stage in step with the ring's epochs."""

from minivllm.wire.loop import Stage
from minivllm.wire.messages import Epoch, Message, Outgoing


class InEpochs(Stage):
    """A restarted stage does nothing until an `Epoch` names it: all before that will come again."""

    def __init__(self, stage: Stage, name: str, restarts: int) -> None:
        self._stage = stage
        self._name = name
        self._restarts = restarts
        self._number = 0

    @property
    def _has_joined(self) -> bool:
        return bool(self._number or not self._restarts)

    def handle(self, message: Message, now: float) -> list[Outgoing]:
        if isinstance(message, Epoch):  # the frontend repeats one until it is back
            if message.number < self._number or message.restarts[self._name] != self._restarts:
                return []
            if message.number > self._number:
                self._number = message.number
                self._stage.begin_epoch(message)
        return self._stage.handle(message, now) if self._has_joined else []

    def flush(self, now: float) -> list[Outgoing]:
        if not self._has_joined:
            return []
        outgoing = self._stage.flush(now)
        self.wake_at = self._stage.wake_at
        return outgoing
