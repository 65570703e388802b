"""`minivllm serve`: the Procfile's five processes, run by honcho's library from any folder."""

import contextlib
import os
import shlex
import signal
import sys
from typing import Any

from honcho.manager import Manager
from honcho.printer import Printer

from minivllm.cli.startup import start_up
from minivllm.frontend.http.listener import listen
from minivllm.settings import Settings, as_environment
from minivllm.utils import host
from minivllm.utils.extras import require_extra
from minivllm.wire.messages import FRONTEND, STAGES


class _Manager(Manager):  # type: ignore[misc]
    """honcho's, but it bears a signal while it is starting, and passes a second one on."""

    def __init__(self, printer: Printer) -> None:
        super().__init__(printer)
        self._pid, self._signals, self._too_early = os.getpid(), 0, False

    def terminate(self) -> None:
        if os.getpid() != self._pid:  # honcho's forks keep its signal handler for a moment
            return
        if not self._any_stopped():
            self._signals += 1
        if not self._all_started():
            self._too_early = True
            return
        if self._signals > 1 and not self._any_stopped():  # the frontend then cuts its drain
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._processes[FRONTEND]["pid"], signal.SIGINT)
        super().terminate()

    def _any_stopped(self) -> bool:
        """When this holds and it knows every id, honcho's loop calls `terminate`."""
        return self._too_early or bool(super()._any_stopped())

    def stopped_cleanly(self) -> bool:
        codes = {process["returncode"] for process in self._processes.values()}
        return self._signals > 0 and codes <= {0, -signal.SIGTERM, -signal.SIGINT}


def run(options: dict[str, Any]) -> int:
    settings = start_up(Settings, options, warn=False)
    listen(settings.host, settings.port).close()  # one message now, not five processes' later
    if settings.launcher == "ray":
        require_extra("ray", "launcher = ray")
    if settings.grpc_port:
        require_extra("grpc", "grpc_port")
        listen(settings.host, settings.grpc_port, "grpc_port").close()
    # Our lines carry their own time, and a prefix would spoil JSON.
    manager = _Manager(Printer(sys.stdout, time_format="", prefix=settings.log_format == "text"))
    environment = os.environ | as_environment(settings)
    for name in STAGES:
        command = f"exec {shlex.join(host.python_command('minivllm'))} stage {name}"
        manager.add_process(name, command, env=environment)
    manager.loop()
    return 0 if manager.stopped_cleanly() else 1
