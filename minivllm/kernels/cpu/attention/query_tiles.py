"""Group queries into tiles, so that a KV page is read from memory once for all of a tile.

A *query* is one head of one token, and those of a KV head are numbered through the whole batch. A
*query tile* is a run of them: part of one sequence, or several short sequences that begin with the
same blocks, as in cascade attention.
"""

from typing import Any

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.attention.pages import block_table, window_start
from minivllm.kernels.cpu.matmul.tile import TILE_ROWS
from minivllm.kernels.cpu.simd.machine import Pointer, advance, int64s, kernel
from minivllm.kernels.cpu.simd.records import Op, Step

FIRST, COUNT, SHARED, WORDS = range(4)  # a tile; SHARED counts its sequences' common blocks
MAX_QUERIES = 24  # with more, long rows of scores leave the L2 cache
ITEMS_PER_THREAD = 3  # with fewer, one thread would finish long before another


@kernel
def query_tile_count(op: Op) -> int:
    return int64s(op.query_tiles)[0]


@kernel
def query_tile(op: Op, index: int) -> Pointer:
    return advance(int64s(op.query_tiles), WORDS * (index + 1))


@kernel
def list_query_tiles(op: Op, step: Step, spans: Any) -> None:
    group = op.heads // op.kv_heads
    count = 0
    open_span = -1  # the first sequence of the last tile, if others may join it
    share = step.rows * op.heads // (ITEMS_PER_THREAD * step.threads)
    tile_size = min(MAX_QUERIES, max(1, share // TILE_ROWS) * TILE_ROWS)
    for span in range(step.spans):
        begin, queries = spans[span].row * group, spans[span].length * group
        last = query_tile(op, count - 1)
        if open_span >= 0 and last[COUNT] + queries <= tile_size:
            least = min(spans[span].start, spans[open_span].start)
            whole, first = least // BLOCK_SIZE, window_start(op, least + 1) // BLOCK_SIZE
            limit = min(whole, last[SHARED]) if last[SHARED] else whole
            ours, theirs = block_table(op, step, span), block_table(op, step, open_span)
            shared = _first_difference(ours, theirs, first, limit)
            if (2 * shared - first) * BLOCK_SIZE > spans[span].start:
                last[COUNT] += queries
                last[SHARED] = shared
                continue
        open_span = span if queries < tile_size else -1
        # The last tile sees the most keys, so it goes first.
        for first in range((queries - 1) // tile_size * tile_size, -1, -tile_size):
            new = query_tile(op, count)
            new[FIRST], new[COUNT] = begin + first, min(tile_size, queries - first)
            new[SHARED] = 0
            count += 1
    int64s(op.query_tiles)[0] = count


@kernel
def _first_difference(ours: Pointer, theirs: Pointer, first: int, limit: int) -> int:
    for index in range(first, limit):
        if ours[index] != theirs[index]:
            return index
    return limit
