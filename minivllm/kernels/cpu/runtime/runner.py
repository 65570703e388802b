"""Run a step on the CPU: its whole table at once, or only attention for a model in torch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.cpu.attention import encoder, query_tiles
from minivllm.kernels.cpu.attention import paged as attention
from minivllm.kernels.cpu.matmul import linear, lora
from minivllm.kernels.cpu.matmul.packing import pack_vector
from minivllm.kernels.cpu.ops import recurrent, sampling
from minivllm.kernels.cpu.ops.logits import OptionsBuffer
from minivllm.kernels.cpu.runtime import program
from minivllm.kernels.cpu.runtime.recording import Buffer, Hidden, assign_buffers, build_table
from minivllm.kernels.cpu.runtime.row_inputs import AdaptedRows, embedding_addresses
from minivllm.kernels.cpu.runtime.thread_pool import Task, ThreadPool
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import Arena, address
from minivllm.kernels.interface import Outcome, Run, TorchLayers, TorchStep, run_now

CALLS_PER_LAYER = 3  # for a model in torch: GIVEN (its QKV), STORE_KV and ATTEND
ADAPTED_EXTENTS = (records.TOKENS, records.SELECTED)

Outputs = tuple[Hidden, Hidden | None]  # of a recorded pass: selected hidden states, and any logits


class CpuRunner:
    """A recorded forward pass and its sampling, with the buffers and scratch memory that run it."""

    def __init__(self, outputs: Outputs, batch: Batch, allowed: Tensor, pool: ThreadPool) -> None:
        hidden, logits = outputs
        self._batch = batch
        self._thread_pool = pool
        self._arena = arena = Arena()  # of its own, so that a runner that is replaced frees it
        if logits:
            mask = pack_vector(arena, torch.where(allowed, 0, -torch.inf), padding=-np.inf)
            logits.record(records.SAMPLE, bias=mask)
        self._calls = hidden.calls  # they keep the arrays alive
        self._buffers = assign_buffers(self._calls, batch, arena)
        self.table = table = build_table(self._calls, self._buffers)
        self._hidden = self._buffer(hidden)
        self._logits = self._buffer(logits) if logits else np.zeros((0, 0), np.float32)
        self._options = OptionsBuffer(len(batch.samples))
        self._sampled = arena.zeros((len(batch.samples),), np.int32)
        self._step = self._step_record()
        self._adapted = {each: AdaptedRows(len(batch.tokens)) for each in ADAPTED_EXTENTS}
        self._add_working_memory()

        floats = program.PERSISTENT_FLOATS + self._scratch_floats()
        starts = np.zeros(len(table) + 1, np.int64)
        counters = arena.zeros((program.counter_words(pool.size),), np.int64)
        shared = (table, starts, self._step, batch.spans, batch.samples, self._options.records)
        arguments = [
            (*shared, address(counters), address(arena.zeros((floats,))), thread)
            for thread in range(pool.size)
        ]
        self._task = Task(arguments, counters, (arena, self._calls))
        pool.compile(self._task)

    def start(self) -> Run:
        return run_now(self._compute)

    def logits(self) -> Tensor:
        return torch.tensor(self._logits[: self._batch.sample_count])

    def progress(self) -> int:
        return int(self._task.counters[program.DONE])

    def _compute(self) -> Outcome:
        batch = self._batch
        self._options.fill(batch)
        self._fill_adapters()
        given = embedding_addresses(batch)
        self._step["embeddings"] = address(given)
        self._forward_and_sample()
        tokens = self._sampled[: batch.sample_count].tolist()
        hidden = self._hidden[: batch.selected_count].copy() if batch.pools else None
        not_finite = self._options.not_finite(batch)
        return Outcome(tokens, self._options.read(batch), hidden, not_finite=not_finite)

    def _fill_adapters(self) -> None:
        batch, threads = self._batch, self._thread_pool.in_use
        if batch.adapted:
            slots = batch.adapters[: batch.row_count]
            selected = batch.selected[: batch.selected_count]
            self._adapted[records.TOKENS].fill(slots, threads)
            self._adapted[records.SELECTED].fill(slots[selected], threads)
        else:
            for rows in self._adapted.values():
                rows.clear()

    def _forward_and_sample(self) -> None:
        self._run(0, len(self._calls))

    def _buffer(self, hidden: Hidden) -> Buffer:
        return self._buffers[hidden.owner][:, hidden.column : hidden.column + hidden.width]

    def _run(self, first: int, end: int) -> None:
        """Run calls first:end on the batch as it stands."""
        step = self._step[0]
        step["rows"] = self._batch.row_count
        step["spans"] = self._batch.span_count
        step["selected_count"] = self._batch.selected_count
        step["samples"] = self._batch.sample_count
        step["threads"] = self._thread_pool.in_use
        step["first_op"], step["end_op"] = first, end
        self._thread_pool.run(self._task)

    def _step_record(self) -> Any:
        batch = self._batch
        step = np.zeros(1, records.STEP)
        step["table_stride"] = batch.tables.shape[2]
        step["pool_size"] = self._thread_pool.size
        step["rope_stride"] = batch.rope_shifts.shape[1]
        by_row = ("tokens", "positions", "owners", "token_types", "lookahead", "rope_shifts")
        for name in (*by_row, "selected"):
            step[name] = address(getattr(batch, name))
        step["sampled"] = address(self._sampled)
        step["span_table"] = address(batch.spans)
        return step

    def _add_working_memory(self) -> None:
        """Give each cache group its tables and query tiles, and experts and LoRA their lists."""
        table, rows = self.table, len(self._batch.tokens)
        for group, tables in enumerate(self._batch.tables):
            tiles = (1 + rows * int(table["heads"].max()), query_tiles.WORDS)
            table["tables"][table["group"] == group] = address(tables)
            table["query_tiles"][table["group"] == group] = address(self._arena.zeros(tiles, "i8"))
        for name in ("bands", "slots", "shares"):
            table[name] = address(self._arena.zeros((2 * rows * int(table["top_k"].max()),), "i8"))
        for extent, adapted in self._adapted.items():
            for name, array in vars(adapted).items():
                table[name][table["extent"] == extent] = address(array)

    def _scratch_floats(self) -> int:
        table, batch = self.table, self._batch
        head_size = int(table["head_size"].max())
        longest_span = len(batch.tokens) if records.ATTEND_BOTH_WAYS in table["kind"] else 0
        return max(
            attention.scratch_floats(head_size, batch.max_length),
            encoder.scratch_floats(head_size, longest_span),
            sampling.scratch_floats(self._logits.shape[1]),
            linear.scratch_floats(int(table["x_stride"].max())),
            recurrent.scratch_floats(head_size, int(table["value_size"].max())),
            lora.SCRATCH_FLOATS,
        )


class TorchRunner(CpuRunner):
    def __init__(
        self, layers: TorchLayers, outputs: Outputs, batch: Batch, allowed: Tensor, pool: ThreadPool
    ) -> None:
        super().__init__(outputs, batch, allowed, pool)
        self._forward = layers.forward

    def _forward_and_sample(self) -> None:
        torch.set_num_threads(self._thread_pool.in_use)
        indices = (torch.tensor(each, dtype=torch.long) for each in self._batch.indices())
        results = self._forward(TorchStep(self._attend, *indices))
        for buffer, rows in zip((self._hidden, self._logits), results, strict=True):
            torch.from_numpy(buffer)[: len(rows)] = rows
        self._run(len(self._calls) - 1, len(self._calls))

    def _attend(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        end = CALLS_PER_LAYER * (spec.layer + 1)
        attend = self._calls[end - 1]
        torch.from_numpy(self._buffer(attend.operands["x"]))[: len(qkv)] = qkv
        self._run(end - CALLS_PER_LAYER, end)
        return torch.tensor(self._buffer(attend.out)[: len(qkv)])
