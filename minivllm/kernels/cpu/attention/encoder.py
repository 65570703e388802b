"""An encoder's attention: each query sees its whole span, or a reach to either side.

A work item is one head of a *piece*: some rows of one span. It lays the keys and values that those
see into float32 pages of its own scratch memory, and uses paged attention's products on them. Pages
start at the span's own multiples of BLOCK_SIZE, so a query's bits are the same in any piece.
"""

from typing import NamedTuple

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cache_spec import MAX_DISTANCE
from minivllm.kernels.cpu.attention.paged import NO_SINK, exponentiate, in_strips
from minivllm.kernels.cpu.attention.pages import PageLayout, padded_head, rotate
from minivllm.kernels.cpu.attention.products import PAGES_AHEAD
from minivllm.kernels.cpu.matmul.tile import CACHE_LINE, TILE_ROWS
from minivllm.kernels.cpu.simd.machine import (
    Pointer,
    address_of,
    advance,
    call_address,
    floats,
    int32s,
    int64s,
    kernel,
    prefetch,
)
from minivllm.kernels.cpu.simd.records import Op, Step
from minivllm.kernels.cpu.simd.specialize import op_at, step_at
from minivllm.kernels.cpu.simd.vector import LANES, load, splat, store

PIECE_ROWS = 256  # a piece starts with each span, and at each multiple of this among a step's rows
ROWS_AHEAD = 8  # between the row that is stored and the one that is prefetched
SPAN_WORDS = 3  # of `batch.SPAN`: the first row, the length and the first position
STRIDE = (TILE_ROWS | 1) * BLOCK_SIZE  # from one strip of a tile's queries or scores to the next


class Head(NamedTuple):
    """One head of one span, and its scratch memory."""

    number: int
    x: Pointer  # its query of position 0
    out: Pointer
    length: int
    buffer: Pointer  # for one rotated query or key
    totals: Pointer
    queries: Pointer  # a tile's, in strips, and later their results in rows
    scores: Pointer
    keys: Pointer  # for each block of the span, the address of its keys
    values: Pointer


