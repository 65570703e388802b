"""Which queries attend together, so that a page is read from memory once for all of them.

A *query* is one head of one token, and those of a KV head are numbered through the whole batch. A
*bundle* is a run of them: part of one sequence, or several short ones that begin with the same
blocks.
"""

from typing import Any

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.attention.pages import blocks_of
from minivllm.kernels.cpu.matmul.tile import TILE_ROWS
from minivllm.kernels.cpu.simd.machine import Pointer, advance, int64s, kernel
from minivllm.kernels.cpu.simd.records import Op, Step

FIRST, COUNT, SHARED, WORDS = range(4)  # SHARED counts the blocks that several sequences have
MAX_QUERIES = 24  # with more, long rows of scores leave the L2 cache
ITEMS_PER_THREAD = 3  # with fewer, one thread would finish long before another


@kernel
def list_query_tiles(op: Op, step: Step, spans: Any) -> None:
    group, count, open_span = op.heads // op.kv_heads, 0, -1
    share = step.rows * op.heads // (ITEMS_PER_THREAD * step.threads)
    most = min(MAX_QUERIES, max(1, share // TILE_ROWS) * TILE_ROWS)
    for span in range(step.spans):
        begin, queries = spans[span].row * group, spans[span].length * group
        last = advance(int64s(step.query_tiles), WORDS * (count - 1))
        if open_span >= 0 and last[COUNT] + queries <= most:
            whole = min(spans[span].start, spans[open_span].start) // BLOCK_SIZE
            limit = min(whole, last[SHARED]) if last[SHARED] else whole
            shared = _common(blocks_of(step, span), blocks_of(step, open_span), limit)
            if 2 * shared * BLOCK_SIZE > spans[span].start:
                last[COUNT], last[SHARED] = last[COUNT] + queries, shared
                continue
        open_span = span if queries < most else -1
        for first in range((queries - 1) // most * most, -1, -most):  # the longest goes first
            new = advance(int64s(step.query_tiles), WORDS * count)
            new[FIRST], new[COUNT], new[SHARED] = begin + first, min(most, queries - first), 0
            count += 1
    step.query_tile_count = count


@kernel
def _common(ours: Pointer, theirs: Pointer, limit: int) -> int:
    for index in range(limit):
        if ours[index] != theirs[index]:
            return index
    return limit
