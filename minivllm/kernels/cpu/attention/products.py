"""Attention's two products over a few pages, compiled for one KV dtype and head size.

Each output is one chain of multiply-adds, in order of depth, so a tile's shape never shows in it.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.attention.pages import PageLayout
from minivllm.kernels.cpu.matmul.tile import (
    TILE_ROWS,
    UNROLL,
    each_height,
    prefetch_lines,
    rolled_loop,
    unrolled_loop,
)
from minivllm.kernels.cpu.simd.machine import I8, I64
from minivllm.kernels.cpu.simd.specialize import TO_BYTES, TO_FLOATS, by_variant, compile_variant
from minivllm.kernels.cpu.simd.vector import (
    FLOATS,
    INTS,
    LANES,
    SHORTS,
    emit_address,
    emit_fma,
    emit_splat,
)

PAGES_AHEAD = 2  # between the page that is read and the one that is prefetched
STORED = {
    "fp32": FLOATS,
    "fp16": ir.VectorType(ir.HalfType(), LANES),
    "bf16": SHORTS,
    "int8": ir.VectorType(I8, LANES),
}


@dataclass
class Tile:
    """A few rows times as many columns of a page as the registers hold."""

    builder: Any
    layout: PageLayout
    rows: int
    columns: int  # of the page

    def __post_init__(self) -> None:
        total = self.columns // LANES
        fitting = range(1, 2 * TILE_ROWS // self.rows + 1)
        self.vectors = max(count for count in fitting if total % count == 0)
        self.passes = I64(total // self.vectors)
        cells = [(row, at) for row in range(self.rows) for at in range(self.vectors)]
        self.sums = {cell: cgutils.alloca_once(self.builder, FLOATS) for cell in cells}

    def page(self, pages: Any, index: Any) -> tuple[Any, Any]:
        """A page's address, and how far from it is the page to prefetch."""
        builder = self.builder
        table = builder.gep(builder.inttoptr(pages, I64.as_pointer()), [index])
        here, later = (builder.load(builder.gep(table, [I64(at)])) for at in (0, PAGES_AHEAD))
        return builder.inttoptr(here, TO_BYTES), builder.sub(later, here)

    def add(self, x: Any, page: Any, first: Any, depth: Any, ahead: Any, scale: Any = None) -> None:
        """Add one depth: `x` points at the first row's factor, and `first` is a column."""
        builder, size = self.builder, self.layout.itemsize
        element = builder.add(builder.mul(depth, I64(self.columns)), first)
        source = builder.gep(page, [builder.mul(element, I64(size))])
        prefetch_lines(builder, source, self.vectors * LANES * size, ahead)
        stored = [self._widen(source, at * LANES * size) for at in range(self.vectors)]
        if scale is not None:
            stored = [builder.fmul(each, emit_splat(builder, scale)) for each in stored]
        for (row, at), total in self.sums.items():
            factor = emit_splat(builder, builder.load(builder.gep(x, [I64(row * BLOCK_SIZE)])))
            builder.store(emit_fma(builder, factor, stored[at], builder.load(total)), total)

    def places(self, out: Any, first: Any, stride: int) -> dict[tuple[int, int], Any]:
        start = self.builder.gep(out, [first])
        return {
            (row, at): emit_address(self.builder, start, I64(row * stride + at * LANES))
            for row, at in self.sums
        }

    def _widen(self, source: Any, offset: int) -> Any:
        builder, dtype = self.builder, self.layout.dtype
        stored = builder.load(emit_address(builder, source, I64(offset), STORED[dtype]), align=1)
        if dtype == "bf16":
            return builder.bitcast(builder.shl(builder.zext(stored, INTS), INTS(16)), FLOATS)
        if dtype == "int8":
            return builder.sitofp(stored, FLOATS)
        return builder.fpext(stored, FLOATS) if dtype == "fp16" else stored


def _each_depth(builder: Any, count: Any, add: Callable[[Any], None]) -> None:
    unrolled_loop(
        builder, count, lambda run, at: add(builder.add(builder.mul(run, I64(UNROLL)), at))
    )


