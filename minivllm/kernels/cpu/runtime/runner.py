"""Run a step on the CPU: its whole table at once, or only attention for a model in torch."""

import torch
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.cpu.runtime.table import Table
from minivllm.kernels.interface import Outcome, Run, TorchLayers, TorchStep, run_now

CALLS_PER_LAYER = 3  # for a model in torch: GIVEN (its QKV), STORE_KV and ATTEND


class CpuRunner:
    def __init__(self, table: Table, batch: Batch) -> None:
        self._table = table
        self._batch = batch

    def start(self) -> Run:
        return run_now(self._compute)

    def logits(self) -> Tensor:
        return torch.tensor(self._table.logits[: self._batch.sample_count])

    def progress(self) -> int:
        return self._table.progress

    def _compute(self) -> Outcome:
        batch = self._batch
        table = self._table
        table.options.fill(batch)
        self._run()
        tokens = table.sampled[: batch.sample_count].tolist()
        hidden = table.hidden[: batch.selected_count].copy() if batch.pools else None
        return Outcome(tokens, table.options.read(batch), hidden)

    def _run(self) -> None:
        self._table.run(0, len(self._table.calls))


class TorchRunner(CpuRunner):
    def __init__(self, table: Table, batch: Batch, layers: TorchLayers) -> None:
        super().__init__(table, batch)
        self._forward = layers.forward

    def _run(self) -> None:
        table = self._table
        indices = self._batch.indices()
        torch.set_num_threads(table.thread_pool.in_use)
        step = TorchStep(self._attend, *(torch.tensor(each, dtype=torch.long) for each in indices))
        for buffer, rows in zip((table.hidden, table.logits), self._forward(step), strict=True):
            torch.from_numpy(buffer)[: len(rows)] = rows
        table.run(len(table.calls) - 1, len(table.calls))

    def _attend(self, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        table = self._table
        end = CALLS_PER_LAYER * (spec.layer + 1)
        attend = table.calls[end - 1]
        torch.from_numpy(table.buffer(attend.x))[: len(qkv)] = qkv
        table.run(end - CALLS_PER_LAYER, end)
        return torch.tensor(table.buffer(attend.out)[: len(qkv)])
