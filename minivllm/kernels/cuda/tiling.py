"""How a step's attention is cut into programs.

A *query* is one head of one token. A *tile* is some tokens of one sequence, with all their queries
that share a KV head. Decodes get narrow tiles, and there are often too few of those to fill the
GPU, so each is *split*: program s takes every s-th run of keys. Prompts get wide tiles.
"""

from dataclasses import dataclass

import numpy as np
import triton
from numpy.typing import NDArray

from minivllm.kernels.interface import AttentionShape

NARROW, WIDE = 16, 64  # queries in a tile; a tensor core takes no fewer than 16
NARROW_STEP = 64  # rows; in a step this small, prompts need splitting as much as decodes do
MAX_SPLITS, FIXED_SPLITS = 32, 4
PROGRAMS_PER_PROCESSOR = 4


@dataclass(frozen=True)
class Grid:
    """Enough programs for any batch of some number of rows. The spare ones return at once."""

    queries: int
    tiles: int
    rows: int  # the most that these tiles cover
    splits: int


@dataclass(frozen=True)
class Tiling:
    """If `deterministic`, all tiles are narrow and split alike: one kernel computes every query."""

    shape: AttentionShape
    max_sequences: int
    processors: int
    deterministic: bool

    def grids(self, rows: int) -> tuple[Grid, Grid]:
        """The narrow one, and the wide one."""
        sequences = min(rows, self.max_sequences)
        narrow_rows = rows if self._all_narrow(rows) else sequences
        wide_rows = 0 if self._all_narrow(rows) else rows

        def grid(size: int, covered: int, splits: int) -> Grid:
            tiles = min(covered, sequences + covered // self._tokens(size))
            return Grid(self._queries(size), tiles, covered, splits)

        return grid(NARROW, narrow_rows, self._splits(narrow_rows)), grid(WIDE, wide_rows, 1)

    def cut(
        self, spans: NDArray[np.void], rows: int, table_width: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The narrow and wide tiles, as (first row, tokens, where its block table starts)."""
        narrow = len(spans)
        if not self._all_narrow(rows):  # the decodes, which come first
            narrow = int(np.logical_and.accumulate(spans["length"] == 1).sum())
        tables = table_width * np.arange(len(spans))
        return (
            _tiles(spans[:narrow], tables[:narrow], self._tokens(NARROW)),
            _tiles(spans[narrow:], tables[narrow:], self._tokens(WIDE))[::-1],  # longest first
        )

    def _all_narrow(self, rows: int) -> bool:
        return self.deterministic or rows <= NARROW_STEP

    def _splits(self, rows: int) -> int:
        if self.deterministic:
            return FIXED_SPLITS
        wanted = triton.cdiv(PROGRAMS_PER_PROCESSOR * self.processors, rows * self.shape.kv_heads)
        return int(min(MAX_SPLITS, triton.next_power_of_2(wanted)))

    def _queries(self, size: int) -> int:
        return int(max(size, triton.next_power_of_2(self._group)))

    def _tokens(self, size: int) -> int:
        return self._queries(size) // self._group

    @property
    def _group(self) -> int:
        return self.shape.heads // self.shape.kv_heads


def _tiles(spans: NDArray[np.void], tables: NDArray[np.int64], tokens: int) -> NDArray[np.int64]:
    counts = -(-spans["length"] // tokens)
    owners = np.repeat(np.arange(len(spans)), counts)
    skipped = tokens * (np.arange(len(owners)) - (counts.cumsum() - counts)[owners])
    first, rest = spans["row"][owners] + skipped, spans["length"][owners] - skipped
    return np.stack([first, np.minimum(tokens, rest), tables[owners]], axis=1)
