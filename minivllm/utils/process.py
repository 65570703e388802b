"""Notice a stop signal, and the end of other processes."""

import contextlib
import signal

import psutil


class StopSignal:
    """A flag that SIGTERM and SIGINT set, in place of ending the process."""

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "received", True))


class Parent:
    """Notices that whatever started a Procfile entry has died without stopping it."""

    def __init__(self, entry: int) -> None:
        """`entry` is the pid of the frontend, or of a stage's supervisor."""
        self._chain: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            self._chain.append(psutil.Process(entry))
            self._chain.append(parent := psutil.Process(self._chain[0].ppid()))
            # honcho runs each entry from a multiprocessing child, which outlives honcho itself.
            command = parent.cmdline()
            above = parent.parent()
            if above and "multiprocessing.forkserver" in " ".join(command):
                self._chain += filter(None, [above.parent()])
            elif above and (command == above.cmdline() or "--multiprocessing-fork" in command):
                self._chain.append(above)

    def gone(self) -> bool:
        return any(has_ended(each.pid) for each in self._chain)


def has_ended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, OSError):  # no file is left to open, say
        return False
