"""The causal convolution, and linear attention in chunks that are the cache's blocks.

Within a block the state is never formed. With S the state before the block, and w the decay since
each earlier token j of it, x @ state = decay * (x @ S) + sum(w[j] * (x . key[j]) * update[j]).
So a decode only reads S, a prefill multiplies whole tiles by it, and both do the same sums.

For each head a block has the state after it, its tokens' updates, and their decays. The keys of all
key heads follow, transposed. States, updates and keys lie in panels, as a matrix's weights do.
"""

import math
from typing import NamedTuple

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE, NO_BLOCK
from minivllm.kernels.cache_spec import ConvSpec, StateSpec
from minivllm.kernels.cpu.attention.pages import block_table
from minivllm.kernels.cpu.matmul.tile import PANEL, STRIP, TILE_ROWS, multiply_weights, store_strips
from minivllm.kernels.cpu.simd import records, vector
from minivllm.kernels.cpu.simd.activations import activate
from minivllm.kernels.cpu.simd.machine import (
    Pointer,
    address_of,
    advance,
    floats,
    int32s,
    int64s,
    kernel,
)
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.specialize import op_at, step_at
from minivllm.kernels.cpu.simd.vector import LANES, fma, load, splat, store

READ_AHEAD = 2048  # bytes
LEAST_DECAY = 1e-20  # below it a token is forgotten, which keeps products clear of slow denormals
LENGTH_EPSILON = np.float32(1e-6)


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


_padded = kernel(padded)


def block_floats(spec: StateSpec) -> int:
    if isinstance(spec, ConvSpec):
        return BLOCK_SIZE * padded(spec.channels)
    head = (spec.key_size + BLOCK_SIZE) * padded(spec.value_size) + BLOCK_SIZE
    return spec.heads * head + spec.key_heads * spec.key_size * BLOCK_SIZE


def scratch_floats(key_size: int, value_size: int) -> int:
    """No less than one head's part of a block, and then a `Head`'s working memory."""
    return (padded(key_size) + 3 * BLOCK_SIZE) * (padded(value_size) + 3 * BLOCK_SIZE)


