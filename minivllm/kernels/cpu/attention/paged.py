"""Causal paged attention, which reads the KV cache in place: one kernel for prefill and decode.

A work item is one query tile and one KV head: QK^T, softmax, then the product with V. A query's
sums always run in order of position, and masked positions add exact zeros, so its bits are the same
in any query tile.
"""

from typing import NamedTuple

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.attention import query_tiles
from minivllm.kernels.cpu.attention.pages import (
    block_table,
    padded_head,
    page_address,
    rope_angles,
    rotate,
    window_start,
)
from minivllm.kernels.cpu.attention.products import PAGES_AHEAD
from minivllm.kernels.cpu.attention.query_tiles import MAX_QUERIES
from minivllm.kernels.cpu.matmul.tile import TILE_ROWS
from minivllm.kernels.cpu.simd import machine, vector
from minivllm.kernels.cpu.simd.activations import capped
from minivllm.kernels.cpu.simd.machine import Pointer, advance, floats, int32s, int64s, kernel
from minivllm.kernels.cpu.simd.records import Op, Step
from minivllm.kernels.cpu.simd.vector import LANES, load, splat, store

CHUNK = 4  # pages that stay in the L1 cache while a query tile's rows pass over them
NO_SINK = np.float32(-np.inf)
PAGE_LIST = 16  # floats of scratch memory for the addresses of those, and of the next few


class Tile(NamedTuple):
    """One query tile for one KV head, and its scratch memory."""

    kv_head: int
    first: int
    queries: int
    shared: int  # leading blocks that all of the tile's sequences have
    skipped: int  # leading blocks that lie before every query's window
    stride: int  # from one strip to the next
    ends: Pointer  # for each query, the last position that it sees plus 1
    heads: Pointer  # the queries in strips, and later their results in rows
    scores: Pointer  # a strip for each block of the whole sequence
    pages: Pointer  # the addresses of a chunk's keys or values


def scratch_floats(head_size: int, max_length: int) -> int:
    per_query = 2 + head_size + BLOCK_SIZE + max_length + 2 * BLOCK_SIZE
    return (MAX_QUERIES + 1) * per_query + 2 * head_size + LANES + PAGE_LIST


