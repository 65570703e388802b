"""Group queries into tiles, so that a KV page is read from memory once for all of a tile.

A *query* is one head of one token, and those of a KV head are numbered through the whole batch. A
*query tile* is a run of them: part of one sequence, or several short sequences that begin with the
same blocks, as in cascade attention.
"""

from typing import Any

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.attention.pages import block_table
from minivllm.kernels.cpu.matmul.tile import TILE_ROWS
from minivllm.kernels.cpu.simd.machine import Pointer, advance, int64s, kernel
from minivllm.kernels.cpu.simd.records import Op, Step

FIRST, COUNT, SHARED, WORDS = range(4)  # a tile; SHARED counts its sequences' common blocks
MAX_QUERIES = 24  # with more, long rows of scores leave the L2 cache
ITEMS_PER_THREAD = 3  # with fewer, one thread would finish long before another


@kernel
def list_query_tiles(op: Op, step: Step, spans: Any) -> None:
    group = op.heads // op.kv_heads
    count = 0
    open_span = -1  # the first sequence of the last tile, if others may join it
    share = step.rows * op.heads // (ITEMS_PER_THREAD * step.threads)
    tile_size = min(MAX_QUERIES, max(1, share // TILE_ROWS) * TILE_ROWS)
    for span in range(step.spans):
        begin, queries = spans[span].row * group, spans[span].length * group
        last = advance(int64s(step.query_tiles), WORDS * (count - 1))
        if open_span >= 0 and last[COUNT] + queries <= tile_size:
            whole = min(spans[span].start, spans[open_span].start) // BLOCK_SIZE
            limit = min(whole, last[SHARED]) if last[SHARED] else whole
            shared = _common_prefix(block_table(step, span), block_table(step, open_span), limit)
            if 2 * shared * BLOCK_SIZE > spans[span].start:
                last[COUNT] += queries
                last[SHARED] = shared
                continue
        open_span = span if queries < tile_size else -1
        # The last tile sees the most keys, so it goes first.
        for first in range((queries - 1) // tile_size * tile_size, -1, -tile_size):
            new = advance(int64s(step.query_tiles), WORDS * count)
            new[FIRST], new[COUNT] = begin + first, min(tile_size, queries - first)
            new[SHARED] = 0
            count += 1
    step.query_tile_count = count


@kernel
def _common_prefix(ours: Pointer, theirs: Pointer, limit: int) -> int:
    for index in range(limit):
        if ours[index] != theirs[index]:
            return index
    return limit
