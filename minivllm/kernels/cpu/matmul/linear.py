"""A linear layer: cache blocking around the microkernels, and a fused epilogue.

A work item is a *band* of input rows times a group of weight panels, and is done a tile at a time.
The epilogue applies the bias, activation, gate and residual.
"""

import numpy as np

from minivllm.kernels.cpu.matmul import tile, work_stealing
from minivllm.kernels.cpu.matmul.fixed_point import (
    gemv_fixed_point,
    multiply_fixed_point,
    round_row,
)
from minivllm.kernels.cpu.matmul.tile import PANEL, STREAMS, STRIP, TILE_ROWS, gemv
from minivllm.kernels.cpu.simd import machine, records
from minivllm.kernels.cpu.simd.machine import Pointer, advance, floats, kernel
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.vector import LANES, Vector, exp, fma, load, maximum, splat, store

READ_AHEAD = 4096  # bytes
GEMV_READ_AHEAD = 1024  # bytes, for one row of 8-bit arithmetic
BAND_BYTES = 384 * 1024  # rows of input that stay in a core's L2 cache while the panels pass
MIN_BAND_TILES = 4
ITEM_BYTES = 512 * 1024  # weights per work item: long runs for the memory system
_GELU_SCALE = 2 * np.sqrt(2 / np.pi)


@kernel
def _panel_bytes(op: Op) -> int:
    if op.format == records.QUANTIZED:
        return op.depth * op.block_bytes
    return op.depth * PANEL * (2 if op.format in (records.BF16, records.F16) else 4)


