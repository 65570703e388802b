"""`minivllm serve`: run the Procfile's five processes from any folder."""

import asyncio
import contextlib
import io
import os
import sys
import threading
from asyncio.subprocess import PIPE, STDOUT, Process
from datetime import datetime
from signal import SIGINT, SIGKILL, SIGTERM, Signals
from typing import Any

from honcho.colour import get_colours
from honcho.printer import Message, Printer

from minivllm.cli.translation import unread_variables
from minivllm.settings import Settings, as_environment, configure_process
from minivllm.utils import host
from minivllm.utils.logs import log
from minivllm.utils.output import LineWriter
from minivllm.utils.tls import check_certificate
from minivllm.wire.messages import FRONTEND, STAGES

KILL_AFTER = 5  # seconds from the first stage's exit until the others are killed


def run(options: dict[str, Any]) -> int:
    notes = options.pop("notes")
    settings = configure_process(Settings, options, warn=False)
    for note in (*notes, *unread_variables(os.environ)):
        log.info(note)
    check_startable(settings)
    commands = {name: [*host.python_command("minivllm"), "stage", name] for name in STAGES}
    supervisor = Supervisor(prefix=settings.log_format == "text")  # a prefix would spoil JSON
    return asyncio.run(supervisor.run(commands, os.environ | as_environment(settings)))


def check_startable(settings: Settings) -> None:
    """Raise one error now, where five processes would each report theirs later."""
    host.listen(settings.host, settings.port).close()
    if settings.tls_cert:
        check_certificate(settings.tls_cert, settings.tls_key)
    for path in filter(None, (settings.of_model(a).chat_template for a in ("", *settings.models))):
        from minivllm.tokenizer.chat.model import read_template

        read_template(path)
    if settings.launcher == "ray":
        host.require_extra("ray", "launcher = ray")
    if settings.grpc_port:
        host.require_extra("grpc", "grpc_port")
        host.listen(settings.host, settings.grpc_port, "grpc_port").close()


class Supervisor:
    """Relays the stages' output in honcho's format, and stops them all when one exits."""

    def __init__(self, prefix: bool) -> None:
        self._printer = Printer(sys.stdout, "", max(map(len, STAGES)), prefix=prefix)
        self._output = LineWriter(self._report_loss)  # a paused stdout must not stall the stages
        self._printing = threading.RLock()
        self._running: dict[str, Process] = {}
        self._signalled = False

    async def run(self, commands: dict[str, list[str]], environment: dict[str, str]) -> int:
        """Return 0 if a signal stopped the stages and none of them failed, else 1."""
        signals = asyncio.Queue[Signals]()  # a signal waits here until every stage has started
        for number in (SIGTERM, SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        for name, command in commands.items():
            self._running[name] = await asyncio.create_subprocess_exec(
                *command,
                env=environment,
                stdout=PIPE,
                stderr=STDOUT,
                limit=sys.maxsize,  # of a line
                start_new_session=True,
            )
            self._print(f"{name} started (pid={self._running[name].pid})")
        exits = list(map(asyncio.create_task, map(self._relay, commands, get_colours())))
        forwarding = asyncio.create_task(self._forward(signals))
        await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        forwarding.cancel()
        if not self._signalled:
            self._signal_all(SIGTERM)
        await asyncio.wait(exits, timeout=KILL_AFTER)
        self._signal_all(SIGKILL)
        codes = set(await asyncio.gather(*exits))
        self._output.flush()
        return 0 if self._signalled and codes <= {0, -SIGTERM, -SIGINT} else 1

    async def _relay(self, name: str, colour: str) -> int:
        """Print a stage's lines until it and its children have exited, and return its code."""
        process = self._running[name]
        assert process.stdout
        async for line in process.stdout:
            self._print(line, name, colour)
        self._print(f"{name} stopped (rc={await process.wait()})")
        return await self._running.pop(name).wait()

    async def _forward(self, signals: asyncio.Queue[Signals]) -> None:
        """The first signal begins the frontend's drain, and a later one cuts it short."""
        self._print(f"{(await signals.get()).name} received")
        self._signalled = True
        self._signal_all(SIGTERM)
        while True:
            self._print(f"{(await signals.get()).name} received")
            with contextlib.suppress(KeyError, ProcessLookupError):
                os.kill(self._running[FRONTEND].pid, SIGINT)

    def _signal_all(self, number: Signals) -> None:
        for name, process in self._running.items():
            self._print(f"sending {number.name} to {name} (pid {process.pid})")
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def _print(self, line: str | bytes, name: str = "system", colour: str | None = None) -> None:
        message = Message("line", line, datetime.now(), name, colour)
        with self._printing:
            self._printer.output = text = io.StringIO()
            self._printer.write(message)
        self._output.write(sys.stdout, text.getvalue())

    def _report_loss(self, lines: int) -> None:
        self._print(f"the log was not being read, so {lines} lines were dropped")
