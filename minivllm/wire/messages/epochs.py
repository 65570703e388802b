"""The messages by which the ring goes on after it has lost a stage."""

from typing import Any

from msgspec import Struct

from minivllm.wire.messages.base import Message
from minivllm.wire.messages.control import ModelLoaded, Switch
from minivllm.wire.messages.parts import Progress
from minivllm.wire.messages.workers import BatchLimits, Prepare, Spawn


class Hello(Message, tag="Hello"):
    """A stage's first message, straight to the frontend. After a restart, it begins an epoch."""

    stage: str
    pid: int
    supervisor: int  # that process's pid
    restarts: int
    cause: str = ""  # of the last restart


class Children(Struct):
    """The executor's part of an `Epoch`."""

    expected: list[str]  # by the scheduler
    running: list[Prepare | Spawn] | None = None  # the executor's answer


class Epoch(Message, tag="Epoch"):
    """A marker that visits every stage in turn. Each drops the requests that came before it.

    The frontend ignores the ring until the marker is back, and then sends its open requests again.
    The marker also brings a new stage all that its predecessor knew of the models.
    """

    restarts: dict[str, int]  # by stage
    models: list[ModelLoaded]
    switches: list[Switch]  # those that open requests are bound to, and then each model's latest
    live_settings: dict[str, Any]
    children: Children | None = None

    @property
    def number(self) -> int:
        return sum(self.restarts.values())


class Resume(Message, tag="Resume"):
    """A request that the scheduler had taken, as it was tokenized, and how far it had got."""

    id: str
    request: bytes  # its `TokenizedRequest`
    started: dict[str, Progress]  # by sequence id, of those that go on
    finished: list[str]


class Adopt(Message, tag="Adopt"):
    """Has a worker begin afresh, as for a new scheduler. It answers with `WorkerReady` again."""

    limits: BatchLimits
    adapters: list[str]  # the digests of those to keep
    resize: bool = False  # after a swap: make the pools again, in the memory that has come free
