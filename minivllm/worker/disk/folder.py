"""A folder of files within a limit, which processes share. The oldest by mtime are evicted.

A writer locks the file `usage`, which counts the folder's bytes so that few writes need a scan.
The count is raised before a write, so a kill can leave it too high but never too low.
"""

import contextlib
import fcntl
import io
import os
import time
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from minivllm.worker.snapshots.file_format import Bytes

SUFFIX = ".kv"
PARTIAL = "writing.partial"  # one name will do, since only the holder of the lock writes
PAGE = 4096  # bytes; a file takes a whole number of these
DIGITS = 20  # of the count
EVICT_TO = 0.9  # of the limit
LOCK_TIMEOUT, LOCK_POLL = 5.0, 0.01  # seconds: the holder may be a server that is suspended


def footprint(size: int) -> int:
    return -(-size // PAGE) * PAGE


class BlockFolder:
    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.used: int | None = None  # bytes, as of the last `reserve`
        self._limit = limit
        self._prefix = os.path.join(path, "")  # a Path for each block would cost more than its stat

    def has(self, name: str) -> bool:
        return os.path.exists(self._prefix + name)

    def touch(self, name: str, time_ns: int) -> bool:
        """Set a file's time of last use, and return whether it is there."""
        try:
            os.utime(self._prefix + name, ns=(time_ns, time_ns))
        except FileNotFoundError:
            return False
        return True

    def open(self, name: str) -> io.BufferedIOBase:
        return open(self._prefix + name, "rb")

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._prefix + name)

    @contextlib.contextmanager
    def reserve(self, sizes: list[int], keep: Container[str]) -> Iterator[int]:
        """Lock the folder and make room for files of these sizes. Yield how many of them fit."""
        with self._locked() as usage:
            count = usage.read(DIGITS)
            wanted = sum(map(footprint, sizes))
            if self.used is not None and count.isdigit() and int(count) + wanted <= self._limit:
                used = int(count)
            else:
                used = self._evict(wanted, keep)
            fitting = 0
            while fitting < len(sizes) and used + footprint(sizes[fitting]) <= self._limit:
                used += footprint(sizes[fitting])
                fitting += 1
            os.pwrite(usage.fileno(), b"%0*d" % (DIGITS, used), 0)
            self.used = used
            yield fitting

    def write(self, name: str, pieces: Iterable[Bytes], time_ns: int) -> None:
        """Call this within `reserve`. There is no fsync: the reader checks what it gets."""
        try:
            with open(self._prefix + PARTIAL, "wb", opener=_private) as file:
                file.writelines(pieces)
            self.touch(PARTIAL, time_ns)
            os.replace(self._prefix + PARTIAL, self._prefix + name)
        finally:
            self.remove(PARTIAL)

    def _evict(self, wanted: int, keep: Container[str]) -> int:
        """Scan the folder, evict if `wanted` more bytes would not fit, and return its size."""
        self.path.chmod(0o700)
        self.remove(PARTIAL)
        files = sorted(self._scan())
        used = sum(size for _, _, size in files)
        goal = self._limit if used + wanted <= self._limit else EVICT_TO * self._limit
        for _, name, size in files:
            if used + wanted <= goal:
                break
            if name not in keep:
                self.remove(name)
                used -= size
        return used

    def _scan(self) -> Iterator[tuple[int, str, int]]:
        for entry in os.scandir(self.path):
            if entry.name.endswith(SUFFIX):
                with contextlib.suppress(FileNotFoundError):  # a reader found it damaged
                    status = entry.stat()
                    yield status.st_mtime_ns, entry.name, footprint(status.st_size)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[io.FileIO]:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with open(self._prefix + "usage", "r+b", buffering=0, opener=_private) as usage:
            give_up = time.monotonic() + LOCK_TIMEOUT
            while not _try_lock(usage):
                if time.monotonic() > give_up:
                    raise TimeoutError("another process keeps the folder locked")
                time.sleep(LOCK_POLL)
            yield usage


def _try_lock(file: io.FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)
