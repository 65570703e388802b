"""Notice that whatever started this process has died without stopping it."""

import contextlib
import os

import psutil


class Parent:
    def __init__(self) -> None:
        self._pid = os.getppid()
        self._behind: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            # honcho runs each entry from a multiprocessing child, which outlives honcho itself.
            parent = psutil.Process(self._pid)
            command, above = parent.cmdline(), parent.parent()
            if above and "multiprocessing.forkserver" in " ".join(command):
                self._behind = above.parent()
            elif above and (command == above.cmdline() or "--multiprocessing-fork" in command):
                self._behind = above

    def gone(self) -> bool:
        try:
            dead = self._behind is not None and self._behind.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            dead = True
        return dead or os.getppid() != self._pid
