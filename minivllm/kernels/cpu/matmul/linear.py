"""Products with packed weights, fused with the bias, activation, gate and residual."""

import numpy as np

from minivllm.kernels.cpu.matmul import work_stealing
from minivllm.kernels.cpu.matmul.lone_row import STREAM_AHEAD, STREAMS, multiply_lone
from minivllm.kernels.cpu.matmul.pair_tile import multiply_pairs
from minivllm.kernels.cpu.matmul.quantized import group_words
from minivllm.kernels.cpu.matmul.quantized_tile import multiply_quantized
from minivllm.kernels.cpu.matmul.tile import (
    CACHE_LINE,
    PANEL,
    STRIP,
    TILE_ROWS,
    multiply_weights,
    store_strips,
)
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.machine import (
    Pointer,
    advance,
    atomic_write,
    floats,
    kernel,
    prefetch,
)
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.vector import LANES, Vector, exp, fma, load, maximum, splat, store

READ_AHEAD, LONE_READ_AHEAD = 4096, 1024  # bytes; the second is for one row of 8-bit arithmetic
BAND_BYTES = 384 * 1024  # rows of input that stay in a core's L2 cache while the panels pass
MIN_BAND_TILES = 4
ITEM_BYTES = 512 * 1024  # weights per work item: long runs for the memory system
_GELU_SCALE = 2 * np.sqrt(2 / np.pi)


@kernel
def _panel_bytes(op: Op) -> int:
    if op.format >= records.INT8:
        return 4 * op.depth * group_words(op.format)
    return op.depth * PANEL * (2 if op.format in (records.BF16, records.F16) else 4)


