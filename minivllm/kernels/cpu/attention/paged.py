"""Causal attention that reads the paged pool in place: one algorithm for prefill and decode.

A query's sums always run in order of position, and positions that it cannot see add exact zeros,
so its bits are the same in any bundle.
"""

from typing import NamedTuple

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.attention import query_tiles
from minivllm.kernels.cpu.attention.pages import blocks_of, padded_head, page_address, rotate
from minivllm.kernels.cpu.attention.query_tiles import MAX_QUERIES
from minivllm.kernels.cpu.attention.softmax import exponentiate, soft_cap
from minivllm.kernels.cpu.matmul.tile import (
    PANEL,
    TILE_ROWS,
    WIDE_STRIP,
    multiply,
    wide_offset,
)
from minivllm.kernels.cpu.simd.machine import Pointer, advance, floats, int32s, int64s, kernel
from minivllm.kernels.cpu.simd.records import Op, Step
from minivllm.kernels.cpu.simd.vector import LANES, load, store

assert WIDE_STRIP == BLOCK_SIZE  # so a block's scores are a strip


class Work(NamedTuple):
    """One bundle's queries for one KV head, and its memory."""

    kv_head: int
    first: int
    queries: int
    shared: int
    skipped: int  # the first block that any of them sees
    stride: int  # from one strip to the next
    ends: Pointer  # for each query, its position plus 1
    heads: Pointer  # the queries in strips, and later their results in rows
    scores: Pointer  # a strip for each block of the whole sequence


def scratch_floats(head_size: int, max_length: int) -> int:
    return (
        (MAX_QUERIES + 1) * (2 + head_size + BLOCK_SIZE + max_length + 2 * BLOCK_SIZE)
        + head_size
        + LANES
    )


@kernel
def _first_seen(op: Op, end: int) -> int:
    return max(0, end - op.window) if op.window else 0


@kernel
def attend(op: Op, step: Step, item: int, scratch: int) -> None:
    # Items of one KV head are adjacent, so its pages stay in the cache.
    kv_head, index = item // step.query_tile_count, item % step.query_tile_count
    query_tile = advance(int64s(step.query_tiles), query_tiles.WORDS * index)
    first, count = query_tile[query_tiles.FIRST], query_tile[query_tiles.COUNT]
    group, size, width = op.heads // op.kv_heads, op.head_size, padded_head(op)
    ends, totals = int32s(scratch), advance(floats(scratch), MAX_QUERIES)
    stride = (count | 1) * BLOCK_SIZE  # odd, so that a query's strips spread over the cache's sets
    heads, least, most = advance(totals, MAX_QUERIES), 1 << 31, 0
    spare = advance(heads, -(-size // BLOCK_SIZE) * stride)
    for i in range(count):
        row, head = (first + i) // group, kv_head * group + (first + i) % group
        ends[i] = int32s(step.positions)[row] + 1
        least, most = min(least, ends[i]), max(most, ends[i])
        query = advance(floats(op.x), row * op.x_stride + head * size)
        rotate(op, query, ends[i] - 1, op.scale, spare)
        for at in range(0, size, LANES):
            store(heads, i * BLOCK_SIZE + wide_offset(at, stride), load(spare, at))

    skipped = _first_seen(op, least) // BLOCK_SIZE
    origin, scores = skipped * BLOCK_SIZE, advance(spare, -skipped * stride)
    work = Work(
        kv_head, first, count, query_tile[query_tiles.SHARED], skipped, stride, ends, heads, scores
    )
    _sweep(op, step, work, False)
    for i in range(count):
        own, unseen = advance(spare, i * BLOCK_SIZE), _first_seen(op, ends[i]) - origin
        if op.softcap:
            soft_cap(own, stride, ends[i] - origin, op.softcap)
        totals[i] = exponentiate(own, stride, unseen, ends[i] - origin, most - origin)
    _sweep(op, step, work, True)
    for i in range(count):
        row, head = (first + i) // group, kv_head * group + (first + i) % group
        out, scale = advance(floats(op.out), row * op.out_stride + head * size), 1 / totals[i]
        for at in range(size):
            out[at] = heads[i * width + at] * np.float32(scale)


@kernel
def _sweep(op: Op, step: Step, work: Work, values: bool) -> None:
    """Through the keys or the values: the shared blocks, and then each sequence's own."""
    group, owners, low = op.heads // op.kv_heads, int32s(step.owners), 0
    blocks = blocks_of(step, owners[work.first // group])
    _visit(op, work, blocks, work.skipped, work.shared, 0, work.queries, values)
    while low < work.queries:
        span, high = owners[(work.first + low) // group], low + 1 if work.shared else work.queries
        while high < work.queries and owners[(work.first + high) // group] == span:
            high += 1
        start, stop = max(work.shared, work.skipped), -(-work.ends[high - 1] // BLOCK_SIZE)
        _visit(op, work, blocks_of(step, span), start, stop, low, high, values)
        low = high


@kernel
def _visit(
    op: Op, work: Work, blocks: Pointer, start: int, stop: int, low: int, high: int, values: bool
) -> None:
    """Blocks `start` to `stop`, for queries `low` to `high`. Each prefetches what comes next."""
    key_bytes = 4 * op.head_size * BLOCK_SIZE
    for block in range(start, stop):
        page = page_address(op, blocks[block], work.kv_head)
        if block + 1 < stop:
            ahead = page_address(op, blocks[block + 1], work.kv_head) - page
        else:
            ahead = (
                0 if values else page_address(op, blocks[start], work.kv_head) + key_bytes - page
            )
        for query in range(low, high, TILE_ROWS):
            height = min(TILE_ROWS, high - query)
            depth = min(BLOCK_SIZE, work.ends[query + height - 1] - block * BLOCK_SIZE)
            if depth > 0 and values:
                _mix(op, work, floats(page + key_bytes), block, query, height, depth, ahead)
            elif depth > 0:
                _score(op, work, floats(page), block, query, height, ahead)


@kernel
def _score(
    op: Op, work: Work, keys: Pointer, block: int, query: int, height: int, ahead: int
) -> None:
    x, size, stride = advance(work.heads, query * BLOCK_SIZE), op.head_size, work.stride
    for slot in range(0, BLOCK_SIZE, PANEL):
        out = advance(work.scores, block * stride + query * BLOCK_SIZE + slot)
        multiply(
            height, x, stride, advance(keys, slot), BLOCK_SIZE, size, out, BLOCK_SIZE, False, ahead
        )


@kernel
def _mix(
    op: Op, work: Work, values: Pointer, block: int, query: int, height: int, depth: int, ahead: int
) -> None:
    """Slots from `depth` on hold stale values."""
    width, resume = padded_head(op), block > work.skipped
    x = advance(work.scores, block * work.stride + query * BLOCK_SIZE)
    for at in range(0, width, PANEL):
        out = advance(work.heads, query * width + at)
        multiply(height, x, 0, advance(values, at), width, depth, out, width, resume, ahead)
