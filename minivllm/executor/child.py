"""The program that the executor's children run: prepare a model, or be a worker."""

import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from minivllm.errors import MinivllmError, ModelError
from minivllm.executor.process import ADDRESS, as_line, from_line
from minivllm.settings import Settings, load_settings
from minivllm.utils import host
from minivllm.utils.logs import configure_logs, log, route_library_logs
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.transport import Sockets, Transport
from minivllm.worker.snapshots.store import FolderStore, RemoteStore, SnapshotStore

REASONS = 99  # the descriptor that stdout moves to


def main() -> int:
    os.dup2(1, REASONS, inheritable=False)
    os.dup2(2, 1)  # whatever a library prints belongs in the log
    order = from_line(sys.stdin.buffer.readline())
    assert isinstance(order, m.Prepare | m.Spawn)
    try:
        settings = load_settings(Settings, {})
        configure_logs(settings.log_level, settings.log_format)
        route_library_logs()
        host.collect_less_often()
        if isinstance(order, m.Prepare):
            _prepare(order, settings)
        elif order.host:
            _work_far_away(order, settings)
        else:
            _work(
                order, settings, _open_transport(order, settings), FolderStore(settings.state_dir)
            )
    except Exception as error:
        _fail(order.child, error)
    return 0


def _open_transport(order: m.Prepare | m.Spawn, settings: Settings) -> Transport:
    folder = RunFolder(settings.port)
    transport = Transport(folder, order.child)
    _die_with_parent(lambda: folder.remove(order.child))
    return transport


def _fail(child: str, error: BaseException) -> NoReturn:
    """From any thread. The executor passes the reason on to the scheduler."""
    reason = str(error)
    if not isinstance(error, MinivllmError):
        log.error("unexpected error", child=child, exc_info=error)
        reason = f"{child} failed: {type(error).__name__}: {error}"
    os.write(REASONS, reason[:4000].encode(errors="replace"))
    os._exit(1)


def _prepare(order: m.Prepare, settings: Settings) -> None:
    transport = _open_transport(order, settings)
    from minivllm.loader.prepare import prepare
    from minivllm.loader.sizes import weight_bytes

    manifest = prepare(
        order.instance, order.model, order.revision, settings.state_dir, settings.draft_model
    )
    transport.send(m.SCHEDULER, m.Prepared(manifest, weight_bytes(manifest, settings.precision)))
    transport.close(linger=10)


def _work_far_away(order: m.Spawn, settings: Settings) -> NoReturn:
    from minivllm.wire.network import WorkerEnd

    _die_with_parent()
    transport = WorkerEnd(order, lambda error: _fail(order.child, error))
    os.write(REASONS, ADDRESS + as_line(transport.address))
    from minivllm.loader.prepare import fetch_here

    try:
        order.manifest = fetch_here(order.manifest, settings.state_dir)
    except ModelError as error:
        raise ModelError(f"on the Ray node {order.host}, {error}") from None
    _work(order, settings, transport, RemoteStore(transport.to_store))


def _work(order: m.Spawn, settings: Settings, transport: Sockets, store: SnapshotStore) -> NoReturn:
    from minivllm.worker.loop import run_worker
    from minivllm.worker.worker import Worker

    run_worker(Worker(order, settings, store), transport, lambda error: _fail(order.child, error))


def _die_with_parent(clear_up: Callable[[], None] = lambda: None) -> None:
    def watch() -> None:
        os.read(0, 1)  # the pipe closes when the parent ends, however it ends
        clear_up()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    os._exit(main())  # without waiting for the libraries' threads
