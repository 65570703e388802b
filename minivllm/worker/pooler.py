"""Fold a prompt's last hidden states, chunk by chunk, into its embedding or its scores."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from minivllm.errors import not_finite
from minivllm.kernels.batch import Batch
from minivllm.kernels.interface import Outcome
from minivllm.models.heads import Head, Heads, Vector
from minivllm.wire import messages as m
from minivllm.wire.messages.pooling import PoolingTask


class Pooler:
    """Pools by sentence-transformers' modes. Sums go row by row, so chunking changes no bit."""

    def __init__(self, heads: Heads, new: m.NewSequence) -> None:
        self._new = new
        self._task = task = new.pooling or PoolingTask()
        self._head: Head = heads.classifier if task.scores and heads.classifier else heads.embedding
        end = task.first + 1 if self._head.pooling == ["cls"] else len(new.tokens)
        self._positions = range(task.first, end)
        self._folded: dict[str, Vector] = {}

    def add_chunk(
        self, batch: Batch, start: int, end: int
    ) -> list[Callable[[Outcome, m.ModelRunnerOutput], None]]:
        """Ask for what is needed of the batch's last span, and return its collector."""
        if self._task.second_text:
            batch.set_token_type(self._task.second_text, 1)
        wanted = range(max(start, self._positions.start), min(end, self._positions.stop))
        rows = batch.add_pooled(len(wanted), back=end - wanted.stop) if wanted else None
        return [partial(self._collect, rows, wanted, end == len(self._new.tokens))]

    def _collect(
        self,
        rows: slice | None,
        positions: range,
        last: bool,
        outcome: Outcome,
        output: m.ModelRunnerOutput,
    ) -> None:
        if rows:
            assert outcome.hidden is not None
            for mode in dict.fromkeys(self._head.pooling):
                self._fold(mode, outcome.hidden[rows], positions)
        if last:
            vector = self._head(self._pooled(), self._new.dimensions, self._task.activate)
            output.embeddings[self._new.id] = vector.astype("<f4").tobytes()
            if not np.isfinite(vector).all():
                request_id = m.split_sequence_id(self._new.id)[0]
                output.failed[self._new.id] = m.RequestFailed.from_error(request_id, not_finite())

    def _fold(self, mode: str, rows: NDArray[np.floating], positions: range) -> None:
        if mode == "weightedmean":
            rows = rows * np.arange(positions.start + 1.0, positions.stop + 1)[:, None]
        if mode in self._folded:
            rows = np.vstack([self._folded[mode], rows])
        if mode in ("cls", "lasttoken"):
            self._folded[mode] = rows[0 if mode == "cls" else -1].astype(np.float64)
        elif mode == "max":
            self._folded[mode] = rows.max(0).astype(np.float64)
        else:
            self._folded[mode] = rows.sum(0, np.float64)

    def _pooled(self) -> Vector:
        count = len(self._positions)
        weights = count * (self._positions.start + self._positions.stop + 1) / 2
        divisors = {"mean": count, "mean_sqrt_len_tokens": count**0.5, "weightedmean": weights}
        parts = [self._folded[mode] / divisors.get(mode, 1) for mode in self._head.pooling]
        return np.concatenate(parts)
