"""The run folder: where one server's sockets live. It is private, and there is one per port."""

import contextlib
import fcntl
import os
import socket
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from minivllm.errors import SettingsError
from minivllm.wire.messages import EXECUTOR

MAX_BASE_BYTES = 50  # a socket's whole path must fit in 104 bytes
ADMIN_KEY = "admin_key"


def _base() -> Path:
    base = tempfile.gettempdir()
    return Path("/tmp" if len(os.fsencode(base)) > MAX_BASE_BYTES else base)


def running_ports() -> list[int]:
    """Return the ports of this user's servers. A killed server leaves its folder, so try each."""
    names = (path.name.rpartition("-")[2] for path in _base().glob(f"minivllm-{os.getuid()}-*"))
    return sorted(int(name) for name in names if name.isdecimal() and RunFolder(int(name)).live())


class RunFolder:
    def __init__(self, port: int) -> None:
        self.port = port
        self.path = _base() / f"minivllm-{os.getuid()}-{port}"
        self._locks: dict[str, int] = {}  # the descriptors of this process's claims, by name
        self._admin_key: str | None = None

    def create(self) -> None:
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(mode=0o700)
        self._check_private()

    def has_sockets(self, name: str) -> bool:
        return (self.path / f"{name}.inbox").exists()

    def renew(self, name: str) -> None:
        """Make the folder again, with the lock and the key that this process had in it."""
        self.create()
        if name in self._locks:
            os.close(self._locks.pop(name))
            self._locks[name] = self._lock(self.path / f"{name}.lock")
        self._write_admin_key()

    def inbox(self, name: str) -> str:
        return f"ipc://{self.path / name}.inbox"

    def tap(self, name: str) -> str:
        return f"ipc://{self.path / name}.tap"

    def admin_key(self) -> str | None:
        """Return the admin key that the server generated, if it did."""
        with contextlib.suppress(FileNotFoundError):
            self._check_private()
            return (self.path / ADMIN_KEY).read_text().strip()
        return None

    @contextlib.contextmanager
    def offer_admin_key(self, key: str | None) -> Iterator[None]:
        (file := self.path / ADMIN_KEY).unlink(missing_ok=True)
        self._admin_key = key
        self._write_admin_key()
        try:
            yield
        finally:
            self._admin_key = None
            file.unlink(missing_ok=True)

    def sweep(self, names: Iterable[str]) -> None:
        """Remove the files of each named process that is no longer running."""
        for name in names:
            with contextlib.suppress(SettingsError), self.claim(name):
                if name == EXECUTOR:
                    self.remove_children()

    def remove_children(self) -> None:
        """Remove the files of the executor's children, which die with it."""
        for path in [*self.path.glob("worker-*.inbox"), *self.path.glob("preparer.*.inbox")]:
            self.remove(path.stem)

    def tapped(self) -> list[str]:
        """Return the names of the processes that have a tap socket."""
        with contextlib.suppress(FileNotFoundError):
            self._check_private()
        return [path.stem for path in self.path.glob("*.tap")]

    def live(self) -> bool:
        with contextlib.suppress(SettingsError):
            for name in self.tapped():
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.setblocking(False)
                    if not probe.connect_ex(f"{self.path / name}.tap"):
                        return True
        return False

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[None]:
        """Lock `name` for this process, since a second bind would silently steal its socket."""
        self._locks[name] = self._lock(self.path / f"{name}.lock")
        try:
            yield
        finally:
            if name in self._locks:  # else another server has taken the name since
                self.remove(name)
                os.close(self._locks.pop(name))

    def remove(self, name: str) -> None:
        for suffix in ("inbox", "tap", "lock"):
            (self.path / f"{name}.{suffix}").unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the last process to leave succeeds
            self.path.rmdir()

    def _write_admin_key(self) -> None:
        if self._admin_key:
            (file := self.path / ADMIN_KEY).touch(mode=0o600)
            file.write_text(self._admin_key + "\n")

    def _lock(self, path: Path) -> int:
        while True:  # a server that is leaving may remove the file or the folder under us
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as cleanup:
                self.create()
                lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
                cleanup.callback(os.close, lock)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise SettingsError(
                        f"port {self.port} is in use by another minivllm; "
                        "stop it, or choose another port"
                    ) from None
                if os.path.samestat(os.fstat(lock), path.stat()):
                    cleanup.pop_all()
                    return lock

    def _check_private(self) -> None:
        info = self.path.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
            raise SettingsError(
                f"{self.path} must be a folder that only you can open; remove it or set TMPDIR"
            )