@kernel
def _divide(op: Op, rows: int, threads: int) -> tuple[int, int]:
    """A work item is a band of rows times a group of panels: how many bands and groups?"""
    band_tiles = max(MIN_BAND_TILES, BAND_BYTES // (4 * _strips_width(op) * TILE_ROWS))
    bands = -(-rows // (band_tiles * TILE_ROWS))
    if rows > 2 * TILE_ROWS:
        return bands, op.panels
    rounds = max(1, op.panels * _panel_bytes(op) // (ITEM_BYTES * threads))
    return bands, min(op.panels, rounds * threads)


@kernel
def linear_items(op: Op, rows: int, threads: int) -> int:
    bands, groups = _divide(op, rows, threads)
    return bands * groups


@kernel
def warm_linear(op: Op, hold: Pointer) -> None:
    """Fetch the start of an item's weights, which no earlier item has read ahead into."""
    groups = _divide(op, hold[work_stealing.ROWS], hold[work_stealing.THREADS])[1]
    start = hold[work_stealing.ITEM] % groups * op.panels // groups * _panel_bytes(op)
    streams, ahead = (STREAMS, STREAM_AHEAD) if _is_lone(op, hold) else (1, READ_AHEAD)
    for offset in range(0, ahead, CACHE_LINE):
        for stream in range(streams):
            prefetch(floats(op.weight), start + stream * _panel_bytes(op) + offset)


@kernel
def _is_lone(op: Op, hold: Pointer) -> bool:
    return hold[work_stealing.ROWS] == 1 and op.format < records.INT16


def scratch_floats(width: int) -> int:
    """For a tile's sums and a band's strips."""
    return TILE_ROWS * PANEL + max(BAND_BYTES // 4, MIN_BAND_TILES * TILE_ROWS * (width + LANES))


@kernel
def linear(op: Op, hold: Pointer, mark: int, scratch: Pointer, copied: Pointer) -> bool:
    """The parts of an item from its mark on, each a tile. False if it was taken over.

    `copied` names the band that this thread has as strips, which serve all its items in that band.
    """
    rows, item = hold[work_stealing.ROWS], hold[work_stealing.ITEM]
    bands, groups = _divide(op, rows, hold[work_stealing.THREADS])
    band, group, tiles = item // groups, item % groups, -(-rows // TILE_ROWS)
    first_panel, first_tile = group * op.panels // groups, band * tiles // bands
    if _is_lone(op, hold):
        return _lone(op, hold, mark, first_panel, (group + 1) * op.panels // groups, scratch)
    across = (band + 1) * tiles // bands - first_tile
    parts = ((group + 1) * op.panels // groups - first_panel) * across
    width = _strips_width(op)
    strips = advance(scratch, TILE_ROWS * PANEL - first_tile * rows // tiles * width)
    name = hold[work_stealing.AFTER] + band + 1
    if op.format < records.INT16 and copied[0] != name:
        copied[0] = name
        for tile in range(first_tile, first_tile + across):
            row, height = _tile_rows(tile, tiles, rows)
            _copy_tile(op, row, height, advance(strips, row * width))
    for part in range(mark % work_stealing.PARTS, parts):
        panel = first_panel + part // across
        row, height = _tile_rows(first_tile + part % across, tiles, rows)
        _product(op, row, height, panel, advance(strips, row * width), scratch)
        if not work_stealing.seize(hold, mark):
            return False
        _finish(op, row, height, panel, scratch)
        mark += 1
        atomic_write(hold, mark if part + 1 < parts else 0)
    return True


@kernel
def _lone(op: Op, hold: Pointer, mark: int, first: int, end: int, sums: Pointer) -> bool:
    """Here a part is a few panels."""
    for panel in range(first + mark % work_stealing.PARTS * STREAMS, end, STREAMS):
        count, at = min(STREAMS, end - panel), op.weight + panel * _panel_bytes(op)
        multiply_lone(op.format, count, floats(op.x), at, op.depth, sums)
        if not work_stealing.seize(hold, mark):
            return False
        for index in range(count):
            _finish(op, 0, 1, panel + index, advance(sums, index * PANEL))
        mark += 1
        atomic_write(hold, mark if panel + count < end else 0)
    return True


@kernel
def _strips_width(op: Op) -> int:
    return -(-op.x_width // LANES) * LANES


@kernel
def _tile_rows(tile: int, tiles: int, rows: int) -> tuple[int, int]:
    """The first, and how many. Equal heights: 13 rows run faster as 6 and 7 than as 12 and 1."""
    row = tile * rows // tiles
    return row, (tile + 1) * rows // tiles - row


@kernel
def _copy_tile(op: Op, row: int, height: int, strips: Pointer) -> None:
    for at in range(0, _strips_width(op), LANES):
        for index in range(height):
            x = load(floats(op.x), (row + index) * op.x_stride + at)
            store_strips(advance(strips, at * height + index * STRIP), height * STRIP, x)


@kernel
def _product(op: Op, row: int, height: int, panel: int, strips: Pointer, sums: Pointer) -> None:
    x, at = advance(floats(op.x), row * op.x_stride), op.weight + panel * _panel_bytes(op)
    depth, ahead = op.depth, READ_AHEAD
    if op.format >= records.INT8:
        ahead = LONE_READ_AHEAD if height == 1 else ahead
        multiply_quantized(op.format, height, x, op.x_stride, at, depth, sums, ahead)
    elif op.format == records.INT16:
        multiply_pairs(height, x, op.x_stride, at, depth, sums, ahead)
    else:
        multiply_weights(op.format, height, strips, at, depth, sums, ahead)


@kernel
def _finish(op: Op, row: int, height: int, panel: int, sums: Pointer) -> None:
    for index in range(height):
        low, high = load(sums, index * PANEL), load(sums, index * PANEL + LANES)
        if op.scales:
            low = low * load(floats(op.scales), panel * PANEL)
            high = high * load(floats(op.scales), panel * PANEL + LANES)
        if op.bias:
            low = low + load(floats(op.bias), panel * PANEL)
            high = high + load(floats(op.bias), panel * PANEL + LANES)
        out = advance(floats(op.out), (row + index) * op.out_stride)
        if op.activation != records.IDENTITY:
            low = _activate(op, low)
        if op.gated:  # a panel holds LANES gates, then their values
            _put(op, out, panel * LANES, low * high)
            continue
        if op.activation != records.IDENTITY:
            high = _activate(op, high)
        _put(op, out, panel * PANEL, low)
        _put(op, out, panel * PANEL + LANES, high)


@kernel
def _put(op: Op, out: Pointer, column: int, value: Vector) -> None:
    store(out, column, load(out, column) + value if op.accumulate else value)


@kernel
def _activate(op: Op, x: Vector) -> Vector:
    """Both activations are x times a sigmoid."""
    z = x
    if op.activation == records.GELU_TANH:
        z = splat(_GELU_SCALE) * fma(splat(0.044715) * x * x, x, x)
    return x / (splat(1) + exp(splat(0) - maximum(z, splat(-60))))
