"""One child process, which reads its `Prepare` or `Spawn` from stdin.

Its stdout carries only why it failed, after the `WorkerAddress` of a worker that listens on tcp.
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

MAX_STOPPED_SECONDS = 5
ADDRESS = b"address "


def as_line(message: m.Message) -> bytes:
    return codec.encode(message).hex().encode() + b"\n"


def from_line(line: bytes) -> m.Message:
    return codec.decode(bytes.fromhex(line.decode()))


class Process:
    def __init__(
        self, launch: m.Prepare | m.Spawn, environment: Mapping[str, str], log: int | None = None
    ) -> None:
        """`log` is a descriptor for the child's stderr."""
        self._launch = launch
        self._output = b""
        self._frozen = False
        # The child inherits the mask, so the SIGTERM that begins a drain never reaches it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
        try:
            self._popen = subprocess.Popen(
                [*host.python_command("minivllm.executor.child"), launch.child],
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
            self._popen.stdin.write(as_line(self._launch))
            self._popen.stdin.flush()
        if not (isinstance(self._launch, m.Spawn) and self._launch.host):
            return m.Spawned(self._launch.child, self._popen.pid)
        self._output = self._read()
        if not self._output.startswith(ADDRESS):
            return self.wait()
        line, _, self._output = self._output.removeprefix(ADDRESS).partition(b"\n")
        address = from_line(line)
        assert isinstance(address, m.WorkerAddress)
        return m.Spawned(self._launch.child, self._popen.pid, address)

    def wait(self) -> m.Exited:
        while more := self._read():
            self._output += more
        code = self._popen.wait()
        with contextlib.suppress(BrokenPipeError), self._popen:  # closes its pipes
            pass
        return m.Exited(self._launch.child, self._reason(code))

    def kill(self) -> None:
        self._popen.kill()

    def _read(self) -> bytes:
        """Wait for output. A loading child has no heartbeat, so kill one that stays stopped."""
        assert self._popen.stdout
        pipe = select.poll()
        stopped_for = 0
        pipe.register(self._popen.stdout, select.POLLIN)
        while not pipe.poll(1000):
            stopped_for = stopped_for + 1 if self._is_stopped() else 0
            if stopped_for >= MAX_STOPPED_SECONDS:
                self._frozen = True
                self.kill()
        return os.read(self._popen.stdout.fileno(), 1 << 16)

    def _is_stopped(self) -> bool:
        try:
            return bool(psutil.Process(self._popen.pid).status() == psutil.STATUS_STOPPED)
        except psutil.Error:
            return False

    def _reason(self, code: int) -> str:
        child = self._launch.child
        if self._frozen:
            return f"{child} was frozen by a signal"
        if code < 0:
            hint = "; the machine may be out of memory" if code == -signal.SIGKILL else ""
            return f"{child} was killed by {signal.Signals(-code).name}{hint}"
        reason = self._output.decode(errors="replace")
        return reason or (f"{child} exited with status {code}" if code else "")
