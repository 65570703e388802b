"""`minivllm serve`: the Procfile's five processes, run by honcho's library from any folder."""

import contextlib
import os
import shlex
import signal
import sys
import threading
from typing import Any

from honcho.manager import Manager
from honcho.printer import Printer

from minivllm import host
from minivllm.cli.startup import start_up
from minivllm.frontend.listener import listen
from minivllm.settings import Settings, as_environment
from minivllm.wire.messages import FRONTEND, STAGES


class _Manager(Manager):  # type: ignore[misc]
    """honcho passes on only the first signal; the frontend needs the second, to cut its drain."""

    signals = 0

    def terminate(self) -> None:
        if not self._all_started():  # too early for honcho to know their ids
            threading.Timer(0.1, self.terminate).start()
            return
        if not self._any_stopped():
            self.signals += 1
            if self.signals > 1:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._processes[FRONTEND]["pid"], signal.SIGINT)
        super().terminate()

    def stopped_cleanly(self) -> bool:
        codes = {process["returncode"] for process in self._processes.values()}
        return self.signals > 0 and codes <= {0, -signal.SIGTERM}


def run(options: dict[str, Any]) -> int:
    settings = start_up(Settings, options, warn=False)
    listen(settings.host, settings.port).close()  # one message now, not five processes' later
    # Our lines carry their own time, and a prefix would spoil JSON.
    manager = _Manager(Printer(sys.stdout, time_format="", prefix=settings.log_format == "text"))
    environment = os.environ | as_environment(settings)
    for name in STAGES:
        command = f"exec {shlex.join(host.python_command('minivllm'))} stage {name}"
        manager.add_process(name, command, env=environment)
    manager.loop()
    return 0 if manager.stopped_cleanly() else 1
