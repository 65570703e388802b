"""Compile a layout's two kernels as C functions, which an operation then calls by address."""

import functools
from typing import Any

from minivllm.kernels.cpu.matmul.tile import PANEL, each_height
from minivllm.kernels.cpu.quantized.layout import Layout
from minivllm.kernels.cpu.quantized.look_up import emit_look_up
from minivllm.kernels.cpu.quantized.tile import MAX_ROWS, Tile
from minivllm.kernels.cpu.simd.specialize import TO_BYTES, TO_FLOATS, by_variant, compile_variant


@by_variant
def _tile(builder: Any, variant: str, rows: Any, *operands: Any) -> None:
    x, x_stride, panel, blocks, out, ahead = operands
    x, out = builder.inttoptr(x, TO_FLOATS), builder.inttoptr(out, TO_FLOATS)
    panel = builder.inttoptr(panel, TO_BYTES)
    for height in each_height(builder, rows, MAX_ROWS):
        Tile(builder, Layout.parse(variant), height, x, x_stride, panel, blocks, out, ahead).emit()


@by_variant
def _look_up(builder: Any, variant: str, panel: Any, column: Any, blocks: Any, out: Any) -> None:
    panel, out = builder.inttoptr(panel, TO_BYTES), builder.inttoptr(out, TO_FLOATS)
    emit_look_up(builder, Layout.parse(variant), panel, column, blocks, out)


@functools.cache
def multiply_kernel(layout: str) -> Any:
    def multiply(
        rows: int, x: int, x_stride: int, panel: int, blocks: int, out: int, ahead: int
    ) -> None:
        height = rows if rows <= MAX_ROWS else (rows + 1) // 2
        for row in range(0, rows, height):
            inputs, sums = x + 4 * row * x_stride, out + 4 * row * PANEL
            _tile(layout, (min(height, rows - row), inputs, x_stride, panel, blocks, sums, ahead))

    return compile_variant(multiply, layout)


@functools.cache
def look_up_kernel(layout: str) -> Any:
    def look_up(panel: int, column: int, blocks: int, out: int) -> None:
        _look_up(layout, (panel, column, blocks, out))

    return compile_variant(look_up, layout)
