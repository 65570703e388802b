"""Plan a step's attention on the host: which queries each Triton program takes.

A *query* is one head of one token. A *tile* is some tokens of one sequence, with all their queries
that share a KV head. Decodes get small tiles, and there are often too few of those to fill the GPU,
so each is *split*: program s takes every s-th chunk of keys. Prompts get larger, prefill tiles.
"""

from dataclasses import dataclass

import numpy as np
import triton
from numpy.typing import NDArray

from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.interface import FLOATS

DECODE_TILE, PREFILL_TILE = 16, 64  # queries in a tile; a tensor core takes no fewer than 16
QUERY_BYTES = 32 << 10  # the most in a prefill tile: large heads must fit in shared memory
SMALL_STEP = 64  # rows; in a step this small, prompts need splitting as much as decodes do
MAX_SPLITS = 32
FIXED_SPLITS = 4  # if deterministic
PROGRAMS_PER_SM = 4


@dataclass(frozen=True)
class Grid:
    """Enough programs for any batch of some number of rows. The spare ones return at once."""

    queries: int
    tiles: int
    rows: int  # the most that these tiles cover
    splits: int


@dataclass(frozen=True)
class Tiling:
    """If `deterministic`, all are decode tiles, split alike: one kernel computes every query."""

    spec: AttentionSpec
    max_sequences: int
    sm_count: int
    deterministic: bool

    def grids(self, rows: int) -> tuple[Grid, Grid]:
        """Return the launch grids for decode tiles and for prefill tiles."""
        sequences = min(rows, self.max_sequences)
        decode_rows = rows if self._only_decode_tiles(rows) else sequences
        prefill_rows = 0 if self._only_decode_tiles(rows) else rows

        def grid(size: int, covered: int, splits: int) -> Grid:
            tiles = min(covered, sequences + covered // self._tokens(size))
            return Grid(self._queries(size), tiles, covered, splits)

        splits = self._splits(decode_rows)
        return grid(DECODE_TILE, decode_rows, splits), grid(self._prefill_tile, prefill_rows, 1)

    def cut(
        self, spans: NDArray[np.void], rows: int, tables: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the decode and the prefill tiles, as (first row, tokens, block table's offset).

        `tables` has that offset for each span.
        """
        decodes = len(spans)
        if not self._only_decode_tiles(rows):  # the decodes, which come first
            decodes = int(np.logical_and.accumulate(spans["length"] == 1).sum())
        decode = _tiles(spans[:decodes], tables[:decodes], self._tokens(DECODE_TILE))
        prefill = _tiles(spans[decodes:], tables[decodes:], self._tokens(self._prefill_tile))
        return decode, prefill[::-1]  # longest first

    def _only_decode_tiles(self, rows: int) -> bool:
        return self.deterministic or rows <= SMALL_STEP

    def _splits(self, rows: int) -> int:
        if self.deterministic:
            return FIXED_SPLITS
        wanted = triton.cdiv(PROGRAMS_PER_SM * self.sm_count, rows * self.spec.kv_heads)
        return int(min(MAX_SPLITS, triton.next_power_of_2(wanted)))

    def _queries(self, size: int) -> int:
        return int(max(size, triton.next_power_of_2(self._group)))

    def _tokens(self, size: int) -> int:
        return self._queries(size) // self._group

    @property
    def _prefill_tile(self) -> int:
        head_bytes = triton.next_power_of_2(self.spec.head_size) * FLOATS[self.spec.dtype].itemsize
        return int(min(PREFILL_TILE, max(DECODE_TILE, QUERY_BYTES // head_bytes)))

    @property
    def _group(self) -> int:
        return self.spec.heads // self.spec.kv_heads


def _tiles(spans: NDArray[np.void], tables: NDArray[np.int64], tokens: int) -> NDArray[np.int64]:
    counts = -(-spans["length"] // tokens)
    owners = np.repeat(np.arange(len(spans)), counts)
    skipped = tokens * (np.arange(len(owners)) - (counts.cumsum() - counts)[owners])
    first = spans["row"][owners] + skipped
    rest = spans["length"][owners] - skipped
    return np.stack([first, np.minimum(tokens, rest), tables[owners]], axis=1)
