"""The threads and the working memory that run a recorded pass."""

import queue
import threading
import weakref
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu import attention, ops, program, sampling
from minivllm.kernels.cpu.extras import Extras
from minivllm.kernels.cpu.memory import Arena
from minivllm.kernels.cpu.recording import Rows, assign_buffers, build_table
from minivllm.kernels.interface import Outcome, Run, run_now


@dataclass
class Threads:
    most: int
    in_use: int


class CpuRunner:
    def __init__(
        self,
        hidden: Rows,
        logits: Rows,
        batch: Batch,
        arena: Arena,
        threads: Threads,
        compile_lock: AbstractContextManager[Any],
    ) -> None:
        buffers = assign_buffers(logits.calls, batch, arena)
        table = build_table(logits.calls, buffers)
        self._batch, self._arena, self._threads = batch, arena, threads
        self._calls = logits.calls  # they hold the arrays whose addresses are in the table
        self._hidden, self._logits = (buffers[rows][:, : rows.width] for rows in (hidden, logits))
        self._extras = Extras(len(batch.draws))
        self._sampled = arena.zeros((len(batch.draws),), np.int32)
        self._counters = arena.zeros((program.COUNTERS,), np.int64)
        self._step = self._describe(batch, int(table["heads"].max()))

        floats = max(
            attention.scratch_floats(int(table["head_size"].max()), batch.max_length),
            sampling.scratch_floats(logits.width),
        )
        starts = np.zeros(len(table) + 1, np.int64)
        shared = (table, starts, self._step, batch.spans, batch.draws, self._extras.records)
        self._lead, *helping = [
            (*shared, self._counters.ctypes.data, arena.zeros((floats,)).ctypes.data, thread == 0)
            for thread in range(threads.most)
        ]
        with compile_lock:
            program.work.compile(tuple(map(numba.typeof, self._lead)))
        self._alarms = [self._start_helper(arguments) for arguments in helping]

    def start(self) -> Run:
        return run_now(self._compute)

    def _compute(self) -> Outcome:
        batch, step = self._batch, self._step[0]
        step["rows"], step["spans"] = batch.row_count, batch.span_count
        step["kept_count"], step["draws"] = batch.kept_count, batch.draw_count
        self._extras.fill(batch)
        step["threads"] = threads = self._threads.in_use
        for alarm in self._alarms[: threads - 1]:
            if alarm.empty():
                alarm.put(True)
        program.work(*self._lead)
        hidden = self._hidden[: batch.kept_count].copy() if batch.pools else None
        return Outcome(self._sampled[: batch.draw_count].tolist(), self._extras.read(batch), hidden)

    def logits(self) -> Tensor:
        return torch.tensor(self._logits[: self._batch.draw_count])

    def progress(self) -> int:
        return int(self._counters[program.DONE])

    def _describe(self, batch: Batch, heads: int) -> Any:
        step = np.zeros(1, ops.STEP)
        step["table_stride"] = batch.tables.shape[1]
        for name in ("tokens", "positions", "owners", "kept", "tables"):
            step[name] = getattr(batch, name).ctypes.data
        step["sampled"] = self._sampled.ctypes.data
        step["query_tiles"] = self._arena.zeros(
            (len(batch.tokens) * heads, 3), np.int64
        ).ctypes.data
        return step

    def _start_helper(self, arguments: tuple[Any, ...]) -> "queue.SimpleQueue[bool]":
        alarm: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=_help, args=(alarm, arguments, self._arena), daemon=True).start()
        weakref.finalize(self, alarm.put, False)
        return alarm


def _help(alarm: "queue.SimpleQueue[bool]", arguments: tuple[Any, ...], _: Arena) -> None:
    """Holds the arena, since an idling helper still reads the counters in it."""
    while alarm.get():
        program.work(*arguments)
