"""The thread pool that runs tables: the calling thread, and helper threads that sleep when idle.

One pool serves all of a worker's models, so that their threads do not compete for cores.
"""

import queue
import threading
import weakref
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.cpu.runtime import program


@dataclass(frozen=True, eq=False)
class Task:
    arguments: list[tuple[Any, ...]]  # of `program.work`, for each thread; the caller's first
    counters: NDArray[np.int64]
    memory: object  # a helper that lost its core may read it long after the step


class ThreadPool:
    def __init__(self, size: int, compile_lock: AbstractContextManager[Any]) -> None:
        self.size = self.in_use = size
        self._compile_lock = compile_lock
        self._latest: list[Task] = []  # helpers refer to this, so the pool can be collected
        self._wakeups = [queue.SimpleQueue[bool]() for _ in range(1, size)]
        for number, wakeup in enumerate(self._wakeups, 1):
            arguments = (number, wakeup, self._latest)
            threading.Thread(target=_helper_loop, args=arguments, daemon=True).start()
            weakref.finalize(self, wakeup.put, False)

    def compile(self, task: Task) -> None:
        with self._compile_lock:
            program.work.compile(tuple(map(numba.typeof, task.arguments[0])))

    def run(self, task: Task) -> None:
        if task not in self._latest:
            for other in self._latest:
                other.counters[program.RECALLED] = 1
            task.counters[program.RECALLED] = 0
            self._latest[:] = [task]
        for wakeup in self._wakeups[: self.in_use - 1]:
            if wakeup.empty():
                wakeup.put(True)
        program.work(*task.arguments[0])


def _helper_loop(number: int, wakeup: "queue.SimpleQueue[bool]", latest: list[Task]) -> None:
    while wakeup.get():
        task = latest[0]  # held for as long as the call reads its memory
        program.work(*task.arguments[number])
