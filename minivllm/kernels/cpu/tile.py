"""The inner loop of every product: a few rows times one panel, with the sums in registers.

A panel is PANEL columns of a matrix, stored depth-first. Each output is one chain of multiply-adds
in order of depth, so its bits are the same in a tile of any height.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from minivllm.kernels.cpu.machine import (
    BFLOAT16,
    FLOAT16,
    I32,
    I64,
    Pointer,
    emit_prefetch,
    intrinsic,
    kernel,
)
from minivllm.kernels.cpu.vector import (
    AVX512,
    FLOATS,
    INTS,
    LANES,
    VECTOR,
    emit_address,
    emit_fma,
    emit_pair_fma,
    emit_splat,
)

PANEL = 2 * LANES
TILE_ROWS = 12 if AVX512 else 6  # two sums a row, and the operands, fill the register file
CACHE_LINE = 64
PAIR = types.int32  # two int16 values, of successive depths


def emit_weights(builder: Any, pointer: Any, element: Any) -> list[Any]:
    """One depth of a panel, as two vectors: of pairs if it holds pairs, else of float32."""
    if element == BFLOAT16:
        # Word c holds column c in its low half and column c + LANES in its high half.
        words = builder.load(emit_address(builder, pointer, I64(0), INTS), align=2)
        low = builder.shl(words, INTS([16] * LANES))
        high = builder.and_(words, INTS([-(2**16)] * LANES))
        return [builder.bitcast(half, FLOATS) for half in (low, high)]
    kind = {FLOAT16: ir.VectorType(ir.HalfType(), LANES), PAIR: INTS}.get(element, FLOATS)
    halves = [
        builder.load(emit_address(builder, pointer, I64(at), kind), align=2) for at in (0, LANES)
    ]
    return [builder.fpext(half, FLOATS) for half in halves] if element == FLOAT16 else halves


@intrinsic
def widen(_: Any, pointer: Any) -> Any:
    """One depth of a panel of floats."""
    result = types.UniTuple(VECTOR, 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.make_tuple(builder, result, emit_weights(builder, args[0], pointer.dtype))

    return result(pointer), emit


@contextlib.contextmanager
def rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """LLVM would unroll the loop, hoist its loads, and so push the sums out of the registers."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, hint)  # LLVM wants a loop's node to name itself
    last_block.terminator.set_metadata("llvm.loop", identity)


def _emit_tile(builder: Any, rows: int, element: Any, args: Any) -> None:
    x, x_stride, panel, panel_stride, depth, out, out_stride, resume, ahead = args
    paired = element == PAIR
    inputs = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(rows)]
    cells = [(row, half) for row in range(rows) for half in (0, 1)]
    sums = [cgutils.alloca_once_value(builder, (INTS if paired else FLOATS)(None)) for _ in cells]

    def place(row: int, half: int) -> Any:
        offset = builder.add(builder.mul(out_stride, I64(row)), I64(half * LANES))
        return emit_address(builder, out, offset)

    def factor(row: int, index: Any, kind: Any) -> Any:
        pointer = builder.bitcast(builder.gep(inputs[row], [index]), kind.as_pointer())
        return emit_splat(builder, builder.load(pointer))

    if not paired:
        with builder.if_then(resume):
            for total, cell in zip(sums, cells, strict=True):
                builder.store(builder.load(place(*cell), align=4), total)

    with rolled_loop(builder, depth) as index:
        source = builder.gep(panel, [builder.mul(index, panel_stride)])
        for line in range(0, PANEL * element.bitwidth // 8, CACHE_LINE):
            emit_prefetch(builder, source, builder.add(ahead, I64(line)))
        weights = emit_weights(builder, source, element)
        step, kind = (emit_pair_fma, I32) if paired else (emit_fma, ir.FloatType())
        for total, (row, half) in zip(sums, cells, strict=True):
            updated = step(builder, factor(row, index, kind), weights[half], builder.load(total))
            builder.store(updated, total)

    for total, (row, half) in zip(sums, cells, strict=True):
        value = builder.load(total)
        if paired:
            before = builder.select(resume, builder.load(place(row, half), align=4), FLOATS(None))
            scale = factor(row, I64(-1), ir.FloatType())
            value = emit_fma(builder, builder.sitofp(value, FLOATS), scale, before)
        builder.store(value, place(row, half), align=4)


@intrinsic
def _multiply(_: Any, rows: Any, operands: Any) -> Any:
    """A loop of its own for each height, since the sums must be named registers."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], I64(height))):
                _emit_tile(builder, height, operands[2].dtype, values)

    return types.void(types.int64, operands), emit


@kernel
def multiply(
    rows: int,
    x: Pointer,
    x_stride: int,
    panel: Pointer,
    panel_stride: int,
    depth: int,
    out: Pointer,
    out_stride: int,
    resume: bool,
    ahead: int,
) -> None:
    """out[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL], continuing out's sums if `resume`.

    If the panel holds pairs then so does x, and each row's scale stands just before the row.
    Memory `ahead` bytes past each part of the panel is prefetched as that part is read.
    """
    _multiply(rows, (x, x_stride, panel, panel_stride, depth, out, out_stride, resume, ahead))
