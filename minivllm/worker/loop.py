"""The loop that gives a worker its sockets, and the heartbeat beside it."""

import threading
import time
from collections.abc import Callable
from typing import NoReturn

import structlog

from minivllm import host
from minivllm.wire import codec
from minivllm.wire.loop import defer_to_threads
from minivllm.wire.messages import SCHEDULER
from minivllm.wire.post import Sockets, has_frame
from minivllm.worker.worker import Worker

HEARTBEAT_INTERVAL = 0.5  # seconds
SIDE_THREADS = 3  # for grammars and snapshots

log = structlog.get_logger()


def run_worker(worker: Worker, post: Sockets, fail: Callable[[BaseException], None]) -> NoReturn:
    if isinstance(cause := worker.grammars.vocabulary, str):
        log.warning("structured output is off for this model", cause=cause)
    defer = defer_to_threads(post, SIDE_THREADS, SCHEDULER, fail)
    post.send(SCHEDULER, worker.ready)
    threading.Thread(target=_beat, args=(post, worker), daemon=True).start()
    host.trim_heap()
    while True:
        # While a GPU runs, this spins: the next step must be queued behind that one before it ends.
        if has_frame(post.inbox) or not (worker.stepper.busy or worker.idle()):
            worker.handle(codec.decode(post.inbox.recv()), defer)
        for result in worker.take_results():
            post.send(SCHEDULER, result)


def _beat(post: Sockets, worker: Worker) -> None:
    while True:
        post.send(SCHEDULER, worker.heartbeat())
        time.sleep(HEARTBEAT_INTERVAL)
