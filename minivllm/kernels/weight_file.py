"""Packed weights in a file that every worker maps, so that they are in memory once.

The file has the arrays, then a JSON index of them, then the index's length.
"""

import contextlib
import hashlib
import json
import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from minivllm.utils.logs import log

PACKING_VERSION = 3  # raise it when the same checkpoint would be packed into other bytes
UNUSED_DAYS = 14  # after which a file is deleted to make room for a new one
PACKING_THREADS = 2  # each holds a layer's matrices, several times over
ALIGNMENT, HUGE_PAGE = 128, 2 << 20

Fields = dict[str, Any]  # one packed weight: numbers, and flat arrays
Packers = dict[str, Callable[[], list[Fields]]]  # by the name of a layer's matrices


class WeightFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with contextlib.suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        length = int.from_bytes(self._map[-8:], "little")
        self._index = json.loads(self._map[max(0, len(self._map) - 8 - length) : -8])
        # Touched now, so that no request waits for the disk.
        np.frombuffer(self._map, np.uint8)[:: mmap.PAGESIZE].max()

    def __getitem__(self, name: str) -> list[Fields]:
        return [
            {k: np.frombuffer(self._map, *v) if isinstance(v, list) else v for k, v in part.items()}
            for part in self._index[name]
        ]


def open_weights(state_dir: Path, key: str, packers: Packers) -> WeightFile | None:
    """The file that `key` names, made if it is absent or cut short. None if it cannot be kept."""
    name = hashlib.sha256(f"{PACKING_VERSION} {key}".encode()).hexdigest()[:24]
    path = state_dir / "weights" / f"{name}.packed"
    try:
        return _open_or_make(path, packers)
    except OSError as error:
        log.warning("this worker keeps its own weights", file=str(path), cause=error.strerror)
        return None


def _open_or_make(path: Path, packers: Packers) -> WeightFile:
    if whole := _open_if_whole(path):
        return whole
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if whole := _open_if_whole(path):  # another worker was making it
            return whole
        log.info("packing the weights; later starts reuse them")
        _prune(path.parent)
        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                _write(file, packers)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return WeightFile(path)


def _open_if_whole(path: Path) -> WeightFile | None:
    with contextlib.suppress(OSError):
        os.utime(path)
    with contextlib.suppress(FileNotFoundError, ValueError):
        return WeightFile(path)
    return None


def _write(file: BinaryIO, packers: Packers) -> None:
    def place(array: np.ndarray) -> list[Any]:
        start = file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR)
        file.write(array.data)
        return [array.dtype.str, array.size, start]

    def keep(part: Fields) -> Fields:
        return {k: place(v) if isinstance(v, np.ndarray) else v for k, v in part.items()}

    index = {name: list(map(keep, parts)) for name, parts in _packed_in_order(packers)}
    file.seek(-file.tell() % HUGE_PAGE + mmap.PAGESIZE, os.SEEK_CUR)
    text = json.dumps(index).encode()
    file.write(text + len(text).to_bytes(8, "little"))
    file.flush()
    os.fsync(file)
    # Read back through the map, the file comes in huge pages where the system has them.
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _packed_in_order(packers: Packers) -> Iterator[tuple[str, list[Fields]]]:
    """Pack a few ahead, and no more: `Executor.map` would hold a whole model for a slow disk."""
    with ThreadPoolExecutor(PACKING_THREADS) as threads:
        ahead: deque[Future[list[Fields]]] = deque()
        packs = iter(packers.values())
        for name in packers:
            ahead += map(threads.submit, islice(packs, PACKING_THREADS + 1 - len(ahead)))
            yield name, ahead.popleft().result()


def _prune(folder: Path) -> None:
    """Delete files long unused. A worker that has one mapped is not harmed."""
    for path in (*folder.glob("*.packed"), *folder.glob("*.partial")):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > UNUSED_DAYS * 86400:
                path.unlink()
