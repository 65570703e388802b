"""Fold a prompt's last hidden states, chunk by chunk, into its embedding."""

import numpy as np
from numpy.typing import NDArray


class Pooler:
    """Pools by sentence-transformers' modes. Sums go row by row, so chunking changes no bit."""

    def __init__(self, modes: list[str], dimensions: int) -> None:
        self._modes = modes
        self._dimensions = dimensions
        self._count = 0
        self._folded: dict[str, NDArray[np.float64]] = {}

    def add(self, rows: NDArray[np.float32]) -> None:
        for mode in dict.fromkeys(self._modes):
            fresh = rows.astype(np.float64)
            if mode == "weightedmean":
                fresh *= np.arange(self._count + 1, self._count + len(rows) + 1)[:, None]
            every = np.vstack([self._folded[mode], fresh]) if self._count else fresh
            if mode in ("cls", "lasttoken"):
                self._folded[mode] = every[0 if mode == "cls" else -1].copy()
            else:
                self._folded[mode] = every.max(0) if mode == "max" else every.sum(0)
        self._count += len(rows)

    def embedding(self) -> bytes:
        n = self._count
        divisors = {"mean": n, "mean_sqrt_len_tokens": n**0.5, "weightedmean": n * (n + 1) / 2}
        parts = [self._folded[mode] / divisors.get(mode, 1) for mode in self._modes]
        vector = np.nan_to_num(np.concatenate(parts)[: self._dimensions])
        vector /= max(1e-12, np.sqrt(np.square(vector).sum()))
        return bytes(vector.astype("<f4").data)
