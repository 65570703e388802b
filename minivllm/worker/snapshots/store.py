"""The folder of snapshots, which is on the server's machine wherever the workers are."""

import io
import itertools
import os
import re
from pathlib import Path
from typing import Any, Protocol

import msgpack
import zmq

READ_AHEAD = 1 << 20  # bytes
TIMEOUT = 120  # seconds for one operation on another machine's disk


class SnapshotStore(Protocol):
    def __call__(self, operation: str, name: str, *arguments: Any) -> Any:
        """Do one of `FolderStore`'s operations on the file `name`. A failure is an OSError."""


def open_on(store: SnapshotStore, name: str) -> io.BufferedIOBase:
    return io.BufferedReader(_Reader(store, name), READ_AHEAD)


class _Reader(io.RawIOBase):
    def __init__(self, store: SnapshotStore, name: str) -> None:
        self._store = store
        self._name = name
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._store("read", self._name, self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


class FolderStore:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "snapshots"

    def __call__(self, operation: str, name: str, *arguments: Any) -> Any:
        return getattr(self, f"_do_{operation}")(self._path(name), *arguments)

    def answer(self, call: bytes) -> bytes:
        """Carry out a `RemoteStore`'s encoded call, and encode its error or its result."""
        try:
            answer: bytes = msgpack.packb((None, self(*msgpack.unpackb(call))))
        except OSError as error:
            answer = msgpack.packb(((error.errno, error.strerror, error.filename), None))
        return answer

    def _path(self, name: str) -> Path:
        if not re.fullmatch(r"[^/\0]+\.(kv|partial)", name):
            raise OSError(22, "Not a snapshot's name", name)
        return self._folder / name

    def _do_begin(self, path: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.touch(mode=0o600)  # it will hold users' prompts

    def _do_append(self, path: Path, data: bytes) -> None:
        with path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(data)

    def _do_size(self, path: Path) -> int | None:
        return path.stat().st_size if path.is_file() else None

    def _do_read(self, path: Path, offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            return os.pread(file.fileno(), size, offset)

    def _do_publish(self, path: Path, name: str) -> None:
        with path.open("ab") as file:
            os.fsync(file)
        path.replace(self._path(name))

    def _do_remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)


class RemoteStore:
    """Forwards calls to the executor's `FolderStore`. Only one thread may use it at a time.

    The socket is a DEALER that faces a REP: libzmq's REQ fails as an authenticating listener.
    """

    def __init__(self, socket: "zmq.Socket[bytes]") -> None:
        self._socket = socket
        self._tickets = itertools.count()
        socket.sndtimeo = socket.rcvtimeo = 1000 * TIMEOUT

    def __call__(self, operation: str, name: str, *arguments: Any) -> Any:
        ticket = b"%d" % next(self._tickets)
        try:
            self._socket.send_multipart([ticket, b"", msgpack.packb((operation, name, *arguments))])
            while (answer := self._socket.recv_multipart())[0] != ticket:
                pass  # a late answer to a call that timed out
        except zmq.Again:
            raise TimeoutError(110, "The server's machine does not answer") from None
        error, result = msgpack.unpackb(answer[-1])
        if error:
            raise OSError(*error)
        return result
