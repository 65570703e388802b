"""The loop that gives a worker its sockets, and the heartbeat beside it."""

import threading
import time
from collections.abc import Callable
from typing import NoReturn

from minivllm.utils import host
from minivllm.utils.logs import log
from minivllm.wire import codec
from minivllm.wire.loop import defer_to_threads
from minivllm.wire.messages import SCHEDULER
from minivllm.wire.transport import Sockets, has_frame
from minivllm.worker.worker import Worker

HEARTBEAT_INTERVAL = 0.5  # seconds
SIDE_THREADS = 5  # for grammars and snapshots, and for one load and one store of the disk cache


def run_worker(
    worker: Worker, transport: Sockets, fail: Callable[[BaseException], None]
) -> NoReturn:
    if isinstance(cause := worker.grammars.vocabulary, str):
        log.warning("structured output is off for this model", cause=cause)
    defer = defer_to_threads(transport, SIDE_THREADS, SCHEDULER, fail)
    transport.send(SCHEDULER, worker.ready)
    threading.Thread(target=_send_heartbeats, args=(transport, worker), daemon=True).start()
    host.trim_heap()
    while True:
        # While a GPU runs, this spins: the next step must be queued behind that one before it ends.
        if has_frame(transport.inbox) or not (worker.model_runner.pending or worker.idle()):
            worker.handle(codec.decode(transport.inbox.recv()), defer)
        for result in worker.model_runner.take_results():
            transport.send(SCHEDULER, result)


def _send_heartbeats(transport: Sockets, worker: Worker) -> None:
    while True:
        transport.send(SCHEDULER, worker.heartbeat())
        time.sleep(HEARTBEAT_INTERVAL)
