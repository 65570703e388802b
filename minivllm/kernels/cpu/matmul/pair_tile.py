"""The inner loop of products in 16-bit fixed point, whose operands `fixed_point` describes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from minivllm.kernels.cpu.matmul.fixed_point import GROUP, GROUP_WORDS
from minivllm.kernels.cpu.matmul.tile import (
    CACHE_LINE,
    PANEL,
    each_height,
    emit_weights,
    rolled_loop,
)
from minivllm.kernels.cpu.simd.linking import apart
from minivllm.kernels.cpu.simd.machine import (
    I32,
    I64,
    Pointer,
    advance,
    emit_prefetch,
    int32s,
    intrinsic,
)
from minivllm.kernels.cpu.simd.vector import (
    FLOATS,
    INTS,
    LANES,
    emit_address,
    emit_fma,
    emit_pair_fma,
    emit_splat,
)


def _emit_group(builder: Any, rows: int, args: Any) -> None:
    x, x_stride, panel, pairs, out, resume, ahead = args
    inputs = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(rows)]
    sums = [cgutils.alloca_once_value(builder, INTS(None)) for _ in range(2 * rows)]

    def factor(cell: int, index: Any, kind: Any) -> Any:
        pointer = emit_address(builder, inputs[cell // 2], index, kind)
        return emit_splat(builder, builder.load(pointer))

    with rolled_loop(builder, pairs) as index:
        source = builder.gep(panel, [builder.mul(index, I64(PANEL))])
        for line in range(0, 4 * PANEL, CACHE_LINE):
            emit_prefetch(builder, source, builder.add(ahead, I64(line)))
        weights = emit_weights(builder, source, types.int32)
        for cell, total in enumerate(sums):
            operands = factor(cell, index, I32), weights[cell % 2], builder.load(total)
            builder.store(emit_pair_fma(builder, *operands), total)

    for cell, total in enumerate(sums):
        place = emit_address(builder, out, I64(cell * LANES))
        before = builder.select(resume, builder.load(place, align=4), FLOATS(None))
        product = builder.sitofp(builder.load(total), FLOATS)
        scale = factor(cell, I64(-1), ir.FloatType())
        builder.store(emit_fma(builder, product, scale, before), place, align=4)


@intrinsic
def _multiply(_: Any, rows: Any, operands: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        for height in each_height(builder, args[0]):
            _emit_group(builder, height, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, operands), emit


@apart
def multiply_pairs(
    rows: int, x: Pointer, x_stride: int, panel: int, pairs: int, out: Pointer, ahead: int
) -> None:
    """As `multiply`, for rounded rows and a whole panel."""
    for start in range(0, pairs, GROUP // 2):
        group = advance(x, start // (GROUP // 2) * GROUP_WORDS + 1)
        weights, count = advance(int32s(panel), start * PANEL), min(GROUP // 2, pairs - start)
        _multiply(rows, (group, x_stride, weights, count, out, start > 0, ahead))
