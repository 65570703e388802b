"""Notice that whatever started this process has died without stopping it."""

import contextlib
import os

import psutil


class Parent:
    def __init__(self) -> None:
        self._pid = os.getppid()
        self._launcher: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            # honcho runs each entry from a multiprocessing child, which outlives honcho itself.
            parent = psutil.Process(self._pid)
            command = parent.cmdline()
            above = parent.parent()
            if above and "multiprocessing.forkserver" in " ".join(command):
                self._launcher = above.parent()
            elif above and (command == above.cmdline() or "--multiprocessing-fork" in command):
                self._launcher = above

    def gone(self) -> bool:
        try:
            dead = self._launcher is not None and self._launcher.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            dead = True
        return dead or os.getppid() != self._pid
