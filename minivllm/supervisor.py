"""A Procfile entry's own process: it runs the stage as a child, and replaces one that is lost.

honcho stops everything when an entry exits, so the entry must outlive its stage. There are four
of these, so this module imports only a little of the standard library.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys

SUPERVISED = ("tokenizer", "scheduler", "executor", "detokenizer")
VARIABLE = "_MINIVLLM_SUPERVISOR"  # for the child: its pipe, its restarts and the last one's cause
ALIVE, LEAVING = b".", b"!"  # on that pipe, after a line with the settings

# Time is counted in ticks, so that a pause of the whole machine is not taken for a freeze.
TICK = 0.5  # seconds
FROZEN_AFTER = 8  # seconds
START_LIMIT = 300
FAILED_STARTS = 5  # in a row


def is_needed(stage: str) -> bool:
    return stage in SUPERVISED and VARIABLE not in os.environ


class Incarnation:
    """One process of a stage."""

    def __init__(self, command: list[str], environment: dict[str, str], history: object) -> None:
        self._pipe, theirs = os.pipe()
        environment = environment | {VARIABLE: json.dumps([theirs, history])}
        self.process = subprocess.Popen(command, env=environment, pass_fds=[theirs])
        os.close(theirs)
        self._first_line = b""
        self.leaving = self.frozen = False

    @property
    def settings(self) -> dict[str, str] | None:
        """Return the variables for its settings, if it got as far as running its stage."""
        line, whole, _ = self._first_line.partition(b"\n")
        return dict(json.loads(line)) if whole else None

    def wait(self) -> int:
        """Wait for its end, and kill it if its loop stops turning."""
        silent = 0.0
        while self.process.poll() is None:
            if not select.select([self._pipe], [], [], TICK)[0]:
                starting = b"\n" not in self._first_line and not self._is_stopped()
                silent += TICK * FROZEN_AFTER / START_LIMIT if starting else TICK
            elif self._read():
                silent = 0
            else:
                break
            if silent >= FROZEN_AFTER:
                self.frozen = True
                self.process.kill()
        code = self.process.wait()
        while select.select([self._pipe], [], [], 0)[0] and self._read():
            pass
        os.close(self._pipe)
        return code

    def cause(self, code: int) -> str:
        if self.frozen:
            return f"was frozen for {FROZEN_AFTER} s"
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else "crashed"

    def _read(self) -> bool:
        data = os.read(self._pipe, 1 << 16)
        if b"\n" not in self._first_line:
            self._first_line += data
        self.leaving |= data.endswith(LEAVING) and b"\n" in self._first_line
        return bool(data)

    def _is_stopped(self) -> bool:
        with contextlib.suppress(ChildProcessError):
            return bool(
                os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            )
        return False


class Supervisor:
    def __init__(self, name: str, arguments: list[str]) -> None:
        self._name = name
        self._command = [sys.executable, "-P", "-m", "minivllm", *arguments]
        self._child: Incarnation | None = None
        self._stopping = False

    def run(self) -> int:
        """Return the stage's exit code, once it leaves on purpose or cannot be started."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        environment = dict(os.environ)
        restarts = failed_starts = 0
        cause = ""
        while True:
            child = self._child = Incarnation(self._command, environment, [restarts, cause])
            if self._stopping and not restarts:
                child.process.terminate()
            code, settings = child.wait(), child.settings
            if child.leaving or (code >= 0 and not restarts and settings is None):
                return max(code, 0)
            if self._stopping and not restarts and settings is None:
                return 0
            cause = child.cause(code)
            failed_starts = 0 if settings else failed_starts + 1
            if failed_starts >= FAILED_STARTS:
                report = f"it {cause} as it started, {failed_starts} times in a row"
                if select.select([], [sys.stderr], [], 1)[1]:  # the log may have no reader
                    print(f"minivllm: the {self._name} keeps dying: {report}", file=sys.stderr)
                return 1
            environment |= settings or {}  # whatever has become of the config file
            restarts += 1

    def _on_signal(self, number: int, _: object) -> None:
        """The stage leaves when the frontend says so, and must be replaced until then."""
        self._stopping = True
        if self._child:
            self._child.process.send_signal(number)


class Pulse:
    """The stage's end of the pipe."""

    def __init__(self) -> None:
        self._pipe, (self.restarts, self.cause) = json.loads(os.environ.pop(VARIABLE))
        self.supervisor = os.getppid()
        os.set_inheritable(self._pipe, False)

    def begin(self, settings: dict[str, str]) -> None:
        with open(self._pipe, "w", closefd=False) as pipe:
            print(json.dumps(settings), file=pipe)
        os.set_blocking(self._pipe, False)  # a supervisor that is stopped must not stop its stage

    def send(self, sign: bytes = ALIVE) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, sign)
