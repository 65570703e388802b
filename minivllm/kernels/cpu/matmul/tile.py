"""The inner loop of every product: a few rows times one panel, with the sums in registers.

A panel is PANEL columns of a matrix, stored depth-first. Each output is one chain of multiply-adds
in order of depth, so its bits are the same in a tile of any height.

The rows come in *strips* of a few depths, in which each row directly follows the last. One register
then addresses them all. The loop is limited by the number and the length of its instructions
whenever another hyper-thread shares the core.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.linking import apart
from minivllm.kernels.cpu.simd.machine import (
    BFLOAT16,
    FLOAT16,
    I32,
    I64,
    Pointer,
    bfloat16s,
    emit_prefetch,
    float16s,
    floats,
    intrinsic,
    kernel,
)
from minivllm.kernels.cpu.simd.vector import (
    AVX512,
    FLOATS,
    INTS,
    LANES,
    VECTOR,
    emit_address,
    emit_fma,
    emit_splat,
)

PANEL = 2 * LANES
TILE_ROWS = 12 if AVX512 else 6  # two sums a row, and the operands, fill the register file
CACHE_LINE = 64
UNROLL = 4
STRIP, WIDE_STRIP = UNROLL, 32  # depths: the first gives the shortest addresses


def emit_weights(builder: Any, pointer: Any, element: Any) -> list[Any]:
    """One depth of a panel, as two vectors: of pairs if it holds pairs, else of float32."""
    if element == BFLOAT16:
        # Word c holds column c in its low half and column c + LANES in its high half.
        words = builder.load(emit_address(builder, pointer, I64(0), INTS), align=2)
        low = builder.shl(words, INTS([16] * LANES))
        high = builder.and_(words, INTS([-(2**16)] * LANES))
        return [builder.bitcast(half, FLOATS) for half in (low, high)]
    kind = {FLOAT16: ir.VectorType(ir.HalfType(), LANES), types.int32: INTS}.get(element, FLOATS)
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


def each_height(builder: Any, rows: Any, most: int = TILE_ROWS) -> Iterator[int]:
    """A branch for each, since the sums must be named registers."""
    for height in range(1, most + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            yield height


def _emit_depth(
    builder: Any, sums: list[Any], x: Any, strip: int, source: Any, element: Any, ahead: Any
) -> None:
    for line in range(0, PANEL * element.bitwidth // 8, CACHE_LINE):
        emit_prefetch(builder, source, builder.add(ahead, I64(line)))
    weights = emit_weights(builder, source, element)
    for cell, total in enumerate(sums):
        if AVX512 and strip == STRIP and cell % 4 == 1:
            # Every other row is read twice, which lets each multiply-add do its own broadcast.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        factor = emit_splat(builder, builder.load(builder.gep(x, [I64(cell // 2 * strip)])))
        builder.store(emit_fma(builder, factor, weights[cell % 2], builder.load(total)), total)


def _emit_tile(builder: Any, rows: int, strip: int, element: Any, args: Any) -> None:
    x, strip_stride, panel, panel_stride, depth, out, out_stride, resume, ahead = args
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2 * rows)]

    def place(cell: int) -> Any:
        offset = builder.add(builder.mul(out_stride, I64(cell // 2)), I64(cell % 2 * LANES))
        return emit_address(builder, out, offset)

    def add(index: Any, within: Any) -> None:
        inputs = builder.gep(x, [builder.add(builder.mul(index, strip_stride), within)])
        at = builder.add(builder.mul(index, I64(strip)), within)
        source = builder.gep(panel, [builder.mul(at, panel_stride)])
        _emit_depth(builder, sums, inputs, strip, source, element, ahead)

    with builder.if_then(resume):
        for cell, total in enumerate(sums):
            builder.store(builder.load(place(cell), align=4), total)
    whole = builder.udiv(depth, I64(strip))
    with rolled_loop(builder, whole) as index, rolled_loop(builder, I64(strip // UNROLL)) as run:
        for offset in range(UNROLL):
            add(index, builder.add(builder.mul(run, I64(UNROLL)), I64(offset)))
    with rolled_loop(builder, builder.urem(depth, I64(strip))) as within:
        add(whole, within)
    for cell, total in enumerate(sums):
        builder.store(builder.load(total), place(cell), align=4)


def _multiplier(strip: int) -> Any:
    def define(_: Any, rows: Any, operands: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            values = cgutils.unpack_tuple(builder, args[1])
            for height in each_height(builder, args[0]):
                _emit_tile(builder, height, strip, operands[2].dtype, values)

        return types.void(types.int64, operands), emit

    return intrinsic(define)


_short, _wide = _multiplier(STRIP), _multiplier(WIDE_STRIP)


@apart
def multiply(
    rows: int,
    x: Pointer,
    strip_stride: int,
    panel: Pointer,
    panel_stride: int,
    depth: int,
    out: Pointer,
    out_stride: int,
    resume: bool,
    ahead: int,
) -> None:
    """out[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL], continuing out's sums if `resume`.

    x has wide strips. Memory `ahead` bytes past each part of the panel is prefetched meanwhile.
    """
    _wide(rows, (x, strip_stride, panel, panel_stride, depth, out, out_stride, resume, ahead))


@apart
def multiply_weights(
    kind: int, rows: int, x: Pointer, panel: int, depth: int, out: Pointer, ahead: int
) -> None:
    """As `multiply`, for a whole panel of weights, and short strips that hold only these rows."""
    if kind == records.BF16:
        _short(rows, (x, rows * STRIP, bfloat16s(panel), PANEL, depth, out, PANEL, False, ahead))
    elif kind == records.F16:
        _short(rows, (x, rows * STRIP, float16s(panel), PANEL, depth, out, PANEL, False, ahead))
    else:
        _short(rows, (x, rows * STRIP, floats(panel), PANEL, depth, out, PANEL, False, ahead))


@intrinsic
def store_strips(_: Any, pointer: Any, stride: Any, vector: Any) -> Any:
    """A row's next LANES depths, into short strips."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        for index, start in enumerate(range(0, LANES, STRIP)):
            lanes = ir.VectorType(I32, STRIP)(list(range(start, start + STRIP)))
            part = builder.shuffle_vector(args[2], args[2], lanes)
            place = emit_address(builder, args[0], builder.mul(args[1], I64(index)), part.type)
            builder.store(part, place, align=4)

    return types.void(pointer, types.int64, VECTOR), emit


@kernel
def wide_offset(depth: int, strip_stride: int) -> int:
    return depth // WIDE_STRIP * strip_stride + depth % WIDE_STRIP
