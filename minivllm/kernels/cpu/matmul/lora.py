"""LoRA's two thin products. Their result joins the sums of a linear layer in its epilogue.

A work item is a tile of rows that have one adapter. Each output is one chain of multiply-adds, so
its bits depend on nothing but its row and its adapter. Both matrices lie in *strips* of LANES
outputs, depth-first, and a layer's lie end to end, so that an item reads one stream.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from minivllm.kernels import adapter_tiles
from minivllm.kernels.cpu.matmul.tile import (
    TILE_ROWS,
    UNROLL,
    each_height,
    prefetch_lines,
    rolled_loop,
    unrolled_loop,
)
from minivllm.kernels.cpu.simd.machine import (
    I64,
    address_of,
    advance,
    call_address,
    floats,
    int32s,
    int64s,
)
from minivllm.kernels.cpu.simd.specialize import TO_FLOATS, by_variant, compile_variant, op_at
from minivllm.kernels.cpu.simd.vector import FLOATS, LANES, emit_address, emit_fma, emit_splat
from minivllm.kernels.ops import MAX_RANK

DOWN, UP, RANK, OUTPUTS, WORDS = range(5)  # one adapter's entry for one module; two are addresses
ROWS = min(8, TILE_ROWS)  # in a tile: a general register points at each
READ_AHEAD = 2048  # bytes
INNER_STRIDE = MAX_RANK + LANES
SCRATCH_FLOATS = ROWS * (INNER_STRIDE + 3 * 2)  # x @ down.T, and three lists of rows' addresses


def add_low_rank(op_address: int, step_address: int, rows: int, item: int, scratch: int) -> None:
    """A module's last store may overrun its columns, so one item does all modules, in order."""
    op = op_at(op_address)
    tile = advance(int32s(op.adapter_tiles), (1 + item) * adapter_tiles.WORDS)
    count = np.int64(tile[adapter_tiles.COUNT])
    x = int64s(scratch + 4 * ROWS * INNER_STRIDE)
    inner, out = advance(x, ROWS), advance(x, 2 * ROWS)
    for i in range(count):
        row = int32s(op.adapter_rows)[tile[adapter_tiles.FIRST] + i]
        x[i] = address_of(advance(floats(op.x), row * op.x_stride))
        inner[i] = scratch + 4 * i * INNER_STRIDE
        out[i] = address_of(advance(floats(op.out), row * op.out_stride))
    for module in range(op.modules):
        entry = advance(int64s(op.weight), (tile[adapter_tiles.SLOT] * op.modules + module) * WORDS)
        rank, outputs = entry[RANK], entry[OUTPUTS]
        down = (count, address_of(x), entry[DOWN], op.x_width, address_of(inner), rank)
        call_address(op.value_function, down)
        up = (count, address_of(inner), entry[UP], rank, address_of(out), outputs)
        call_address(op.value_function, up)
        for i in range(count):
            out[i] += 4 * outputs


def _emit_strip(builder: Any, kind: Any, x: list[Any], strip: Any, depth: Any) -> list[Any]:
    """Return each row's product with one strip."""
    size = LANES * (4 if kind == FLOATS else 2)  # of one depth
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in x]

    def add(run: Any, offset: Any) -> None:
        at = builder.add(builder.mul(run, I64(UNROLL)), offset)
        source = builder.gep(strip, [at])
        prefetch_lines(builder, source, size, I64(READ_AHEAD))
        weights = builder.load(source, align=2)
        weights = weights if kind == FLOATS else builder.fpext(weights, FLOATS)
        for row, total in zip(x, sums, strict=True):
            factor = emit_splat(builder, builder.load(builder.gep(row, [at])))
            builder.store(emit_fma(builder, factor, weights, builder.load(total)), total)

    unrolled_loop(builder, depth, add)
    return [builder.load(total) for total in sums]


@by_variant
def _product(
    builder: Any, dtype: str, rows: Any, x: Any, weights: Any, depth: Any, out: Any, outputs: Any
) -> None:
    def listed(addresses: Any, row: int) -> Any:
        entry = builder.gep(builder.inttoptr(addresses, I64.as_pointer()), [I64(row)])
        return builder.inttoptr(builder.load(entry), TO_FLOATS)

    kind = FLOATS if dtype == "float32" else ir.VectorType(ir.HalfType(), LANES)
    weights = builder.inttoptr(weights, kind.as_pointer())
    strips = builder.udiv(builder.add(outputs, I64(LANES - 1)), I64(LANES))
    for height in each_height(builder, rows, ROWS):
        inputs = [listed(x, row) for row in range(height)]
        with rolled_loop(builder, strips) as index:
            strip = builder.gep(weights, [builder.mul(index, depth)])
            for row, total in enumerate(_emit_strip(builder, kind, inputs, strip, depth)):
                place = emit_address(builder, listed(out, row), builder.mul(index, I64(LANES)))
                builder.store(total, place, align=4)


@functools.cache
def product_kernel(dtype: str) -> Any:
    """out = x @ weights, in whole strips. `x` and `out` list the addresses of their rows."""

    def low_rank(rows: int, x: int, weights: int, depth: int, out: int, outputs: int) -> None:
        _product(dtype, (rows, x, weights, depth, out, outputs))

    return compile_variant(low_rank, dtype)
