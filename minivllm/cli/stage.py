"""`minivllm stage NAME`: one entry of the Procfile."""

import contextlib
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from minivllm.errors import MinivllmError
from minivllm.settings import Settings, as_environment, configure_process
from minivllm.supervisor import LEAVING, Pulse
from minivllm.tracing.setup import start_tracing
from minivllm.tracing.tracer import TracedStage
from minivllm.utils import host, state
from minivllm.utils.logs import flush_logs, log
from minivllm.utils.process import Parent, StopSignal
from minivllm.wire import messages as m
from minivllm.wire.epochs import InEpochs
from minivllm.wire.folder import RunFolder
from minivllm.wire.loop import Stage, StageLoop
from minivllm.wire.threads import Threads
from minivllm.wire.transport import Transport

if TYPE_CHECKING:
    from minivllm.tracing.spans import Spans

LONGEST_JOB = 120  # seconds on a thread, after which the stage counts as frozen
TOKENIZER_THREADS = 2  # and as many again for chats with images
MAX_CHILDREN = 256  # the executor waits for each child on a thread


def run(options: dict[str, Any]) -> int:
    stop = StopSignal()
    name = options.pop("name")
    pulse = None if name == m.FRONTEND else Pulse()
    parent = Parent(pulse.supervisor if pulse else os.getpid())
    settings = configure_process(Settings, options, warn=name == m.FRONTEND)
    host.collect_less_often()
    folder = RunFolder(settings.port)
    with folder.claim(name), contextlib.ExitStack() as cleanup:
        process = StageProcess(name, settings, folder, stop, parent, cleanup)
        try:
            code = process.run_stage(pulse) if pulse else process.run_frontend()
        except MinivllmError:
            raise
        except Exception as error:
            if pulse:
                _crash(error)
            log.exception("unexpected error", stage=name)
            code = 1
    if pulse:
        pulse.send(LEAVING)
    flush_logs()
    os._exit(code)  # without waiting for a background thread


def _crash(error: BaseException) -> NoReturn:
    """Exit from any thread, for the supervisor to start the stage again."""
    log.error("unexpected error", exc_info=error)
    flush_logs()
    os._exit(1)


@dataclass
class StageProcess:
    """Builds and runs the named stage. Each process imports only its own."""

    name: str
    settings: Settings
    folder: RunFolder
    stop: StopSignal
    parent: Parent
    cleanup: contextlib.ExitStack
    _watched: list[Threads] = field(default_factory=list)  # whose jobs must end

    def run_frontend(self) -> int:
        # Before the inbox, so that the others never see a frontend whose port is taken.
        listener = host.listen(self.settings.host, self.settings.port)
        transport = self._open_transport(0)
        state.use(self.settings.state_dir, self)
        import uvloop

        from minivllm.frontend.server import Frontend

        frontend = Frontend(self.settings, transport, self.parent, self.folder, self._spans())
        code: int = uvloop.run(frontend.run(listener, self.stop))
        return code

    def run_stage(self, pulse: Pulse) -> int:
        def on_turn() -> None:
            if all(each.longest_job() < LONGEST_JOB for each in self._watched):
                pulse.send()

        transport = self._open_transport(pulse.restarts)
        stage = self._build(transport)
        if spans := self._spans():
            stage = TracedStage(stage, self.name, spans.add_timeline)
        stage = InEpochs(stage, self.name, pulse.restarts)
        loop = StageLoop(stage, transport, self.stop, self.parent, on_turn)
        pulse.begin(as_environment(self.settings))
        hello = m.Hello(self.name, os.getpid(), pulse.supervisor, pulse.restarts, pulse.cause)
        transport.send(m.FRONTEND, hello)
        return loop.run()

    def _spans(self) -> "Spans | None":
        if spans := start_tracing(self.name):
            self.cleanup.callback(spans.close)
        return spans

    def _open_transport(self, restarts: int) -> Transport:
        kind = Transport
        if self.name == m.SCHEDULER and self.settings.launcher == "ray":
            from minivllm.wire.network import SchedulerEnd

            kind = SchedulerEnd
        transport = kind(self.folder, self.name, restarts)
        self.cleanup.callback(transport.close)
        return transport

    def _threads(self, transport: Transport, count: int) -> Threads:
        self._watched.append(Threads(transport, count, _crash))
        return self._watched[-1]

    def _build(self, transport: Transport) -> Stage:
        settings = self.settings
        if self.name == m.TOKENIZER:
            from minivllm.tokenizer.tokenizer import TokenizerStage

            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the worker's
            by_alias = {alias: settings.of_model(alias) for alias in ("", *settings.models)}
            for_text, for_images = (self._threads(transport, TOKENIZER_THREADS) for _ in range(2))
            return TokenizerStage(by_alias, for_text, for_images)
        if self.name == m.SCHEDULER:
            from minivllm.control.stage import SchedulerStage

            return SchedulerStage(settings, restarts=transport.restarts)
        if self.name == m.DETOKENIZER:
            from minivllm.tokenizer.detokenizer import DetokenizerStage

            return DetokenizerStage(self._threads(transport, 1))
        from minivllm.executor.on_ray.launch import ray_launcher
        from minivllm.executor.stage import ExecutorStage

        self.folder.remove_children()
        environment = os.environ | as_environment(settings)
        place = ray_launcher(settings) if settings.launcher == "ray" else None
        defer = Threads(transport, MAX_CHILDREN, _crash)
        executor = ExecutorStage(environment, self.folder, defer, place)
        self.cleanup.callback(executor.kill_children)
        return executor
