"""The program that the executor's children run: prepare a model, or be a worker."""

import ctypes
import os
import signal
import sys
import threading
from typing import NoReturn

from minivllm.errors import MinivllmError, ModelError
from minivllm.executor.process import ADDRESS, as_line, from_line
from minivllm.settings import Settings, configure_process
from minivllm.utils import host
from minivllm.utils.logs import flush_logs, log
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.transport import Sockets, Transport
from minivllm.worker.snapshots.store import FolderStore, RemoteStore, SnapshotStore

TO_PARENT = 99  # the descriptor that stdout moves to
PR_SET_PDEATHSIG = 1


def main() -> int:
    os.dup2(1, TO_PARENT, inheritable=False)
    os.dup2(2, 1)  # whatever a library prints belongs in the log
    launch = from_line(sys.stdin.buffer.readline())
    assert isinstance(launch, m.Prepare | m.Spawn)
    try:
        settings = configure_process(Settings, {}, warn=False).of_model(launch.alias)
        host.collect_less_often()
        if isinstance(launch, m.Prepare):
            _prepare(launch, settings)
        elif launch.host:
            _run_remotely(launch, settings)
        else:
            transport = _open_transport(launch, settings)
            _run(launch, settings, transport, FolderStore(settings.state_dir))
    except Exception as error:
        _fail(launch.child, error)
    return 0


def _open_transport(launch: m.Prepare | m.Spawn, settings: Settings) -> Transport:
    folder = RunFolder(settings.port)
    transport = Transport(folder, launch.child)
    _die_with_parent()
    # Even if this process is stopped, or its threads cannot run.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    return transport


def _fail(child: str, error: BaseException) -> NoReturn:
    """Exit from any thread, with a reason that the executor passes on to the scheduler."""
    reason = str(error)
    if not isinstance(error, MinivllmError):
        log.error("unexpected error", child=child, exc_info=error)
        reason = f"{child} failed: {type(error).__name__}: {error}"
    os.write(TO_PARENT, reason[:4000].encode(errors="replace"))
    flush_logs()
    os._exit(1)


def _prepare(launch: m.Prepare, settings: Settings) -> None:
    transport = _open_transport(launch, settings)
    from minivllm.loader.budget import local_budget
    from minivllm.loader.prepare import prepare
    from minivllm.loader.sizes import weight_bytes

    budget = local_budget(settings) if settings.one_machine else None  # else each node checks
    manifest = prepare(
        launch.instance,
        launch.model,
        launch.revision,
        settings.state_dir,
        settings.draft_model,
        budget,
        settings.pooling,
    )
    copy = weight_bytes(manifest, "int4") if settings.speculation == "self" else 0
    size = weight_bytes(manifest, settings.precision, settings.dtype) + copy
    transport.send(m.SCHEDULER, m.Prepared(manifest, size))
    transport.close(linger=10)


def _run_remotely(spawn: m.Spawn, settings: Settings) -> NoReturn:
    from minivllm.wire.network import WorkerEnd

    _die_with_parent()
    transport = WorkerEnd(spawn, lambda error: _fail(spawn.child, error))
    os.write(TO_PARENT, ADDRESS + as_line(transport.address))
    from minivllm.loader.budget import local_budget
    from minivllm.loader.prepare import fetch_here

    try:
        spawn.manifest = fetch_here(spawn.manifest, settings.state_dir, local_budget(settings))
    except ModelError as error:
        raise ModelError(f"on the Ray node {spawn.host}, {error}") from None
    _run(spawn, settings, transport, RemoteStore(transport.to_store))


def _run(spawn: m.Spawn, settings: Settings, transport: Sockets, store: SnapshotStore) -> NoReturn:
    from minivllm.worker.loop import run_worker
    from minivllm.worker.worker import Worker

    run_worker(Worker(spawn, settings, store), transport, lambda error: _fail(spawn.child, error))


def _die_with_parent() -> None:
    def watch() -> None:
        os.read(0, 1)  # the pipe closes when the parent ends, however it ends
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    os._exit(main())  # without waiting for the libraries' threads
