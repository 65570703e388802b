"""Compile a layout's two kernels as C functions, which an operation then calls by address."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import cfunc, types
from numba.extending import intrinsic

from minivllm.kernels.cpu.matmul.tile import PANEL, each_height
from minivllm.kernels.cpu.quantized.layout import Layout
from minivllm.kernels.cpu.quantized.look_up import emit_look_up
from minivllm.kernels.cpu.quantized.tile import MAX_ROWS, Tile
from minivllm.kernels.cpu.simd.machine import I8

FLOATS, BYTES = ir.FloatType().as_pointer(), I8.as_pointer()


def _for_layout(emit: Callable[..., None]) -> Any:
    """An intrinsic that takes a layout's JSON as a literal, and a tuple of integers."""

    def define(_: Any, text: Any, operands: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
            values = [builder.extract_value(args[1], at) for at in range(len(operands))]
            emit(builder, Layout.parse(text.literal_value), *values)

        return types.void(text, operands), generate

    return intrinsic(prefer_literal=True)(define)


@_for_layout
def _tile(builder: Any, layout: Layout, rows: Any, *operands: Any) -> None:
    x, x_stride, panel, blocks, out, ahead = operands
    x, out = builder.inttoptr(x, FLOATS), builder.inttoptr(out, FLOATS)
    panel = builder.inttoptr(panel, BYTES)
    for height in each_height(builder, rows, MAX_ROWS):
        Tile(builder, layout, height, x, x_stride, panel, blocks, out, ahead).emit()


@_for_layout
def _look_up(builder: Any, layout: Layout, panel: Any, column: Any, blocks: Any, out: Any) -> None:
    panel, out = builder.inttoptr(panel, BYTES), builder.inttoptr(out, FLOATS)
    emit_look_up(builder, layout, panel, column, blocks, out)


@functools.cache
def multiply_kernel(layout: str) -> Any:
    def multiply(
        rows: int, x: int, x_stride: int, panel: int, blocks: int, out: int, ahead: int
    ) -> None:
        height = rows if rows <= MAX_ROWS else (rows + 1) // 2
        for row in range(0, rows, height):
            inputs, sums = x + 4 * row * x_stride, out + 4 * row * PANEL
            _tile(layout, (min(height, rows - row), inputs, x_stride, panel, blocks, sums, ahead))

    return _compile(multiply, layout)


@functools.cache
def look_up_kernel(layout: str) -> Any:
    def look_up(panel: int, column: int, blocks: int, out: int) -> None:
        _look_up(layout, (panel, column, blocks, out))

    return _compile(look_up, layout)


def _compile(function: Any, layout: str) -> Any:
    # Numba names cache files by the function. Shared by layouts, workers would race for them.
    function.__qualname__ = (
        f"{function.__name__}_{hashlib.sha256(layout.encode()).hexdigest()[:16]}"
    )
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    return cfunc(signature, cache=True, error_model="numpy")(function)