def _blocks(builder: Any, length: Any) -> Any:
    return builder.udiv(builder.add(length, I64(BLOCK_SIZE - 1)), I64(BLOCK_SIZE))


def _emit_scores(tile: Tile, q: Any, scores: Any, stride: Any, pages: Any, length: Any) -> None:
    builder, layout = tile.builder, tile.layout

    def add_strip(strip: Any, count: int) -> None:
        x = builder.gep(q, [builder.mul(strip, stride)])
        start = builder.mul(strip, I64(BLOCK_SIZE))

        def add(at: Any) -> None:
            tile.add(builder.gep(x, [at]), page, first, builder.add(start, at), ahead)

        _each_depth(builder, I64(count), add)

    whole, rest = divmod(layout.head_size, BLOCK_SIZE)
    with rolled_loop(builder, _blocks(builder, length)) as block:
        page, ahead = tile.page(pages, block)
        with rolled_loop(builder, tile.passes) as index:
            first = builder.mul(index, I64(tile.vectors * LANES))
            for total in tile.sums.values():
                builder.store(FLOATS(None), total)
            with rolled_loop(builder, I64(whole)) as strip:
                add_strip(strip, BLOCK_SIZE)
            add_strip(I64(whole), rest)
            out = builder.gep(scores, [builder.mul(block, stride)])
            for (row, at), place in tile.places(out, first, BLOCK_SIZE).items():
                score = builder.load(tile.sums[row, at])
                if layout.dtype == "int8":
                    scales = emit_address(builder, page, I64(layout.key_scales), ir.FloatType())
                    scales = emit_address(builder, scales, builder.add(first, I64(at * LANES)))
                    score = builder.fmul(score, builder.load(scales, align=4))
                builder.store(score, place, align=4)


def _emit_mix(tile: Tile, out: Any, scores: Any, stride: Any, pages: Any, length: Any) -> None:
    builder, layout = tile.builder, tile.layout

    def add(slot: Any) -> None:
        scale = None
        if layout.dtype == "int8":
            at = I64(layout.value_scales - layout.values)
            scale = builder.load(
                builder.gep(emit_address(builder, page, at, ir.FloatType()), [slot])
            )
        tile.add(builder.gep(weights, [slot]), page, first, slot, ahead, scale)

    with rolled_loop(builder, tile.passes) as index:
        first = builder.mul(index, I64(tile.vectors * LANES))
        places = tile.places(out, first, layout.width)
        for cell, total in tile.sums.items():
            builder.store(builder.load(places[cell], align=4), total)
        with rolled_loop(builder, _blocks(builder, length)) as block:
            page, ahead = tile.page(pages, block)
            weights = builder.gep(scores, [builder.mul(block, stride)])
            left = builder.sub(length, builder.mul(block, I64(BLOCK_SIZE)))
            full = builder.icmp_signed(">", left, I64(BLOCK_SIZE))
            _each_depth(builder, builder.select(full, I64(BLOCK_SIZE), left), add)
        for cell, total in tile.sums.items():
            builder.store(builder.load(total), places[cell], align=4)


@by_variant
def _product(builder: Any, variant: str, rows: Any, heads: Any, scores: Any, *rest: Any) -> None:
    values, *fields = json.loads(variant)
    layout = PageLayout(*fields)
    heads, scores = builder.inttoptr(heads, TO_FLOATS), builder.inttoptr(scores, TO_FLOATS)
    for height in each_height(builder, rows):
        tile = Tile(builder, layout, height, layout.width if values else BLOCK_SIZE)
        (_emit_mix if values else _emit_scores)(tile, heads, scores, *rest)


@functools.cache
def product_kernel(layout: PageLayout, values: bool) -> Any:
    """scores = heads @ keys, or with `values`, heads += scores @ values, over `length` positions.

    `pages` lists the addresses of their keys or values, and then those to prefetch. Queries and
    scores lie in strips of BLOCK_SIZE, `stride` apart. Slots past `length` are stale.
    """
    variant = json.dumps([values, *layout])

    def product(rows: int, heads: int, scores: int, stride: int, pages: int, length: int) -> None:
        _product(variant, (rows, heads, scores, stride, pages, length))

    return compile_variant(product, variant)