@kernel
def attend(op: Op, step: Step, item: int, scratch: int) -> None:
    # Items of one KV head are adjacent, so its pages stay in the cache.
    tiles = query_tiles.query_tile_count(op)
    kv_head, query_tile = item // tiles, query_tiles.query_tile(op, item % tiles)
    first, count = query_tile[query_tiles.FIRST], query_tile[query_tiles.COUNT]
    group = op.heads // op.kv_heads
    size, width = op.head_size, padded_head(op)
    ends = advance(int32s(scratch), PAGE_LIST)
    totals = advance(floats(scratch), PAGE_LIST + MAX_QUERIES)
    stride = (count | 1) * BLOCK_SIZE  # odd, so that a query's strips spread over the cache's sets
    heads = advance(totals, MAX_QUERIES)
    least, most = 1 << 31, 0
    buffer = advance(heads, -(-size // BLOCK_SIZE) * stride)
    for i in range(count):
        row, head = (first + i) // group, kv_head * group + (first + i) % group
        ends[i] = int32s(step.positions)[row] + 1 + int32s(step.lookahead)[row]
        least, most = min(least, _first_seen(op, step, row)), max(most, ends[i])
        query = advance(floats(op.x), row * op.x_stride + head * size)
        rotate(op, query, rope_angles(op, step, row, advance(buffer, size)), op.scale, buffer)
        for at in range(0, size, LANES):
            store(heads, i * BLOCK_SIZE + in_strips(at, stride), load(buffer, at))

    skipped = least // BLOCK_SIZE
    origin = skipped * BLOCK_SIZE
    scores = advance(buffer, -skipped * stride)
    shared = query_tile[query_tiles.SHARED]
    tile = Tile(
        kv_head, first, count, shared, skipped, stride, ends, heads, scores, int64s(scratch)
    )
    _sweep(op, step, tile, False)
    for i in range(count):
        own = advance(buffer, i * BLOCK_SIZE)
        start, end = _first_seen(op, step, (first + i) // group) - origin, ends[i] - origin
        if op.softcap:
            soft_cap(own, stride, end, op.softcap)
        sink = floats(op.bias)[kv_head * group + (first + i) % group] if op.bias else NO_SINK
        totals[i] = exponentiate(own, stride, start, end, most - origin, sink)
    for at in range(0, count * width, LANES):
        store(heads, at, splat(0))
    _sweep(op, step, tile, True)
    for i in range(count):
        row, head = (first + i) // group, kv_head * group + (first + i) % group
        out = advance(floats(op.out), row * op.out_stride + head * size)
        scale = 1 / totals[i]
        for at in range(size):
            out[at] = heads[i * width + at] * np.float32(scale)


@kernel
def _first_seen(op: Op, step: Step, row: int) -> int:
    return window_start(op, int32s(step.positions)[row] + 1)


@kernel
def _sweep(op: Op, step: Step, tile: Tile, values: bool) -> None:
    """Visit the keys, or else the values: the shared blocks, and then each sequence's own."""
    group = op.heads // op.kv_heads
    owners = int32s(step.owners)
    blocks = block_table(op, step, owners[tile.first // group])
    _visit_blocks(op, tile, blocks, tile.skipped, tile.shared, 0, tile.queries, values)
    low = 0
    while low < tile.queries:
        span = owners[(tile.first + low) // group]
        high = low + 1 if tile.shared else tile.queries
        while high < tile.queries and owners[(tile.first + high) // group] == span:
            high += 1
        start = max(tile.shared, _first_seen(op, step, (tile.first + low) // group) // BLOCK_SIZE)
        stop = -(-tile.ends[high - 1] // BLOCK_SIZE)
        _visit_blocks(op, tile, block_table(op, step, span), start, stop, low, high, values)
        low = high


@kernel
def _visit_blocks(
    op: Op, tile: Tile, blocks: Pointer, start: int, stop: int, low: int, high: int, values: bool
) -> None:
    """Visit blocks start:stop for queries low:high, a chunk at a time."""
    for first in range(start, stop, CHUNK):
        for index in range(CHUNK + PAGES_AHEAD):
            block, offset = first + index, op.values if values else 0
            if block >= stop:  # only to prefetch: after the keys come the values
                block, offset = stop - 1 if values else block - stop + start, op.values
            page = page_address(op, blocks[min(block, stop - 1)], tile.kv_head)
            tile.pages[index] = page + offset
        for query in range(low, high, TILE_ROWS):
            height = min(TILE_ROWS, high - query)
            end = min(tile.ends[query + height - 1], min(first + CHUNK, stop) * BLOCK_SIZE)
            if end > first * BLOCK_SIZE:
                _multiply(op, tile, query, height, first, end - first * BLOCK_SIZE, values)


@kernel
def _multiply(
    op: Op, tile: Tile, query: int, height: int, block: int, length: int, values: bool
) -> None:
    heads = machine.address_of(
        advance(tile.heads, query * (padded_head(op) if values else BLOCK_SIZE))
    )
    scores = machine.address_of(advance(tile.scores, block * tile.stride + query * BLOCK_SIZE))
    operands = (height, heads, scores, tile.stride, machine.address_of(tile.pages), length)
    machine.call_address(op.value_function if values else op.function, operands)


@kernel
def in_strips(position: int, stride: int) -> int:
    return position // BLOCK_SIZE * stride + position % BLOCK_SIZE


@kernel
def soft_cap(scores: Pointer, stride: int, length: int, cap: float) -> None:
    """Replace each of one query's scores with cap * tanh(score / cap)."""
    for position in range(0, length, LANES):
        at = in_strips(position, stride)
        store(scores, at, capped(load(scores, at), cap))


@kernel
def exponentiate(
    scores: Pointer, stride: int, start: int, end: int, length: int, sink: np.float32
) -> np.float32:
    """Turn one query's scores into softmax numerators, zero outside start:end. Return their sum."""
    strips = -(-end // BLOCK_SIZE)
    for position in range(start):
        scores[in_strips(position, stride)] = -np.inf
    for lane in range(0, BLOCK_SIZE, LANES):
        at = (strips - 1) * stride + lane
        left = end - (strips - 1) * BLOCK_SIZE - lane
        store(scores, at, vector.first_lanes(load(scores, at), left, -np.inf))
    highest = splat(sink)
    for strip in range(strips):
        for lane in range(0, BLOCK_SIZE, LANES):
            highest = vector.maximum(load(scores, strip * stride + lane), highest)
    highest = splat(vector.lane_max(highest))
    total = splat(0)
    for strip in range(strips):
        for lane in range(0, BLOCK_SIZE, LANES):
            weights = vector.exp(load(scores, strip * stride + lane) - highest)
            store(scores, strip * stride + lane, weights)
            total = total + weights
    for strip in range(strips, -(-length // BLOCK_SIZE)):
        for lane in range(0, BLOCK_SIZE, LANES):
            store(scores, strip * stride + lane, splat(0))
    return vector.lane_sum(total) + vector.lane(vector.exp(splat(sink) - highest), 0)
