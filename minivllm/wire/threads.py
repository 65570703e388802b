"""Run slow work beside a loop, and send its result as a message."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from minivllm.wire.messages import Message
from minivllm.wire.transport import Sockets


class Threads:
    """A `Defer` that sends each result to `receiver`, or else to this process."""

    def __init__(
        self,
        transport: Sockets,
        count: int,
        fail: Callable[[BaseException], None],
        receiver: str = "",
    ) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._send = functools.partial(transport.send, receiver or transport.name)
        self._fail = fail
        self._began: dict[int, float] = {}  # each running job's start, by thread
        self._jobs: set[Future[None]] = set()

    def __call__(self, work: Callable[[], Message]) -> None:
        self._jobs.add(job := self._pool.submit(self._run, work))
        job.add_done_callback(self._jobs.discard)

    def longest_job(self) -> float:
        """Return for how many seconds the oldest of the running jobs has run."""
        now = time.monotonic()
        return now - min(self._began.copy().values(), default=now)

    def wait(self) -> None:
        wait(self._jobs.copy())

    def _run(self, work: Callable[[], Message]) -> None:
        self._began[threading.get_ident()] = time.monotonic()
        try:
            self._send(work())
        except BaseException as error:  # Rust panics are not Exceptions
            self._fail(error)
        finally:
            del self._began[threading.get_ident()]
