"""One child process. It reads its order from stdin, and writes to stdout only why it failed.

A worker that listens on tcp first writes its `WorkerAddress` there.
"""

import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Mapping

import psutil

from minivllm.utils import host
from minivllm.wire import codec
from minivllm.wire import messages as m

STOPPED_LOOKS = 5  # a second apart
ADDRESS = b"door "


def as_line(message: m.Message) -> bytes:
    return codec.encode(message).hex().encode() + b"\n"


def from_line(line: bytes) -> m.Message:
    return codec.decode(bytes.fromhex(line.decode()))


class Process:
    def __init__(
        self, order: m.Prepare | m.Spawn, environment: Mapping[str, str], log: int | None = None
    ) -> None:
        """`log` is a descriptor for its stderr."""
        self._order, self._said, self._frozen = order, b"", False
        # The child inherits the mask, so the SIGTERM that begins a drain never reaches it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
        try:
            self._popen = subprocess.Popen(
                [*host.python_command("minivllm.executor.child"), order.child],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def start(self) -> m.Spawned | m.Exited:
        assert self._popen.stdin
        with contextlib.suppress(BrokenPipeError):
            self._popen.stdin.write(as_line(self._order))
            self._popen.stdin.flush()
        if not (isinstance(self._order, m.Spawn) and self._order.host):
            return m.Spawned(self._order.child, self._popen.pid)
        self._said = self._read()
        if not self._said.startswith(ADDRESS):
            return self.wait()
        line, _, self._said = self._said.removeprefix(ADDRESS).partition(b"\n")
        address = from_line(line)
        assert isinstance(address, m.WorkerAddress)
        return m.Spawned(self._order.child, self._popen.pid, address)

    def wait(self) -> m.Exited:
        while more := self._read():
            self._said += more
        code = self._popen.wait()
        with contextlib.suppress(BrokenPipeError), self._popen:  # closes its pipes
            pass
        return m.Exited(self._order.child, self._reason(code))

    def kill(self) -> None:
        self._popen.kill()

    def _read(self) -> bytes:
        """A child has no heartbeat while it loads, so look whether a signal has stopped it."""
        assert self._popen.stdout
        pipe, looks = select.poll(), 0
        pipe.register(self._popen.stdout, select.POLLIN)
        while not pipe.poll(1000):
            looks = looks + 1 if self._is_stopped() else 0
            if looks >= STOPPED_LOOKS:
                self._frozen = True
                self.kill()
        return os.read(self._popen.stdout.fileno(), 1 << 16)

    def _is_stopped(self) -> bool:
        try:
            return bool(psutil.Process(self._popen.pid).status() == psutil.STATUS_STOPPED)
        except psutil.Error:
            return False

    def _reason(self, code: int) -> str:
        child, said = self._order.child, self._said.decode(errors="replace")
        if self._frozen:
            return f"{child} was frozen by a signal"
        if code < 0:
            hint = "; the machine may be out of memory" if code == -signal.SIGKILL else ""
            return f"{child} was killed by {signal.Signals(-code).name}{hint}"
        return said or (f"{child} exited with status {code}" if code else "")
