"""The executor stage. Workers are its children, since honcho stops everything if an entry dies."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from minivllm.executor.process import Process
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.loop import Defer, Stage

EXIT_TIMEOUT = 10  # seconds for a killed child to end, as the server stops


class Child(Protocol):
    """`start` and then `wait` block a thread. `kill` may come at any time, and does not block."""

    def start(self) -> m.Spawned | m.Exited: ...

    def wait(self) -> m.Exited: ...

    def kill(self) -> None: ...


@dataclass(repr=False)  # the environment holds keys
class ExecutorStage(Stage):
    environment: dict[str, str]
    folder: RunFolder
    defer: Defer
    place: Callable[[m.Spawn], Child] | None = None  # starts a worker elsewhere, never the preparer
    _children: dict[str, Child] = field(default_factory=dict)
    _launches: dict[str, m.Prepare | m.Spawn] = field(default_factory=dict)
    _busy: dict[str, threading.Event] = field(default_factory=dict)  # set when a child's call ends

    def handle(self, message: m.Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Prepare() | m.Spawn():
                return self._start(message)
            case m.Kill(name):
                if name in self._children:
                    self._children[name].kill()
                return []
            case m.Spawned(name):
                self._in_thread(name, self._children[name].wait)
                return [(m.SCHEDULER, message)]
            case m.Exited(name):
                del self._children[name], self._launches[name], self._busy[name]
                self.folder.remove(name)
                return [(m.SCHEDULER, message)]
            case m.Epoch(children=m.Children(expected)):
                lost = [name for name in expected if name not in self._children]
                message.children = m.Children([], list(self._launches.values()))
                exits = (
                    m.Exited(name, f"{name} was lost with the executor", True) for name in lost
                )
                return [(m.SCHEDULER, each) for each in (*exits, message)]
        return super().handle(message, now)

    def kill_children(self) -> None:
        """Kill every child outright, since none holds anything that needs saving."""
        for child in self._children.values():
            child.kill()
        for name, ended in self._busy.items():
            ended.wait(EXIT_TIMEOUT)
            self.folder.remove(name)

    def _start(self, launch: m.Prepare | m.Spawn) -> list[m.Outgoing]:
        try:
            if self.place and isinstance(launch, m.Spawn):
                child = self.place(launch)
            else:
                child = Process(launch, self.environment)
        except OSError as error:
            reason = f"{launch.child} could not be started: {error.strerror}"
            return [(m.SCHEDULER, m.Exited(launch.child, reason))]
        self._children[launch.child] = child
        self._launches[launch.child] = launch
        self._in_thread(launch.child, child.start)
        return []

    def _in_thread(self, name: str, blocking_call: Callable[[], m.Message]) -> None:
        def run() -> m.Message:
            try:
                return blocking_call()
            finally:
                ended.set()

        self._busy[name] = ended = threading.Event()
        self.defer(run)
