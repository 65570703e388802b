"""A recorded pass, ending in its sampling, with the working memory that runs it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu.attention import paged as attention
from minivllm.kernels.cpu.attention import query_tiles
from minivllm.kernels.cpu.matmul import linear
from minivllm.kernels.cpu.matmul.packing import pack_vector
from minivllm.kernels.cpu.ops import sampling
from minivllm.kernels.cpu.ops.extras import Extras
from minivllm.kernels.cpu.runtime import program
from minivllm.kernels.cpu.runtime.recording import Buffer, Hidden, assign_buffers, build_table
from minivllm.kernels.cpu.runtime.thread_pool import Task, ThreadPool
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import Arena, address


class Table:
    def __init__(
        self, hidden: Hidden, logits: Hidden, batch: Batch, allowed: Tensor, thread_pool: ThreadPool
    ) -> None:
        self._batch, self.thread_pool = batch, thread_pool
        self._arena = arena = Arena()  # of its own, so that a table that is replaced frees it
        mask = pack_vector(arena, torch.where(allowed, 0, -torch.inf), padding=-np.inf)
        self.calls = logits.record(records.SAMPLE, bias=mask).calls  # they hold the table's arrays
        self._buffers = assign_buffers(self.calls, batch, arena)
        self.records = table = build_table(self.calls, self._buffers)
        self.hidden, self.logits = self.buffer(hidden), self.buffer(logits)
        self.extras = Extras(len(batch.samples))
        self.sampled = arena.zeros((len(batch.samples),), np.int32)
        self._step = self._describe(int(table["heads"].max()))

        floats = program.KEPT_FLOATS + max(
            attention.scratch_floats(int(table["head_size"].max()), batch.max_length),
            sampling.scratch_floats(logits.width),
            linear.scratch_floats(int(table["x_stride"].max())),
        )
        starts = np.zeros(len(table) + 1, np.int64)
        counters = arena.zeros((program.counter_words(thread_pool.size),), np.int64)
        shared = (table, starts, self._step, batch.spans, batch.samples, self.extras.records)
        each = [
            (*shared, address(counters), address(arena.zeros((floats,))), thread)
            for thread in range(thread_pool.size)
        ]
        self._task = Task(each, counters, (arena, self.calls))
        thread_pool.compile(self._task)

    @property
    def progress(self) -> int:
        return int(self._task.counters[program.DONE])

    def buffer(self, rows: Hidden) -> Buffer:
        return self._buffers[rows][:, : rows.width]

    def run(self, first: int, end: int) -> None:
        """These of its calls, on the batch as it stands."""
        batch, step = self._batch, self._step[0]
        step["rows"], step["spans"] = batch.row_count, batch.span_count
        step["selected_count"], step["samples"] = batch.selected_count, batch.sample_count
        step["threads"], step["first_op"], step["end_op"] = self.thread_pool.in_use, first, end
        self.thread_pool.run(self._task)

    def _describe(self, heads: int) -> Any:
        batch, step = self._batch, np.zeros(1, records.STEP)
        step["table_stride"], step["pool_size"] = batch.tables.shape[1], self.thread_pool.size
        for name in ("tokens", "positions", "owners", "selected", "tables"):
            step[name] = address(getattr(batch, name))
        step["sampled"] = address(self.sampled)
        most = (len(batch.tokens) * heads, query_tiles.WORDS)
        step["query_tiles"] = address(self._arena.zeros(most, np.int64))
        return step
