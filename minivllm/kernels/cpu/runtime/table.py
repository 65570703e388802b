"""A recorded forward pass and its sampling, with the buffers and scratch memory that run it."""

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
from minivllm.kernels.cpu.ops.logits import OptionsBuffer
from minivllm.kernels.cpu.runtime import program
from minivllm.kernels.cpu.runtime.recording import Buffer, Hidden, assign_buffers, build_table
from minivllm.kernels.cpu.runtime.thread_pool import Task, ThreadPool
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import Arena, address


class Table:
    def __init__(
        self, hidden: Hidden, logits: Hidden, batch: Batch, allowed: Tensor, thread_pool: ThreadPool
    ) -> None:
        self._batch = batch
        self.thread_pool = thread_pool
        self._arena = arena = Arena()  # of its own, so that a table that is replaced frees it
        mask = pack_vector(arena, torch.where(allowed, 0, -torch.inf), padding=-np.inf)
        self.calls = logits.record(records.SAMPLE, bias=mask).calls  # these keep the arrays alive
        self._buffers = assign_buffers(self.calls, batch, arena)
        self.records = table = build_table(self.calls, self._buffers)
        self.hidden = self.buffer(hidden)
        self.logits = self.buffer(logits)
        self.options = OptionsBuffer(len(batch.samples))
        self.sampled = arena.zeros((len(batch.samples),), np.int32)
        self._step = self._step_record(int(table["heads"].max()))

        floats = program.PERSISTENT_FLOATS + max(
            attention.scratch_floats(int(table["head_size"].max()), batch.max_length),
            sampling.scratch_floats(logits.width),
            linear.scratch_floats(int(table["x_stride"].max())),
        )
        starts = np.zeros(len(table) + 1, np.int64)
        counters = arena.zeros((program.counter_words(thread_pool.size),), np.int64)
        shared = (table, starts, self._step, batch.spans, batch.samples, self.options.records)
        arguments = [
            (*shared, address(counters), address(arena.zeros((floats,))), thread)
            for thread in range(thread_pool.size)
        ]
        self._task = Task(arguments, counters, (arena, self.calls))
        thread_pool.compile(self._task)

    @property
    def progress(self) -> int:
        return int(self._task.counters[program.DONE])

    def buffer(self, hidden: Hidden) -> Buffer:
        return self._buffers[hidden][:, : hidden.width]

    def run(self, first: int, end: int) -> None:
        """Run calls first:end on the batch as it stands."""
        step = self._step[0]
        step["rows"] = self._batch.row_count
        step["spans"] = self._batch.span_count
        step["selected_count"] = self._batch.selected_count
        step["samples"] = self._batch.sample_count
        step["threads"] = self.thread_pool.in_use
        step["first_op"], step["end_op"] = first, end
        self.thread_pool.run(self._task)

    def _step_record(self, heads: int) -> Any:
        batch = self._batch
        step = np.zeros(1, records.STEP)
        step["table_stride"] = batch.tables.shape[1]
        step["pool_size"] = self.thread_pool.size
        for name in ("tokens", "positions", "owners", "selected", "tables"):
            step[name] = address(getattr(batch, name))
        step["sampled"] = address(self.sampled)
        most = (len(batch.tokens) * heads, query_tiles.WORDS)
        step["query_tiles"] = address(self._arena.zeros(most, np.int64))
        return step