@kernel
def _partition(op: Op, rows: int, threads: int) -> tuple[int, int]:
    """Return how many bands of rows and groups of panels the operation is cut into."""
    band_tiles = max(MIN_BAND_TILES, BAND_BYTES // (4 * _strips_width(op) * TILE_ROWS))
    bands = -(-rows // (band_tiles * TILE_ROWS))
    if rows > 2 * TILE_ROWS:
        return bands, op.panels
    rounds = max(1, op.panels * _panel_bytes(op) // (ITEM_BYTES * threads))
    return bands, min(op.panels, rounds * threads)


@kernel
def linear_items(op: Op, rows: int, threads: int) -> int:
    bands, groups = _partition(op, rows, threads)
    return bands * groups


@kernel
def prefetch_linear(op: Op, slot: Pointer) -> None:
    """Prefetch the start of an item's weights, which no earlier item has read ahead into."""
    groups = _partition(op, slot[work_stealing.ROWS], slot[work_stealing.THREADS])[1]
    start = slot[work_stealing.ITEM] % groups * op.panels // groups * _panel_bytes(op)
    streams, ahead = (STREAMS, tile.STREAM_AHEAD) if _is_gemv(op, slot) else (1, READ_AHEAD)
    for offset in range(0, ahead, tile.CACHE_LINE):
        for stream in range(streams):
            machine.prefetch(floats(op.weight), start + stream * _panel_bytes(op) + offset)


@kernel
def _is_gemv(op: Op, slot: Pointer) -> bool:
    return slot[work_stealing.ROWS] == 1 and op.format != records.QUANTIZED


def scratch_floats(width: int) -> int:
    """Return the scratch size for one tile's sums and one band's strips."""
    return TILE_ROWS * PANEL + max(BAND_BYTES // 4, MIN_BAND_TILES * TILE_ROWS * (width + LANES))


@kernel
def linear(op: Op, slot: Pointer, mark: int, scratch: Pointer, packed_band: Pointer) -> bool:
    """Compute an item's parts, each a tile, from `mark` on. Return False if the item was stolen.

    `packed_band` names the band that this thread has as strips, which serve all its items there.
    """
    rows = slot[work_stealing.ROWS]
    item = slot[work_stealing.ITEM]
    bands, groups = _partition(op, rows, slot[work_stealing.THREADS])
    band, group = item // groups, item % groups
    tiles = -(-rows // TILE_ROWS)
    first_panel, end_panel = group * op.panels // groups, (group + 1) * op.panels // groups
    first_tile = band * tiles // bands
    band_id = slot[work_stealing.AFTER] + band + 1
    is_new, packed_band[0] = packed_band[0] != band_id, band_id
    if _is_gemv(op, slot):
        if op.format == records.INT16 and is_new:
            round_row(floats(op.y), op.y_width, advance(scratch, TILE_ROWS * PANEL))
        return _linear_gemv(op, slot, mark, first_panel, end_panel, scratch)
    band_tiles = (band + 1) * tiles // bands - first_tile
    parts = (end_panel - first_panel) * band_tiles
    width = _strips_width(op)
    strips = advance(scratch, TILE_ROWS * PANEL - first_tile * rows // tiles * width)
    if op.format < records.INT16 and is_new:
        for index in range(first_tile, first_tile + band_tiles):
            row, height = _tile_rows(index, tiles, rows)
            _pack_tile(op, row, height, advance(strips, row * width))
    for part in range(mark % work_stealing.PARTS, parts):
        panel = first_panel + part // band_tiles
        row, height = _tile_rows(first_tile + part % band_tiles, tiles, rows)
        _multiply_tile(op, row, height, panel, advance(strips, row * width), scratch)
        if not work_stealing.acquire(slot, mark):
            return False
        _epilogue(op, row, height, panel, scratch)
        mark += 1
        machine.atomic_write(slot, mark if part + 1 < parts else 0)
    return True


@kernel
def _linear_gemv(op: Op, slot: Pointer, mark: int, first: int, end: int, sums: Pointer) -> bool:
    """Like `linear`, for one row. Here a part is STREAMS panels."""
    for panel in range(first + mark % work_stealing.PARTS * STREAMS, end, STREAMS):
        count = min(STREAMS, end - panel)
        weights = op.weight + panel * _panel_bytes(op)
        if op.format == records.INT16:
            for index in range(0, count * PANEL * 4, tile.CACHE_LINE):  # for the epilogue
                machine.prefetch(floats(op.scales), 4 * panel * PANEL + index)
            gemv_fixed_point(count, advance(sums, TILE_ROWS * PANEL), weights, op.depth, sums)
        else:
            gemv(op.format, count, floats(op.x), weights, op.depth, sums)
        if not work_stealing.acquire(slot, mark):
            return False
        for index in range(count):
            _epilogue(op, 0, 1, panel + index, advance(sums, index * PANEL))
        mark += 1
        machine.atomic_write(slot, mark if panel + count < end else 0)
    return True


@kernel
def _strips_width(op: Op) -> int:
    return -(-op.x_width // LANES) * LANES


@kernel
def _tile_rows(index: int, tiles: int, rows: int) -> tuple[int, int]:
    """Return a tile's first row and its height. 13 rows run faster as 6 and 7 than as 12 and 1."""
    row = index * rows // tiles
    return row, (index + 1) * rows // tiles - row


@kernel
def _pack_tile(op: Op, row: int, height: int, strips: Pointer) -> None:
    for at in range(0, _strips_width(op), LANES):
        for index in range(height):
            x = load(floats(op.x), (row + index) * op.x_stride + at)
            tile.store_strips(advance(strips, at * height + index * STRIP), height * STRIP, x)


@kernel
def _multiply_tile(
    op: Op, row: int, height: int, panel: int, strips: Pointer, sums: Pointer
) -> None:
    x = advance(floats(op.x), row * op.x_stride)
    weights = op.weight + panel * _panel_bytes(op)
    if op.format == records.QUANTIZED:
        ahead = GEMV_READ_AHEAD if height == 1 else READ_AHEAD
        operands = (
            height,
            machine.address_of(x),
            op.x_stride,
            weights,
            op.depth,
            machine.address_of(sums),
            ahead,
        )
        machine.call_address(op.function, operands)
    elif op.format == records.INT16:
        multiply_fixed_point(height, x, op.x_stride, weights, op.depth, sums, READ_AHEAD)
    else:
        tile.multiply_weights(op.format, height, strips, weights, op.depth, sums, READ_AHEAD)


@kernel
def _epilogue(op: Op, row: int, height: int, panel: int, sums: Pointer) -> None:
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
            _write(op, out, panel * LANES, low * high)
            continue
        if op.activation != records.IDENTITY:
            high = _activate(op, high)
        _write(op, out, panel * PANEL, low)
        _write(op, out, panel * PANEL + LANES, high)


@kernel
def _write(op: Op, out: Pointer, column: int, value: Vector) -> None:
    store(out, column, load(out, column) + value if op.accumulate else value)


@kernel
def _activate(op: Op, x: Vector) -> Vector:
    """Apply SiLU or GELU, both of which are x times a sigmoid."""
    z = x
    if op.activation == records.GELU_TANH:
        z = splat(_GELU_SCALE) * fma(splat(0.044715) * x * x, x, x)
    return x / (splat(1) + exp(splat(0) - maximum(z, splat(-60))))
