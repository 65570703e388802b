"""The executor stage. Workers are its children, since honcho stops everything if an entry dies."""

import contextlib
import signal
import subprocess

from minivllm import host
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.loop import Defer, Stage
from minivllm.wire.parts import Message


class ExecutorStage(Stage):
    def __init__(self, environment: dict[str, str], folder: RunFolder, defer: Defer) -> None:
        self._environment, self._folder, self._defer = environment, folder, defer
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def handle(self, message: Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Prepare() | m.Spawn():
                self._start(message)
                return []
            case m.Exited():
                return [(m.SCHEDULER, message)]
        return super().handle(message, now)

    def kill_children(self) -> None:
        """They hold nothing that needs saving."""
        for name, child in self._children.items():
            child.kill()
            child.wait()
            self._folder.remove(name)

    def _start(self, order: m.Prepare | m.Spawn) -> None:
        # The child inherits the mask, so the SIGTERM that begins a drain never reaches it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
        self._children[order.child] = child = subprocess.Popen(
            [*host.python_command("minivllm.executor.child"), order.child],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._defer(lambda: _supervise(child, order))


def _supervise(child: "subprocess.Popen[bytes]", order: m.Prepare | m.Spawn) -> m.Exited:
    """The child reads its order from stdin, and writes to stdout only why it failed."""
    assert child.stdin and child.stdout
    with contextlib.suppress(BrokenPipeError):
        child.stdin.write(codec.encode(order).hex().encode() + b"\n")
        child.stdin.flush()
    reason, code = child.stdout.read().decode(errors="replace"), child.wait()
    if code < 0:
        hint = "; the machine may be out of memory" if code == -signal.SIGKILL else ""
        reason = f"{order.child} was killed by {signal.Signals(-code).name}{hint}"
    elif code and not reason:
        reason = f"{order.child} exited with status {code}"
    return m.Exited(order.child, reason)
