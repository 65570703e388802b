"""Write lines to a stream that nobody may be reading, without ever waiting long for it."""

import array
import contextlib
import fcntl
import os
import select
import stat
import termios
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TextIO

import psutil

BACKLOG_BYTES = 4 << 20  # of lines that wait for the reader; later ones are dropped
PATIENCE = 0.05  # seconds that the first line of a backlog is waited for
FLUSH_TIMEOUT = 1.0  # seconds that an exit waits for a reader that takes nothing
RELAY_PIPE_BYTES = 1 << 20


class LineWriter:
    """A line is written at once if the stream has room, and else by a thread, in order."""

    def __init__(self, on_loss: Callable[[int], None], relay: int | None = None) -> None:
        """`on_loss` is told how many lines were dropped. `relay` is a pipe further downstream."""
        self._on_loss = on_loss
        self._relay = relay
        self._backlog: deque[tuple[int, bytes]] = deque()
        self._backlog_bytes = self._dropped = 0
        self._changed = threading.Condition()
        self._progress_at = 0.0

    def write(self, stream: TextIO, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a stage must outlive its log's reader
            try:
                descriptor = stream.fileno()
            except (OSError, AttributeError):  # it is in memory
                return print(text, end="", file=stream, flush=True)
            self._write(descriptor, text.encode(stream.encoding, "backslashreplace"))

    def flush(self) -> None:
        """Wait for the backlog, as long as it moves."""
        with self._changed:
            while self._backlog and time.monotonic() - self._progress_at < FLUSH_TIMEOUT:
                self._changed.wait(PATIENCE)

    def _write(self, descriptor: int, line: bytes) -> None:
        with self._changed:
            if not self._backlog and len(line) <= select.PIPE_BUF and self._has_room(descriptor):
                return _write_all(descriptor, line)
            if self._backlog_bytes > BACKLOG_BYTES:
                self._dropped += 1
                return
            self._backlog.append((descriptor, line))
            self._backlog_bytes += len(line)
            if len(self._backlog) == 1:
                self._progress_at = time.monotonic()
                threading.Thread(target=self._drain, daemon=True).start()
                self._changed.wait(PATIENCE)  # it may be a long traceback, just before an exit

    def _has_room(self, descriptor: int) -> bool:
        poller = select.poll()
        poller.register(descriptor, select.POLLOUT)
        return bool(poller.poll(0)) and not _is_filling(self._relay)

    def _drain(self) -> None:
        more = True
        while more:
            descriptor, line = self._backlog[0]
            while _is_filling(self._relay):
                time.sleep(PATIENCE)
            with contextlib.suppress(OSError):
                _write_all(descriptor, line)
            with self._changed:
                self._backlog.popleft()
                self._backlog_bytes -= len(line)
                self._progress_at = time.monotonic()
                if not (more := bool(self._backlog)):
                    dropped, self._dropped = self._dropped, 0
                    self._changed.notify_all()
        if dropped:
            self._on_loss(dropped)


def honchos_pipe() -> int | None:
    """Open the pipe that honcho passes our lines on to, if it has one.

    honcho takes every line, and once that pipe is full it hoards them and cannot act on a signal.
    So lines have to wait here instead.
    """
    if "HONCHO_PROCESS_NAME" not in os.environ:
        return None
    with contextlib.suppress(OSError, AttributeError, psutil.Error):
        honcho = next(filter(_is_honcho, psutil.Process().parents()), None)
        if honcho and stat.S_ISFIFO(os.stat(path := f"/proc/{honcho.pid}/fd/1").st_mode):
            pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            with contextlib.suppress(OSError):  # room for the lines that honcho has taken already
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, RELAY_PIPE_BYTES)
            return pipe
    return None


def _is_honcho(process: psutil.Process) -> bool:
    return "honcho" in map(os.path.basename, process.cmdline()[:3])


def _is_filling(pipe: int | None) -> bool:
    if pipe is None:
        return False
    fcntl.ioctl(pipe, termios.FIONREAD, unread := array.array("i", [0]))
    return unread[0] > fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) // 4


def _write_all(descriptor: int, data: bytes) -> None:
    """Write past Python's buffer, whose lock a blocked thread would still hold at the exit."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # the reader has made the pipe non-blocking
            time.sleep(PATIENCE)