def scratch_floats(head_size: int, max_length: int) -> int:
    page = PageLayout("fp32", head_size)
    blocks = -(-max_length // BLOCK_SIZE) + PAGES_AHEAD
    return 2 * STRIDE * (page.width // LANES + 2) + blocks * (page.size // 4 + STRIDE + 4 * LANES)


@kernel
def piece_count(step: Step) -> int:
    return step.spans + (step.rows - 1) // PIECE_ROWS


def attend_both_ways(
    op_address: int, step_address: int, rows: int, item: int, scratch: int
) -> None:
    op, step = op_at(op_address), step_at(step_address)
    piece, spans = item // op.heads, int64s(step.span_table)
    is_cut = piece >= step.spans
    row = (piece - step.spans + 1) * PIECE_ROWS if is_cut else spans[SPAN_WORDS * piece]
    span = advance(spans, SPAN_WORDS * int32s(step.owners)[row])
    first = row - span[0]
    if is_cut and not first:  # the span's own piece starts here
        return
    count = min(span[1] - first, PIECE_ROWS - row % PIECE_ROWS)
    head = _head(op, item % op.heads, span[0], span[1], floats(scratch))
    start = _first_seen(op, first) // BLOCK_SIZE * BLOCK_SIZE
    end = _end_seen(op, head, first + count - 1)
    for position in range(start - ROWS_AHEAD, end):
        if position + ROWS_AHEAD < end:
            _prefetch_row(op, head, position + ROWS_AHEAD)
        if position >= start:
            _store(op, head, position)
    tiles = -(-count // TILE_ROWS)
    for tile in range(tiles):
        _attend_tile(op, head, first + tile * count // tiles, first + (tile + 1) * count // tiles)


@kernel
def _head(op: Op, number: int, row: int, length: int, scratch: Pointer) -> Head:
    blocks = -(-length // BLOCK_SIZE) + PAGES_AHEAD
    totals = advance(scratch, padded_head(op))
    queries = advance(totals, BLOCK_SIZE)
    scores = advance(queries, -(-padded_head(op) // BLOCK_SIZE) * STRIDE)
    pages = address_of(advance(scores, blocks * STRIDE))
    keys = int64s(pages + blocks * op.page_bytes)
    values = advance(keys, blocks)
    for block in range(blocks):
        keys[block] = pages + block * op.page_bytes
        values[block] = keys[block] + op.values
    x = advance(floats(op.x), row * op.x_stride + number * op.head_size)
    out = advance(floats(op.out), row * op.out_stride + number * op.head_size)
    return Head(number, x, out, length, scratch, totals, queries, scores, keys, values)


@kernel
def _first_seen(op: Op, position: int) -> int:
    return max(0, position - op.window) if op.window else 0


@kernel
def _end_seen(op: Op, head: Head, position: int) -> int:
    return min(head.length, position + op.window + 1) if op.window else head.length


@kernel
def _prefetch_row(op: Op, head: Head, position: int) -> None:
    """A head's share of a row is a few lines, too far from the next row's for the CPU to follow."""
    for line in range(0, 4 * op.head_size, CACHE_LINE):
        for part in range(3):
            prefetch(head.x, 4 * (position * op.x_stride + part * op.out_width) + line)
        prefetch(head.out, 4 * position * op.out_stride + line)


@kernel
def _store(op: Op, head: Head, position: int) -> None:
    size, block, slot = op.head_size, position // BLOCK_SIZE, position % BLOCK_SIZE
    key = advance(head.x, position * op.x_stride + op.heads * size)
    value = advance(key, op.heads * size)
    if op.rope:
        rotate(op, key, advance(floats(op.rope), position * size), 1.0, head.buffer)
        key = head.buffer
    keys, values = floats(head.keys[block]), floats(head.values[block])
    for i in range(size):
        keys[i * BLOCK_SIZE + slot] = key[i]
    for at in range(0, size, LANES):
        store(values, slot * padded_head(op) + at, load(value, at))


@kernel
def _attend_tile(op: Op, head: Head, first: int, end: int) -> None:
    """Compute the queries of positions first:end."""
    size, width, count = op.head_size, padded_head(op), end - first
    for i in range(count):
        angles = advance(floats(op.rope), (first + i) * size)
        rotate(op, advance(head.x, (first + i) * op.x_stride), angles, op.scale, head.buffer)
        for at in range(0, size, LANES):
            store(head.queries, i * BLOCK_SIZE + in_strips(at, STRIDE), load(head.buffer, at))
    block = _first_seen(op, first) // BLOCK_SIZE
    origin = block * BLOCK_SIZE
    length = _end_seen(op, head, end - 1) - origin
    _multiply(op.key_function, head, count, advance(head.keys, block), length)
    for i in range(count):
        own = advance(head.scores, i * BLOCK_SIZE)
        start, stop = _first_seen(op, first + i) - origin, _end_seen(op, head, first + i) - origin
        if op.bias:
            _add_distance_bias(op, head, own, first + i - origin, stop)
        head.totals[i] = exponentiate(own, STRIDE, start, stop, length, NO_SINK)
    for at in range(0, count * width, LANES):
        store(head.queries, at, splat(0))
    _multiply(op.value_function, head, count, advance(head.values, block), length)
    for i in range(count):
        out, scale = advance(head.out, (first + i) * op.out_stride), np.float32(1) / head.totals[i]
        for at in range(size):
            out[at] = head.queries[i * width + at] * scale


@kernel
def _multiply(function: int, head: Head, count: int, pages: Pointer, length: int) -> None:
    operands = address_of(head.queries), address_of(head.scores), np.int64(STRIDE)
    call_address(function, (count, *operands, address_of(pages), length))


@kernel
def _add_distance_bias(op: Op, head: Head, scores: Pointer, query: int, length: int) -> None:
    middle = advance(floats(op.bias), head.number * (2 * MAX_DISTANCE + 1) + MAX_DISTANCE)
    for key in range(length):
        distance = max(-MAX_DISTANCE, min(MAX_DISTANCE, key - query))
        scores[in_strips(key, STRIDE)] += middle[distance]
