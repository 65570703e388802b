"""The program that the executor's children run: prepare a model, or be a worker."""

import os
import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn

import structlog

from minivllm import host
from minivllm.errors import MinivllmError
from minivllm.logs import configure_logs, route_library_logs
from minivllm.settings import Settings, load_settings
from minivllm.wire import codec
from minivllm.wire import messages as m
from minivllm.wire.folder import RunFolder
from minivllm.wire.loop import defer_to_threads
from minivllm.wire.post import Post, has_frame

if TYPE_CHECKING:
    from minivllm.worker.worker import Worker

REASONS = 99  # the descriptor that stdout moves to
HEARTBEAT_INTERVAL = 0.5  # seconds
SIDE_THREADS = 3  # for grammars and snapshots

log = structlog.get_logger()


def main() -> int:
    os.dup2(1, REASONS, inheritable=False)
    os.dup2(2, 1)  # whatever a library prints belongs in the log
    order = codec.decode(bytes.fromhex(sys.stdin.readline()))
    assert isinstance(order, m.Prepare | m.Spawn)
    settings = load_settings(Settings, {})
    configure_logs(settings.log_level, settings.log_format)
    route_library_logs()
    host.collect_less_often()
    folder = RunFolder(settings.port)
    post = Post(folder, order.child)
    threading.Thread(target=_die_with_executor, args=(folder, order.child), daemon=True).start()
    try:
        if isinstance(order, m.Prepare):
            _prepare(order, settings, post)
        else:
            _work(order, settings, post)
    except Exception as error:
        _fail(order.child, error)
    post.close(linger=10)
    return 0


def _fail(child: str, error: BaseException) -> NoReturn:
    """From any thread. The executor passes the reason on to the scheduler."""
    reason = str(error)
    if not isinstance(error, MinivllmError):
        log.error("unexpected error", child=child, exc_info=error)
        reason = f"{child} failed: {type(error).__name__}: {error}"
    os.write(REASONS, reason[:4000].encode(errors="replace"))
    os._exit(1)


def _prepare(order: m.Prepare, settings: Settings, post: Post) -> None:
    from minivllm.model.prepare import prepare
    from minivllm.model.sizes import weight_bytes

    manifest = prepare(
        order.instance, order.model, order.revision, settings.state_dir, settings.draft_model
    )
    post.send(m.SCHEDULER, m.Prepared(manifest, weight_bytes(manifest, settings.precision)))


def _work(order: m.Spawn, settings: Settings, post: Post) -> None:
    from minivllm.worker.worker import Worker

    worker = Worker(order, settings)
    if isinstance(cause := worker.grammars.vocabulary, str):
        log.warning("structured output is off for this model", cause=cause)
    defer = defer_to_threads(post, SIDE_THREADS, m.SCHEDULER, lambda error: _fail(post.name, error))
    post.send(m.SCHEDULER, worker.ready)
    threading.Thread(target=_beat, args=(post, worker), daemon=True).start()
    host.trim_heap()
    while True:
        # While a GPU runs, this spins: the next step must be queued behind that one before it ends.
        if has_frame(post.inbox) or not (worker.stepper.busy or worker.idle()):
            worker.handle(codec.decode(post.inbox.recv()), defer)
        post.send_all((m.SCHEDULER, result) for result in worker.take_results())


def _beat(post: Post, worker: "Worker") -> None:
    while True:
        post.send(m.SCHEDULER, worker.heartbeat())
        time.sleep(HEARTBEAT_INTERVAL)


def _die_with_executor(folder: RunFolder, name: str) -> None:
    os.read(0, 1)  # the pipe closes when the executor ends, however it ends
    folder.remove(name)
    os._exit(1)


if __name__ == "__main__":
    os._exit(main())  # without waiting for the libraries' threads
