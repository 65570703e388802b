"""The threads that run tables. One team serves all of a worker's, so none competes with another."""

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
    arguments: list[tuple[Any, ...]]  # of `program.work`, for each thread; the leader's first
    counters: NDArray[np.int64]
    memory: object  # a helper that lost its core may read it long after the step


class ThreadPool:
    def __init__(self, size: int, compile_lock: AbstractContextManager[Any]) -> None:
        self.size = self.in_use = size
        self._compile_lock = compile_lock
        self._latest: list[Task] = []  # the helpers hold this, and not the team
        self._alarms = [queue.SimpleQueue[bool]() for _ in range(1, size)]
        for number, alarm in enumerate(self._alarms, 1):
            threading.Thread(target=_help, args=(number, alarm, self._latest), daemon=True).start()
            weakref.finalize(self, alarm.put, False)

    def compile(self, task: Task) -> None:
        with self._compile_lock:
            program.work.compile(tuple(map(numba.typeof, task.arguments[0])))

    def run(self, task: Task) -> None:
        if task not in self._latest:
            for other in self._latest:
                other.counters[program.RECALLED] = 1
            task.counters[program.RECALLED], self._latest[:] = 0, [task]
        for alarm in self._alarms[: self.in_use - 1]:
            if alarm.empty():
                alarm.put(True)
        program.work(*task.arguments[0])


def _help(number: int, alarm: "queue.SimpleQueue[bool]", latest: list[Task]) -> None:
    while alarm.get():
        task = latest[0]  # held for as long as the call reads its memory
        program.work(*task.arguments[number])
