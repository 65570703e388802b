"""What `state_dir` holds, and a lock that keeps `prune` away while it is in use."""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

CACHES = {  # a start makes these again, with no network
    "weights": "packed weights",
    "kernels": "compiled kernels",
    "prepared": "prepared tokenizers",
    "prefix-cache": "the prefix cache",
    "adapters": "copies of adapters",
    "self-check": "self-check results",
    "digests": "hashes of weights",
    "checked": "receipts of downloads",
}
KEPT = {"snapshots": "snapshots (prune keeps them)"}
ORIGIN = ".origin"  # in a folder of downloads: the URL that they came from


def size(path: Path) -> int:
    total = 0
    for each in (path, *path.rglob("*")):
        with contextlib.suppress(OSError):  # a server may be deleting it
            total += each.lstat().st_size * each.is_file()
    return total


def use(state_dir: Path, user: object) -> None:
    """Hold a shared lock for as long as `user` lives: a restarted stage reads these files again."""
    with contextlib.suppress(OSError):  # whoever needs the folder will report this
        weakref.finalize(user, os.close, descriptor := _open(state_dir))
        fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextlib.contextmanager
def claim(state_dir: Path) -> Iterator[None]:
    """Have the folder alone, or raise BlockingIOError."""
    descriptor = _open(state_dir)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _open(state_dir: Path) -> int:
    state_dir.mkdir(parents=True, exist_ok=True)
    return os.open(state_dir, os.O_RDONLY)
