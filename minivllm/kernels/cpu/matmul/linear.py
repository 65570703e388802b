"""A linear layer: cache blocking around the microkernels, and a fused epilogue.

A work item is a *band* of input rows times a group of weight panels, and is done a tile at a time.
Among experts, a band has one expert's rows. The epilogue applies the bias, LoRA's delta, the
activation, the gate and the residual.
"""

from typing import NamedTuple

from minivllm.kernels.cpu.matmul import tile, work_stealing
from minivllm.kernels.cpu.matmul.fixed_point import (
    gemv_fixed_point,
    multiply_fixed_point,
    round_row,
)
from minivllm.kernels.cpu.matmul.tile import PANEL, STREAMS, STRIP, TILE_ROWS, gemv
from minivllm.kernels.cpu.simd import machine, records
from minivllm.kernels.cpu.simd.activations import activate, swiglu_oai
from minivllm.kernels.cpu.simd.machine import Pointer, advance, floats, kernel
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.vector import AVX512, LANES, Vector, load, store

READ_AHEAD = 4096  # bytes
# Bytes, for quantized weights. The headers of long blocks break the stride that Zen 4's own
# prefetcher follows, so there even one row needs the far distance: without it, the speed halves.
FAR_AHEAD, NEAR_AHEAD = 7168 if AVX512 else 4096, 1024
LONG_BLOCK = 2048  # bytes
BAND_BYTES = 384 * 1024  # rows of input that stay in a core's L2 cache while the panels pass
MIN_BAND_TILES = 4
ITEM_BYTES = 512 * 1024  # weights per work item: long runs for the memory system
EXPERT_BYTES = 256 * 1024  # the same, for an expert
# A band of experts is one word, so that a stalled thread reads a whole one: expert, row, and rows.
BAND_BITS = 24
BAND_MASK = (1 << BAND_BITS) - 1


class Item(NamedTuple):
    band: int  # a number that no other band of any step has
    row: int
    rows: int
    first_panel: int  # counted through all experts
    end_panel: int


@kernel
def _panel_bytes(op: Op) -> int:
    if op.format == records.QUANTIZED:
        return op.depth * op.block_bytes
    return op.depth * PANEL * (2 if op.format in (records.BF16, records.F16) else 4)


