"""The steps that the self-check runs, on a few blocks of their own."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.interface import CheckedModel, Runner
from minivllm.kernels.torch_pool import TorchKVPool

if TYPE_CHECKING:
    from minivllm.kernels.cuda.backend import CudaBackend

Span = tuple[int, int, int]  # a sequence, its first position, and its count of tokens

OWN_BLOCKS = 4  # of each of the three sequences
# Prefill tiles, decodes, a chunk after a cached start, and one row alone.
EARLY: list[list[Span]] = [
    [(0, 0, 67), (1, 0, 29)],
    [(0, 67, 1), (1, 29, 1)],
    [(0, 68, 1), (1, 30, 9)],
    [(1, 39, 1)],
]
LATE = 2048  # a position at which attention is split the most
LATE_COUNTS = (1, 66)
LEAST_ROWS = 256  # of the largest step, which so reaches the products' largest tiles
GRAPH_STEPS: list[list[Span]] = [[(0, 0, 4), (1, 0, 3)], [(0, 4, 1), (1, 3, 1)], [(1, 4, 1)]]
GRAPH_ROWS = 8
# Temperature, top-k, top-p and min-p.
SAMPLING = [(1, 0, 1, 0), (0.7, 20, 1, 0), (1.3, 0, 0.6, 0), (0, 0, 1, 0), (2, 50, 0.9, 0.2)]


class Steps:
    def __init__(self, backend: "CudaBackend", model: CheckedModel, small: bool = False) -> None:
        self._backend, self._model = backend, model
        rows = GRAPH_ROWS if small else max(model.rows, LEAST_ROWS)
        sequences = 2 if small else max(2, model.sequences)
        self.batch = Batch(rows, sequences, model.length, len(model.groups))
        self._random = np.random.default_rng(0)
        self._sampling = itertools.cycle(SAMPLING)

    def new_pools(self) -> list[TorchKVPool]:
        blocks, model = 3 * OWN_BLOCKS, self._model
        pools = [self._backend.kv_pool(group, blocks, model.length) for group in model.groups]
        for pool, block in itertools.product(pools, range(blocks)):
            pool.block(block).zero_()
        return pools

    def for_kernels(self) -> Iterator[bool]:
        """Fill the batch for each step. Yield whether the pools hold what its tokens follow."""
        late = min(LATE, self._model.length - sum(LATE_COUNTS)) // BLOCK_SIZE * BLOCK_SIZE
        steps = EARLY
        if self._model.groups and late >= 2 * BLOCK_SIZE:
            steps = [*EARLY, [(2, late, LATE_COUNTS[0])], [(2, late + 1, LATE_COUNTS[1])]]
        for spans in steps:
            if self._fill(spans, late):
                yield True
        rows, sequences = len(self.batch.tokens), len(self.batch.spans)
        for size in (rows // 8, rows):  # their sequences all write to the same blocks
            self._fill([(1, 0, max(1, size // sequences))] * min(size, sequences))
            yield False

    def logits_for_graphs(self, runner: Runner) -> Tensor:
        self._random = np.random.default_rng(0)
        logits = []
        for spans in GRAPH_STEPS:
            if self._fill(spans):
                runner.start().wait()
                logits.append(runner.logits())
        return torch.cat(logits)

    def _fill(self, spans: Sequence[Span], late: int = 0) -> bool:
        """Leave out what is past the model's context, and return whether anything is left."""
        batch = self.batch
        batch.clear()
        for sequence, start, count in spans:
            start = start if self._model.groups else 0  # an encoder's sequence is one span
            if (count := min(count, batch.max_length - start)) > 0:
                tokens = self._random.integers(len(self._model.allowed), size=count).tolist()
                batch.add_prefill(tokens, start, self._table(sequence, start + count, late))
                self._ask_for_output(count)
        return batch.row_count > 0

    def _table(self, sequence: int, end: int, late: int) -> np.ndarray:
        """The third sequence begins at `late`. Before that it has the first's two full blocks."""
        index = np.arange(-(-end // BLOCK_SIZE), dtype=np.int32)
        own = index - (late // BLOCK_SIZE if sequence == 2 else 0)
        return np.where(own < 0, index % 2, sequence * OWN_BLOCKS + own % OWN_BLOCKS)

    def _ask_for_output(self, count: int) -> None:
        batch = self.batch
        if not self._model.groups:
            batch.add_pooled(1)
            return
        for back in range(min(count, len(SAMPLING)) if len(batch.spans) > 2 else 1):
            if batch.sample_count < len(batch.samples):
                temperature, top_k, top_p, min_p = next(self._sampling)
                batch.add_sample(temperature, top_k, top_p, batch.sample_count, min_p, back)
