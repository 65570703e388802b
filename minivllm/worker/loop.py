"""The loop that gives a worker its sockets, and the heartbeat beside it."""

import threading
import time
from collections.abc import Callable
from typing import NoReturn

import zmq

from minivllm.utils import host
from minivllm.utils.logs import log
from minivllm.wire.loop import CHECK_INTERVAL
from minivllm.wire.messages import SCHEDULER, Adopt
from minivllm.wire.threads import Threads
from minivllm.wire.transport import Sockets
from minivllm.worker.worker import Worker

HEARTBEAT_INTERVAL = 0.5  # seconds
SIDE_THREADS = 5  # for grammars and snapshots, and for one load and one store of the disk cache


def run_worker(
    worker: Worker, transport: Sockets, fail: Callable[[BaseException], None]
) -> NoReturn:
    if not worker.manifest.cannot_generate and isinstance(cause := worker.grammars.vocabulary, str):
        log.warning("structured output is off for this model", cause=cause)
    defer = Threads(transport, SIDE_THREADS, fail, SCHEDULER)
    transport.send(SCHEDULER, worker.ready)
    threading.Thread(target=_send_heartbeats, args=(transport, worker), daemon=True).start()
    host.trim_heap()
    mend_at = 0.0
    while True:
        message = next(transport.receive_waiting(), None)
        if isinstance(message, Adopt):
            defer.wait()  # so that all that is for the lost scheduler comes before the answer
            transport.send(SCHEDULER, worker.reset(message))
        elif message:
            worker.handle(message, defer)
        # While a GPU runs, this spins: the next step must be queued behind that one before it ends.
        elif not (worker.model_runner.pending or worker.idle()):
            zmq.zmq_poll([(transport.inbox, zmq.POLLIN)], int(1000 * CHECK_INTERVAL))
        if (now := time.monotonic()) >= mend_at:
            mend_at = now + CHECK_INTERVAL
            transport.mend()
        for result in worker.model_runner.take_results():
            transport.send(SCHEDULER, result)


def _send_heartbeats(transport: Sockets, worker: Worker) -> None:
    while True:
        transport.send(SCHEDULER, worker.heartbeat())
        time.sleep(HEARTBEAT_INTERVAL)
