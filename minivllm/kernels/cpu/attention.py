"""Causal attention that reads the paged pool in place: one algorithm for prefill and decode.

A *page* is one block's part for one layer and KV head: its keys as [head_size, BLOCK_SIZE], then
its values as [BLOCK_SIZE, padded head_size]. Both are then panels for `multiply`. A *query* is one
head of one token; the queries that share a KV head are taken in tiles. A query's sums always run
in order of position, and positions that it cannot see add exact zeros, so its tile does not matter.
"""

from typing import Any

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.machine import Pointer, advance, floats, int32s, int64s, kernel
from minivllm.kernels.cpu.ops import Op, Step
from minivllm.kernels.cpu.tile import PANEL, TILE_ROWS, multiply
from minivllm.kernels.cpu.vector import (
    LANES,
    exp,
    first_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)


def page_floats(head_size: int) -> int:
    return BLOCK_SIZE * (head_size + -(-head_size // PANEL) * PANEL)


def scratch_floats(head_size: int, max_length: int) -> int:
    return TILE_ROWS * (2 * (head_size + PANEL) + max_length + 2 * BLOCK_SIZE + LANES)


@kernel
def _padded(head_size: int) -> int:
    return -(-head_size // PANEL) * PANEL


@kernel
def _blocks(step: Step, span: int) -> Pointer:
    return advance(int32s(step.tables), span * step.table_stride)


@kernel
def _first_seen(op: Op, position: int) -> int:
    return max(0, position + 1 - op.window) if op.window else 0


@kernel
def _page(op: Op, block: int, kv_head: int) -> int:
    """Its address."""
    size = BLOCK_SIZE * (op.head_size + _padded(op.head_size))
    return op.kv + 4 * (block * op.block_stride + kv_head * size)


@kernel
def _rotate(op: Op, head: Pointer, position: int, scale: float, out: Pointer) -> None:
    """Copy a head, scaled, and turned by its position as far as the rope reaches."""
    factor, half = np.float32(scale), op.rope_size // 2
    for i in range(op.rope_size, op.head_size):
        out[i] = head[i] * factor
    angles = advance(floats(op.rope), position * op.rope_size)
    for i in range(half):
        out[i] = (head[i] * angles[i] - head[half + i] * angles[half + i]) * factor
    for i in range(half):
        out[half + i] = (head[half + i] * angles[i] + head[i] * angles[half + i]) * factor


@kernel
def store_kv(op: Op, step: Step, row: int, kv_head: int, scratch: Pointer) -> None:
    position, size = int32s(step.positions)[row], op.head_size
    span, slot = int32s(step.owners)[row], position % BLOCK_SIZE
    page = floats(_page(op, _blocks(step, span)[position // BLOCK_SIZE], kv_head))
    key = advance(floats(op.x), row * op.x_stride + (op.heads + kv_head) * size)
    _rotate(op, key, position, 1.0, scratch)
    for i in range(size):
        page[i * BLOCK_SIZE + slot] = scratch[i]
    values = advance(page, size * BLOCK_SIZE + slot * _padded(size))
    for i in range(size):
        values[i] = key[op.kv_heads * size + i]


@kernel
def list_query_tiles(op: Op, step: Step, spans: Any) -> None:
    """Write (span, first query, queries) for each tile; longest first within a sequence."""
    group, tiles, count = op.heads // op.kv_heads, int64s(step.query_tiles), 0
    for span in range(step.spans):
        begin, queries = spans[span].row * group, spans[span].length * group
        for first in range((queries - 1) // TILE_ROWS * TILE_ROWS, -1, -TILE_ROWS):
            tiles[3 * count] = span
            tiles[3 * count + 1] = begin + first
            tiles[3 * count + 2] = min(TILE_ROWS, queries - first)
            count += 1
    step.query_tile_count = count


@kernel
def attend(op: Op, step: Step, item: int, scratch: Pointer) -> None:
    # Items of one KV head are adjacent, so a prefix that sequences share stays in the cache.
    kv_head, index = item // step.query_tile_count, item % step.query_tile_count
    tile = advance(int64s(step.query_tiles), 3 * index)
    span, first, height = tile[0], tile[1], tile[2]
    group, size, width = op.heads // op.kv_heads, op.head_size, _padded(op.head_size)
    positions = int32s(step.positions)
    skipped = _first_seen(op, positions[first // group]) // BLOCK_SIZE  # whole blocks
    origin, blocks = skipped * BLOCK_SIZE, advance(_blocks(step, span), skipped)
    length = positions[(first + height - 1) // group] + 1 - origin
    # An odd number of vectors, so that the rows spread over the cache's sets.
    stride = -(-length // BLOCK_SIZE) * BLOCK_SIZE | LANES
    queries, mixed = scratch, advance(scratch, TILE_ROWS * width)
    totals = advance(mixed, TILE_ROWS * width)
    scores = advance(totals, LANES)

    for i in range(height):
        row, head = (first + i) // group, kv_head * group + (first + i) % group
        query = advance(floats(op.x), row * op.x_stride + head * size)
        _rotate(op, query, positions[row], op.scale, advance(queries, i * width))
    _score(op, blocks, kv_head, height, length, queries, scores, stride)
    for i in range(height):
        own, position = advance(scores, i * stride), positions[(first + i) // group]
        if op.softcap:
            _cap(own, length, op.softcap)
        for at in range(_first_seen(op, position) - origin):
            own[at] = -np.inf
        totals[i] = _exponentiate(own, position + 1 - origin, length)
    _mix(op, blocks, kv_head, height, length, scores, stride, mixed)
    for i in range(height):
        row, head = (first + i) // group, kv_head * group + (first + i) % group
        out, scale = advance(floats(op.out), row * op.out_stride + head * size), 1 / totals[i]
        for at in range(size):
            out[at] = mixed[i * width + at] * np.float32(scale)


@kernel
def _score(
    op: Op,
    blocks: Pointer,
    kv_head: int,
    height: int,
    length: int,
    queries: Pointer,
    scores: Pointer,
    stride: int,
) -> None:
    last, size, width = (length - 1) // BLOCK_SIZE, op.head_size, _padded(op.head_size)
    first_values = _page(op, blocks[0], kv_head) + 4 * size * BLOCK_SIZE
    for block in range(last + 1):
        page = _page(op, blocks[block], kv_head)
        ahead = (_page(op, blocks[block + 1], kv_head) if block < last else first_values) - page
        for slot in range(0, BLOCK_SIZE, PANEL):
            keys, out = advance(floats(page), slot), advance(scores, block * BLOCK_SIZE + slot)
            multiply(height, queries, width, keys, BLOCK_SIZE, size, out, stride, False, ahead)


@kernel
def _cap(scores: Pointer, length: int, cap: float) -> None:
    """cap * tanh(score / cap)"""
    for at in range(0, length, LANES):
        falling = exp(splat(-2) * maximum(load(scores, at) * splat(1 / cap), splat(-20)))
        store(scores, at, splat(cap) * (splat(1) - falling) / (splat(1) + falling))


@kernel
def _exponentiate(scores: Pointer, visible: int, length: int) -> np.float32:
    """Turn scores into softmax's numerators, zero from `visible` on, and return their sum."""
    whole = visible // LANES * LANES
    tail = first_lanes(load(scores, whole), visible - whole, -np.inf)
    highest = tail
    for at in range(0, whole, LANES):
        highest = maximum(load(scores, at), highest)
    highest, total = splat(lane_max(highest)), splat(0)
    store(scores, whole, tail)
    for at in range(0, visible, LANES):
        weights = exp(load(scores, at) - highest)
        store(scores, at, weights)
        total = total + weights
    for at in range(-(-visible // LANES) * LANES, length, LANES):
        store(scores, at, splat(0))
    return lane_sum(total)


@kernel
def _mix(
    op: Op,
    blocks: Pointer,
    kv_head: int,
    height: int,
    length: int,
    scores: Pointer,
    stride: int,
    mixed: Pointer,
) -> None:
    last, width = (length - 1) // BLOCK_SIZE, _padded(op.head_size)
    for block in range(last + 1):
        page = _page(op, blocks[block], kv_head)
        ahead = _page(op, blocks[min(block + 1, last)], kv_head) - page
        weights = advance(scores, block * BLOCK_SIZE)
        depth = min(BLOCK_SIZE, length - block * BLOCK_SIZE)  # later slots hold stale values
        for at in range(0, width, PANEL):
            values, out = advance(floats(page), op.head_size * BLOCK_SIZE + at), advance(mixed, at)
            multiply(height, weights, stride, values, width, depth, out, width, block > 0, ahead)