def convolve(op_address: int, step_address: int, row: int, split: int) -> None:
    op, step = op_at(op_address), step_at(step_address)
    position, span = int32s(step.positions)[row], int32s(step.owners)[row]
    first_row, table = int64s(step.span_table)[3 * span], block_table(op, step, span)
    panels = _padded(op.x_width) // PANEL
    columns = range(
        split * panels // op.splits * PANEL, (split + 1) * panels // op.splits * PANEL, LANES
    )
    weight, out = floats(op.weight), advance(floats(op.out), row * op.out_stride)
    for at in columns:
        store(out, at, load(weight, op.taps * op.x_width + at))
    for back in range(min(op.taps - 1, position), -1, -1):
        x = advance(floats(op.x), (row - back) * op.x_stride)
        if row - back < first_row:
            x = _kept_input(op, table, position - back)
        for at in columns:
            tap = load(weight, (op.taps - 1 - back) * op.x_width + at)
            store(out, at, fma(tap, load(x, at), load(out, at)))
    for at in columns:
        store(out, at, activate(op.activation, load(out, at)))
    if table[position // BLOCK_SIZE] != NO_BLOCK:
        kept = _kept_input(op, table, position)
        for at in columns:
            store(kept, at, load(floats(op.x), row * op.x_stride + at))


@kernel
def _kept_input(op: Op, table: Pointer, position: int) -> Pointer:
    block = floats(op.kv + table[position // BLOCK_SIZE] * op.block_bytes)
    return advance(block, position % BLOCK_SIZE * _padded(op.x_width))


class Page(NamedTuple):
    """One head's part of a block."""

    state: Pointer
    updates: Pointer
    decays: Pointer
    keys: Pointer


class Head(NamedTuple):
    """One head of one sequence, and its working memory."""

    number: int
    key_head: int
    weights: Pointer  # the decay since each token of the block, and then since its start
    factors: Pointer  # for one token: of each update in its query's sum, then in its key's
    strips: Pointer  # a tile's queries and, for the delta rule, each one's key after it
    by_state: Pointer  # those times the state, by panel
    by_keys: Pointer  # and times the block's keys


def recur(op_address: int, step_address: int, rows: int, item: int, scratch: int) -> None:
    op, step = op_at(op_address), step_at(step_address)
    span, number = item // op.heads, item % op.heads
    fields = advance(int64s(step.span_table), 3 * span)
    row, end, position = fields[0], fields[0] + fields[1], fields[2]
    table = block_table(op, step, span)
    spare = _page(op, floats(scratch), 1, 0, 0)  # for the blocks that are not kept
    head = _head(op, number, advance(spare.keys, op.head_size * BLOCK_SIZE))
    before = spare.state
    if position >= BLOCK_SIZE:
        before = _kept_page(op, table[position // BLOCK_SIZE - 1], head).state
    else:
        for at in range(0, op.head_size * _padded(op.value_size), LANES):
            store(before, at, splat(0))
    while row < end:
        block, slot = table[position // BLOCK_SIZE], position % BLOCK_SIZE
        page = spare if block == NO_BLOCK else _kept_page(op, block, head)
        count = min(end - row, BLOCK_SIZE - slot)
        _run_chunk(op, head, page, before, row, slot, count)
        if slot + count == BLOCK_SIZE:
            _close_block(op, head, page, before)
        before = page.state
        row += count
        position += count


@kernel
def _page(op: Op, start: Pointer, heads: int, number: int, key_head: int) -> Page:
    width = _padded(op.value_size)
    size = (op.head_size + BLOCK_SIZE) * width + BLOCK_SIZE
    state = advance(start, number * size)
    keys = advance(start, heads * size + key_head * op.head_size * BLOCK_SIZE)
    return Page(
        state, advance(state, op.head_size * width), advance(state, size - BLOCK_SIZE), keys
    )


@kernel
def _kept_page(op: Op, block: int, head: Head) -> Page:
    return _page(op, floats(op.kv + block * op.block_bytes), op.heads, head.number, head.key_head)


@kernel
def _head(op: Op, number: int, memory: Pointer) -> Head:
    key_head = number % op.kv_heads if op.tiled else number * op.kv_heads // op.heads
    factors, strips = advance(memory, 2 * BLOCK_SIZE), advance(memory, 4 * BLOCK_SIZE)
    by_state = advance(strips, TILE_ROWS * (_padded(op.head_size) + BLOCK_SIZE))
    by_keys = advance(by_state, TILE_ROWS * _padded(op.value_size))
    return Head(number, key_head, memory, factors, strips, by_state, by_keys)


@kernel
def _run_chunk(
    op: Op, head: Head, page: Page, before: Pointer, row: int, slot: int, count: int
) -> None:
    for at in range(0, BLOCK_SIZE + LANES, LANES):
        store(head.weights, at, splat(at >= BLOCK_SIZE))
    for earlier in range(slot):
        _decay(head, earlier, page.decays[earlier])
    each, size = 1 + op.delta, op.head_size  # a token's rows in a tile
    for first in range(0, count, TILE_ROWS // each):
        tokens = min(TILE_ROWS // each, count - first)
        height = tokens * each
        for index in range(tokens):
            _load_token(op, head, page, row + first + index, slot + first + index, index, height)
        for at in range(0, op.value_size, PANEL):
            _multiply(
                head,
                height,
                advance(before, at * size),
                size,
                advance(head.by_state, at * TILE_ROWS),
            )
        for at in range(0, slot + first + tokens, PANEL):
            _multiply(
                head,
                height,
                advance(page.keys, at * size),
                size,
                advance(head.by_keys, at * TILE_ROWS),
            )
        for index in range(tokens):
            _run_token(op, head, page, row + first + index, slot + first + index, index * each)


@kernel
def _multiply(head: Head, height: int, panel: Pointer, depth: int, out: Pointer) -> None:
    multiply_weights(records.F32, height, head.strips, address_of(panel), depth, out, READ_AHEAD)


@kernel
def _decay(head: Head, slot: int, decay: np.float32) -> None:
    for at in range(0, BLOCK_SIZE + LANES, LANES):
        weights = load(head.weights, at) * splat(decay)
        store(head.weights, at, vector.unless_below(weights, splat(LEAST_DECAY), weights))
    head.weights[slot] = 1


@kernel
def _load_token(
    op: Op, head: Head, page: Page, row: int, slot: int, index: int, height: int
) -> None:
    """Put a token's query and key in the tile, and its key in the block.

    Heads that share a key all write the same bits there, so none needs to wait for another.
    """
    size = op.head_size
    x = advance(floats(op.x), row * op.x_stride + head.key_head * size)
    query, key = advance(x, op.column), advance(x, op.key_column)
    query_scale = key_scale = np.float32(1)
    strips = advance(head.strips, index * (1 + op.delta) * STRIP)
    if op.delta:
        query_scale = _inverse_length(query, size) / np.sqrt(np.float32(size))
        key_scale = _inverse_length(key, size)
        _to_strips(key, key_scale, size, advance(strips, STRIP), height)
    _to_strips(query, query_scale, size, strips, height)
    column = advance(page.keys, slot // PANEL * size * PANEL + slot % PANEL)
    for at in range(size):
        column[at * PANEL] = key[at] * key_scale


@kernel
def _inverse_length(x: Pointer, size: int) -> np.float32:
    squares = splat(0)
    for at in range(0, size, LANES):
        value = vector.first_lanes(load(x, at), size - at, 0)
        squares = fma(value, value, squares)
    return np.float32(1) / np.sqrt(vector.lane_sum(squares) + LENGTH_EPSILON)


@kernel
def _to_strips(x: Pointer, scale: np.float32, size: int, strips: Pointer, height: int) -> None:
    for at in range(0, size, LANES):
        store_strips(advance(strips, at * height), height * STRIP, load(x, at) * splat(scale))


@kernel
def _gates(op: Op, row: int, number: int) -> tuple[np.float32, np.float32]:
    """Return a token's decay, and the factor of its update."""
    gates = advance(floats(op.y), row * op.y_stride + number)
    weight = advance(floats(op.weight), number)
    dt = np.float64(gates[op.y_width - op.heads] + weight[op.heads])
    step = max(dt, 0.0) + math.log1p(math.exp(-abs(dt)))
    decay = math.exp(weight[0] * step)
    rate = 1 / (1 + math.exp(-np.float64(gates[0]))) if op.delta else step
    return np.float32(0 if decay < LEAST_DECAY else decay), np.float32(rate)


@kernel
def _run_token(op: Op, head: Head, page: Page, row: int, slot: int, tile_row: int) -> None:
    page.decays[slot], rate = _gates(op, row, head.number)
    _decay(head, slot, page.decays[slot])
    for at in range(0, slot + 1, LANES):
        products = advance(head.by_keys, (at // PANEL * TILE_ROWS + tile_row) * PANEL + at % PANEL)
        for each in range(1 + op.delta):
            factors = load(products, each * PANEL) * load(head.weights, at)
            store(head.factors, each * BLOCK_SIZE + at, factors)
    values = advance(
        floats(op.x), row * op.x_stride + op.value_column + head.number * op.value_size
    )
    out = advance(floats(op.out), row * op.out_stride + head.number * op.value_size)
    skip = splat(floats(op.weight)[2 * op.heads + head.number])
    for start in range(0, op.value_size, PANEL):
        sums = advance(head.by_state, start * TILE_ROWS + tile_row * PANEL)
        updates = advance(page.updates, start * BLOCK_SIZE)
        _add_earlier(head, sums, updates, slot, op.delta)
        for at in range(0, PANEL, LANES):
            value = vector.first_lanes(load(values, start + at), op.value_size - start - at, 0)
            update = splat(rate) * (value - load(sums, PANEL + at) if op.delta else value)
            store(updates, slot * PANEL + at, update)
            result = fma(splat(head.factors[slot]), update, load(sums, at))
            store(sums, at, result if op.delta else fma(skip, value, result))
        for at in range(min(PANEL, op.value_size - start)):  # another head's results may follow
            out[start + at] = sums[at]


@kernel
def _add_earlier(head: Head, sums: Pointer, updates: Pointer, count: int, delta: int) -> None:
    """Turn a token's products with the state before the block into those with the present one."""
    decay = splat(head.weights[BLOCK_SIZE])
    key_sums, key_factors = advance(sums, delta * PANEL), advance(head.factors, delta * BLOCK_SIZE)
    query_low, query_high = load(sums, 0) * decay, load(sums, LANES) * decay
    key_low, key_high = load(key_sums, 0) * decay, load(key_sums, LANES) * decay
    for slot in range(count):
        low, high = load(updates, slot * PANEL), load(updates, slot * PANEL + LANES)
        query, key = splat(head.factors[slot]), splat(key_factors[slot])
        query_low, query_high = fma(query, low, query_low), fma(query, high, query_high)
        key_low, key_high = fma(key, low, key_low), fma(key, high, key_high)
    store(key_sums, 0, key_low)
    store(key_sums, LANES, key_high)
    store(sums, 0, query_low)
    store(sums, LANES, query_high)


@kernel
def _close_block(op: Op, head: Head, page: Page, before: Pointer) -> None:
    """Form the state after a full block."""
    size, decay = op.head_size, splat(head.weights[BLOCK_SIZE])
    for first in range(0, size, TILE_ROWS):
        height = min(TILE_ROWS, size - first)
        for at in range(0, BLOCK_SIZE, LANES):
            keys = advance(page.keys, (at // PANEL * size + first) * PANEL + at % PANEL)
            for row in range(height):
                weighed = load(keys, row * PANEL) * load(head.weights, at)
                store_strips(
                    advance(head.strips, at * height + row * STRIP), height * STRIP, weighed
                )
        for start in range(0, op.value_size, PANEL):
            updates = advance(page.updates, start * BLOCK_SIZE)
            _multiply(head, height, updates, BLOCK_SIZE, head.by_state)
            for at in range(0, height * PANEL, LANES):
                place = start * size + first * PANEL + at
                store(page.state, place, fma(decay, load(before, place), load(head.by_state, at)))
