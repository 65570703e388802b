"""The executor stage. Workers are its children, since honcho stops everything if an entry dies."""

import contextlib
import signal
import subprocess

import psutil

from minivllm import host
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.loop import Defer, Stage
from minivllm.wire.parts import Message

STOPPED_LOOKS = 5  # a second apart


class ExecutorStage(Stage):
    def __init__(self, environment: dict[str, str], folder: RunFolder, defer: Defer) -> None:
        self._environment, self._folder, self._defer = environment, folder, defer
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._stopped: dict[str, int] = {}  # by child: looks in a row that found it so
        self.wake_at = 0

    def handle(self, message: Message, now: float) -> list[m.Outgoing]:
        match message:
            case m.Prepare() | m.Spawn():
                return [(m.SCHEDULER, self._start(message))]
            case m.Kill(child):
                if child in self._children:
                    self._children[child].kill()
                return []
            case m.Exited(child):
                if self._stopped.pop(child, 0) >= STOPPED_LOOKS:
                    message.reason = f"{child} was frozen by a signal"
                self._forget(child)
                return [(m.SCHEDULER, message)]
        return super().handle(message, now)

    def flush(self, now: float) -> list[m.Outgoing]:
        """A child has no heartbeat while it loads, so look for any that a signal has stopped."""
        if now >= self.wake_at:
            self.wake_at = now + 1
            for name, child in self._children.items():
                self._stopped[name] = self._stopped.get(name, 0) + 1 if _is_stopped(child) else 0
                if self._stopped[name] >= STOPPED_LOOKS:
                    child.kill()
        return []

    def kill_children(self) -> None:
        """They hold nothing that needs saving."""
        for child in self._children.values():
            child.kill()
        for name, child in self._children.items():
            child.wait()
            self._folder.remove(name)

    def _forget(self, name: str) -> None:
        with contextlib.suppress(BrokenPipeError), self._children.pop(name):  # closes its pipes
            self._folder.remove(name)

    def _start(self, order: m.Prepare | m.Spawn) -> m.Spawned | m.Exited:
        # The child inherits the mask, so the SIGTERM that begins a drain never reaches it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
        try:
            self._children[order.child] = child = subprocess.Popen(
                [*host.python_command("minivllm.executor.child"), order.child],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
            )
        except OSError as error:
            return m.Exited(order.child, f"{order.child} could not be started: {error.strerror}")
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._defer(lambda: _supervise(child, order))
        return m.Spawned(order.child, child.pid)


def _is_stopped(child: "subprocess.Popen[bytes]") -> bool:
    try:
        return bool(psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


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
