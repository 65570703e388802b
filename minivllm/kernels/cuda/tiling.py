"""Plan a step's attention on the host: which queries each Triton program takes.

A *query* is one head of one token. A *tile* is some tokens of one sequence, with all their queries
that share a KV head. Decodes get small tiles, and prompts larger ones. Where a step has too few
tiles to fill the GPU, each is *split*: program s takes every s-th chunk of keys. The kernel reads
the number of splits from the step, so one graph serves them all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import triton
from numpy.typing import NDArray

from minivllm.kernels.cache_spec import AttentionSpec

DECODE_TILE, PREFILL_TILE = 16, 64  # queries in a tile; a tensor core takes no fewer than 16
QUERY_BYTES = 32 << 10  # the most in a prefill tile: large heads must fit in shared memory
SMALL_STEP = 64  # rows; a step this small has only decode tiles, which saves their launches
MAX_SPLITS = 32
FIXED_SPLITS = 4  # if deterministic
PROGRAMS_PER_SM = 4
KEYS_PER_QUERY = 4  # a split of fewer would write more partial sums than it reads keys


@dataclass(frozen=True)
class Grid:
    """Enough programs, for each KV head, for any batch of some rows. Spare ones return at once."""

    queries: int
    keys: int  # the most that a program reads at once
    programs: int
    split_tiles: int  # the most tiles that a step can have and still split them
    split_programs: int  # the most programs that those take


class Tiles(NamedTuple):
    places: NDArray[np.int64]  # for each tile: its first row, its tokens, its block table's offset
    splits: int


@dataclass(frozen=True)
class Tiling:
    """If `deterministic`, all are decode tiles, split alike: one kernel computes every query."""

    spec: AttentionSpec
    itemsize: int  # of the queries
    max_sequences: int
    sm_count: int
    architecture: int
    deterministic: bool

    def grids(self, rows: int) -> tuple[Grid, Grid]:
        """Return the launch grids for decode tiles and for prefill tiles."""
        sequences = min(rows, self.max_sequences)
        covered = (rows, 0) if self._only_decode_tiles(rows) else (sequences, rows)
        decode, prefill = (
            self._grid(size, min(count, sequences + count // self._tokens(size)))
            for size, count in zip((DECODE_TILE, self._prefill_tile), covered, strict=True)
        )
        return decode, prefill

    def cut(
        self, spans: NDArray[np.void], rows: int, tables: NDArray[np.int64]
    ) -> tuple[Tiles, Tiles]:
        """Return the decode and the prefill tiles. `tables` locates each span's block table."""
        decodes = len(spans)
        if not self._only_decode_tiles(rows):  # the decodes, which come first
            decodes = int(np.logical_and.accumulate(spans["length"] == 1).sum())
        decode = self._cut(spans[:decodes], tables[:decodes], DECODE_TILE)
        places, splits = self._cut(spans[decodes:], tables[decodes:], self._prefill_tile)
        return decode, Tiles(places[::-1], splits)  # longest first

    def _grid(self, size: int, tiles: int) -> Grid:
        # Only sm_90 and sm_100 multiply from shared memory. Elsewhere a large tile would spill.
        narrow = size > DECODE_TILE and self.architecture // 10 not in (9, 10)
        shape = self._queries(size), 32 if narrow else 64
        if self.deterministic:
            return Grid(*shape, tiles * FIXED_SPLITS, tiles, tiles * FIXED_SPLITS)
        split_tiles = min(tiles, self._full // 2)
        split_programs = min(self._full, split_tiles * MAX_SPLITS)
        return Grid(*shape, max(tiles, split_programs), split_tiles, split_programs)

    def _cut(self, spans: NDArray[np.void], tables: NDArray[np.int64], size: int) -> Tiles:
        places = _places(spans, tables, self._tokens(size))
        if self.deterministic or not len(places):
            return Tiles(places, FIXED_SPLITS)
        longest = int((spans["start"] + spans["length"]).max())
        useful = triton.cdiv(min(longest, self.spec.window or longest), KEYS_PER_QUERY * size)
        return Tiles(places, max(1, min(MAX_SPLITS, useful, self._full // len(places))))

    def _only_decode_tiles(self, rows: int) -> bool:
        return self.deterministic or rows <= SMALL_STEP

    def _queries(self, size: int) -> int:
        return int(max(size, triton.next_power_of_2(self._group)))

    def _tokens(self, size: int) -> int:
        return self._queries(size) // self._group

    @property
    def _full(self) -> int:
        """The programs for each KV head that fill the GPU."""
        return int(triton.cdiv(PROGRAMS_PER_SM * self.sm_count, self.spec.kv_heads))

    @property
    def _prefill_tile(self) -> int:
        head_bytes = triton.next_power_of_2(self.spec.head_size) * self.itemsize
        return int(min(PREFILL_TILE, max(DECODE_TILE, QUERY_BYTES // head_bytes)))

    @property
    def _group(self) -> int:
        return self.spec.heads // self.spec.kv_heads


def _places(spans: NDArray[np.void], tables: NDArray[np.int64], tokens: int) -> NDArray[np.int64]:
    counts = -(-spans["length"] // tokens)
    owners = np.repeat(np.arange(len(spans)), counts)
    skipped = tokens * (np.arange(len(owners)) - (counts.cumsum() - counts)[owners])
    first = spans["row"][owners] + skipped
    rest = spans["length"][owners] - skipped
    return np.stack([first, np.minimum(tokens, rest), tables[owners]], axis=1)
