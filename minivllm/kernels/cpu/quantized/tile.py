"""Emit the inner loop of products with quantized weights, whose operands `layout` describes.

A group's product, times its sub-scales, is an exact integer on every instruction set. It is scaled
and added in order of depth, so an output's bits are the same in a tile of any height.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from numba.core import cgutils

from minivllm.kernels.cpu.matmul.tile import PANEL, prefetch_lines, rolled_loop
from minivllm.kernels.cpu.quantized.group_product import Cell, group_products, x_word
from minivllm.kernels.cpu.quantized.layout import X_SCALE, X_SUM, X_WORDS, Layout
from minivllm.kernels.cpu.quantized.unpack import FP8_FACTOR, Block
from minivllm.kernels.cpu.simd.machine import I64
from minivllm.kernels.cpu.simd.vector import FLOATS, LANES, emit_address, emit_fma

MAX_ROWS = 6


@dataclass
class Tile:
    """out[rows, PANEL] = x[rows, depth] @ panel. The fields from `x` on are LLVM values."""

    builder: Any
    layout: Layout
    rows: int
    x: Any
    x_stride: Any
    panel: Any
    blocks: Any
    out: Any
    ahead: Any  # bytes between what is read and what is prefetched

    def emit(self) -> None:
        builder, layout = self.builder, self.layout
        totals = self._zeros()
        with rolled_loop(builder, self.blocks) as index:
            start = builder.gep(self.panel, [builder.mul(index, I64(layout.block_bytes))])
            block = Block(builder, layout, start)
            add = self._add_group if layout.groups == 1 else self._add_groups
            (self._add_fp8 if layout.fp8 else add)(totals, block, index)
            if layout.mins or layout.sub_mins:
                self._subtract_mins(totals, block, index)
        for cell, total in enumerate(totals.values()):
            place = emit_address(builder, self.out, I64(cell * LANES))
            builder.store(builder.load(total), place, align=4)

    def _add_group(self, totals: dict[Cell, Any], block: Block, index: Any) -> None:
        prefetch_lines(self.builder, block.start, self.layout.block_bytes, self.ahead)
        x = self._inputs(index, I64(0))
        products = group_products(block, I64(0), x)
        scales = [block.scales(half) for half in range(2)]
        for (row, half), total in totals.items():
            scale = self.builder.fmul(x_word(self.builder, x[row], X_SCALE), scales[half])
            self._add(total, products[row, half], scale)

    def _add_groups(self, totals: dict[Cell, Any], block: Block, index: Any) -> None:
        builder, layout = self.builder, self.layout
        sums = self._zeros()
        prefetch_lines(builder, block.start, layout.header_bytes, self.ahead)
        with rolled_loop(builder, I64(layout.groups)) as group:
            at = builder.add(builder.mul(group, I64(layout.group_bytes)), I64(layout.header_bytes))
            prefetch_lines(builder, builder.gep(block.start, [at]), layout.group_bytes, self.ahead)
            x = self._inputs(index, group)
            for (row, half), product in group_products(block, group, x).items():
                self._add(sums[row, half], product, x_word(builder, x[row], X_SCALE))
        for (row, half), total in totals.items():
            self._add(total, builder.load(sums[row, half]), block.scales(half))

    def _add_fp8(self, totals: dict[Cell, Any], block: Block, index: Any) -> None:
        builder = self.builder
        sums = self._zeros()
        first = builder.gep(self.x, [builder.mul(index, I64(self.layout.block))])
        with rolled_loop(builder, I64(self.layout.block)) as depth:
            source = builder.gep(block.start, [builder.mul(depth, I64(PANEL))])
            prefetch_lines(builder, source, PANEL, self.ahead)
            x = self._rows(builder.gep(first, [depth]))
            weights = [block.fp8(depth, half) for half in range(2)]
            for (row, half), total in sums.items():
                self._add(total, weights[half], x_word(builder, x[row], 0))
        for (row, half), total in totals.items():
            scales = builder.fmul(block.scales(half), FLOATS(FP8_FACTOR))
            self._add(total, builder.load(sums[row, half]), scales)

    def _subtract_mins(self, totals: dict[Cell, Any], block: Block, index: Any) -> None:
        with rolled_loop(self.builder, I64(self.layout.groups)) as group:
            x = self._inputs(index, group)
            mins = [self.builder.fneg(block.mins(group, half)) for half in range(2)]
            for (row, half), total in totals.items():
                self._add(total, mins[half], x_word(self.builder, x[row], X_SUM))

    def _inputs(self, block: Any, group: Any) -> list[Any]:
        """A pointer to each row's words for this group."""
        builder = self.builder
        group = builder.add(builder.mul(block, I64(self.layout.groups)), group)
        return self._rows(builder.gep(self.x, [builder.mul(group, I64(X_WORDS))]))

    def _rows(self, first: Any) -> list[Any]:
        builder = self.builder
        return [builder.gep(first, [builder.mul(self.x_stride, I64(r))]) for r in range(self.rows)]

    def _zeros(self) -> dict[Cell, Any]:
        cells = itertools.product(range(self.rows), range(2))
        return {cell: cgutils.alloca_once_value(self.builder, FLOATS(None)) for cell in cells}

    def _add(self, total: Any, a: Any, b: Any) -> None:
        self.builder.store(emit_fma(self.builder, a, b, self.builder.load(total)), total)
