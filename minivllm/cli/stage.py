"""`minivllm stage NAME`: one entry of the Procfile."""

import contextlib
import os
from typing import Any

from minivllm.errors import MinivllmError
from minivllm.settings import Settings, as_environment, configure_process
from minivllm.tracing.setup import start_tracing
from minivllm.tracing.tracer import TracedStage
from minivllm.utils import host
from minivllm.utils.logs import log
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.loop import Parent, Stage, StopSignal, defer_to_threads, run_stage
from minivllm.wire.transport import Transport

TOKENIZER_THREADS = 2  # and as many again for chats with images
MAX_CHILDREN = 256  # the executor waits for each child on a thread


def run(options: dict[str, Any]) -> int:
    stop = StopSignal()
    parent = Parent()
    name = options.pop("name")
    settings = configure_process(Settings, options, warn=name == m.FRONTEND)
    host.collect_less_often()
    folder = RunFolder(settings.port)
    with folder.claim(name), contextlib.ExitStack() as cleanup:
        # Before the inbox, so that the others never see a frontend whose port is taken.
        listener = host.listen(settings.host, settings.port) if name == m.FRONTEND else None
        transport = _open_transport(name, settings, folder)
        cleanup.callback(transport.close)
        if spans := start_tracing(name):
            cleanup.callback(spans.close)
        try:
            if listener:
                import uvloop

                from minivllm.frontend.server import Frontend

                frontend = Frontend(settings, transport, parent, folder, spans)
                code = uvloop.run(frontend.run(listener, stop))
            else:
                stage = _build(name, settings, transport, cleanup)
                stage = TracedStage(stage, name, spans.add_timeline) if spans else stage
                code = run_stage(stage, transport, stop, parent)
        except MinivllmError:
            raise
        except Exception:
            log.exception("unexpected error", stage=name)
            code = 1
    os._exit(code)  # without waiting for a background thread


def _open_transport(name: str, settings: Settings, folder: RunFolder) -> Transport:
    if name == m.SCHEDULER and settings.launcher == "ray":
        from minivllm.wire.network import SchedulerEnd

        return SchedulerEnd(folder, name)
    return Transport(folder, name)


def _build(
    name: str, settings: Settings, transport: Transport, cleanup: contextlib.ExitStack
) -> Stage:
    """Build the named stage. Each process imports only its own."""
    if name == m.TOKENIZER:
        from minivllm.tokenizer.tokenizer import TokenizerStage

        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the worker's
        defer = defer_to_threads(transport, TOKENIZER_THREADS)
        by_alias = {alias: settings.of_model(alias) for alias in ("", *settings.models)}
        return TokenizerStage(by_alias, defer, defer_to_threads(transport, TOKENIZER_THREADS))
    if name == m.SCHEDULER:
        from minivllm.control.stage import SchedulerStage

        return SchedulerStage(settings)
    if name == m.DETOKENIZER:
        from minivllm.tokenizer.detokenizer import DetokenizerStage

        return DetokenizerStage(defer_to_threads(transport, 1))
    from minivllm.executor.on_ray.launch import ray_launcher
    from minivllm.executor.stage import ExecutorStage

    environment = os.environ | as_environment(settings)
    place = ray_launcher(settings) if settings.launcher == "ray" else None
    defer = defer_to_threads(transport, MAX_CHILDREN)
    executor = ExecutorStage(environment, RunFolder(settings.port), defer, place)
    cleanup.callback(executor.kill_children)
    return executor