def band_rows(width: int) -> int:
    return TILE_ROWS * max(MIN_BAND_TILES, BAND_BYTES // (4 * (width + LANES) * TILE_ROWS))


_band_rows = kernel(band_rows)


@kernel
def _partition(op: Op, rows: int, threads: int) -> tuple[int, int]:
    """Return how many bands of rows and groups of panels the operation is cut into."""
    size = op.panels * _panel_bytes(op)
    if op.experts:  # before routing only a limit is known, so some bands may be empty
        bands = min(rows, op.experts + rows // op.band_rows)
        return bands, min(op.panels, max(size // EXPERT_BYTES, -(-threads // max(bands, 1)), 1))
    bands = -(-rows // _band_rows(op.x_width))
    if rows > 2 * TILE_ROWS:
        return bands, op.panels
    return bands, min(op.panels, max(1, size // (ITEM_BYTES * threads)) * threads)


@kernel
def linear_items(op: Op, rows: int, threads: int) -> int:
    bands, groups = _partition(op, rows, threads)
    return bands * groups


@kernel
def _locate(op: Op, slot: Pointer) -> Item:
    rows = slot[work_stealing.ROWS]
    bands, groups = _partition(op, rows, slot[work_stealing.THREADS])
    band, group = slot[work_stealing.ITEM] // groups, slot[work_stealing.ITEM] % groups
    if op.experts:
        word = machine.atomic_read(advance(machine.int64s(op.bands), band))
        expert, row, count = word >> 2 * BAND_BITS, word >> BAND_BITS & BAND_MASK, word & BAND_MASK
    else:
        tiles = -(-rows // TILE_ROWS)
        expert, row = 0, band * tiles // bands * rows // tiles
        count = (band + 1) * tiles // bands * rows // tiles - row
    first = expert * op.panels
    panels = first + group * op.panels // groups, first + (group + 1) * op.panels // groups
    return Item(slot[work_stealing.AFTER] + band + 1, row, count, *panels)


@kernel
def prefetch_linear(op: Op, slot: Pointer) -> None:
    """Prefetch the start of an item's weights, which no earlier item has read ahead into."""
    item = _locate(op, slot)
    start = item.first_panel * _panel_bytes(op)
    far = FAR_AHEAD if op.format == records.QUANTIZED else READ_AHEAD
    streams, ahead = (STREAMS, tile.STREAM_AHEAD) if _is_gemv(op, item) else (1, far)
    for offset in range(0, ahead if item.rows else 0, tile.CACHE_LINE):
        for stream in range(streams):
            machine.prefetch(floats(op.weight), start + stream * _panel_bytes(op) + offset)


@kernel
def _is_gemv(op: Op, item: Item) -> bool:
    return item.rows == 1 and op.format != records.QUANTIZED


def scratch_floats(width: int) -> int:
    """Return the scratch size for one tile's sums and one band's strips."""
    return TILE_ROWS * PANEL + max(BAND_BYTES // 4, MIN_BAND_TILES * TILE_ROWS * (width + LANES))


@kernel
def linear(op: Op, slot: Pointer, mark: int, scratch: Pointer, packed_band: Pointer) -> bool:
    """Compute an item's parts, each a tile, from `mark` on. Return False if the item was stolen.

    `packed_band` names the band that this thread has as strips, which serve all its items there.
    """
    item = _locate(op, slot)
    if not item.rows:
        return work_stealing.acquire(slot, mark)
    is_new, packed_band[0] = packed_band[0] != item.band, item.band
    strips = advance(scratch, TILE_ROWS * PANEL)
    if _is_gemv(op, item):
        x = advance(floats(op.x), item.row * op.x_stride)
        if op.format == records.INT16 and not op.experts:
            x = strips
            if is_new:
                round_row(floats(op.y), op.y_width, x)
        return _linear_gemv(op, item, slot, mark, x, scratch)
    tiles = -(-item.rows // TILE_ROWS)
    parts = (item.end_panel - item.first_panel) * tiles
    width = _strips_width(op)
    if op.format < records.INT16 and is_new:
        for index in range(tiles):
            row, height = _tile_rows(index, tiles, item.rows)
            _pack_tile(op, item.row + row, height, advance(strips, row * width))
    for part in range(mark % work_stealing.PARTS, parts):
        panel = item.first_panel + part // tiles
        row, height = _tile_rows(part % tiles, tiles, item.rows)
        _multiply_tile(op, item.row + row, height, panel, advance(strips, row * width), scratch)
        if not work_stealing.acquire(slot, mark):
            return False
        _epilogue(op, item.row + row, height, panel, scratch)
        mark += 1
        machine.atomic_write(slot, mark if part + 1 < parts else 0)
    return True


@kernel
def _linear_gemv(op: Op, item: Item, slot: Pointer, mark: int, x: Pointer, sums: Pointer) -> bool:
    """Like `linear`, for one row. Here a part is STREAMS panels."""
    end = item.end_panel
    for panel in range(item.first_panel + mark % work_stealing.PARTS * STREAMS, end, STREAMS):
        count = min(STREAMS, end - panel)
        weights = op.weight + panel * _panel_bytes(op)
        if op.format == records.INT16:
            for index in range(0, count * PANEL * 4, tile.CACHE_LINE):  # for the epilogue
                machine.prefetch(floats(op.scales), 4 * panel * PANEL + index)
            gemv_fixed_point(count, x, weights, op.depth, sums)
        else:
            gemv(op.format, count, x, weights, op.depth, sums)
        if not work_stealing.acquire(slot, mark):
            return False
        for index in range(count):
            _epilogue(op, item.row, 1, panel + index, advance(sums, index * PANEL))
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
        near = height == 1 and not (AVX512 and op.block_bytes > LONG_BLOCK)
        ahead = NEAR_AHEAD if near else FAR_AHEAD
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
    place = panel % op.panels
    for index in range(height):
        low, high = load(sums, index * PANEL), load(sums, index * PANEL + LANES)
        if op.scales:
            low = low * load(floats(op.scales), panel * PANEL)
            high = high * load(floats(op.scales), panel * PANEL + LANES)
        if op.bias:
            low = low + load(floats(op.bias), panel * PANEL)
            high = high + load(floats(op.bias), panel * PANEL + LANES)
        if op.delta_rows and machine.int32s(op.adapters)[row + index]:
            delta = advance(floats(op.delta_rows), (row + index) * op.delta_rows_stride)
            low = low + load(delta, place * (LANES if op.gated else PANEL))
            high = high + load(
                delta, place * LANES + op.out_width if op.gated else place * PANEL + LANES
            )
        out = advance(floats(op.out), (row + index) * op.out_stride)
        if op.activation == records.SWIGLU_OAI:
            _write(op, out, place * LANES, swiglu_oai(low, high))
        elif op.gated:  # a panel holds LANES gates, then their values
            _write(op, out, place * LANES, activate(op.activation, low) * high)
        else:
            _write(op, out, place * PANEL, activate(op.activation, low))
            _write(op, out, place * PANEL + LANES, activate(op.activation, high))


@kernel
def _write(op: Op, out: Pointer, column: int, value: Vector) -> None:
    store(out, column, load(out, column) + value if op.accumulate else value)
