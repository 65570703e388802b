"""The GEMM and GEMV microkernels for float weights: rows times a panel, with sums in registers.

A *panel* is PANEL output columns of a matrix, stored depth-first (depth is BLAS's K). Each output
is one chain of multiply-adds in order of depth, so its bits are the same in a tile of any height.

Input rows are packed in *strips* of a few depths, in which each row directly follows the last. One
register then addresses them all. The loop is limited by the number and the length of its
instructions whenever another hyper-thread shares the core.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from minivllm.kernels.cpu.simd import machine, records, vector
from minivllm.kernels.cpu.simd.linking import linked_kernel
from minivllm.kernels.cpu.simd.machine import I64, Pointer, bfloat16s, float16s, floats
from minivllm.kernels.cpu.simd.vector import FLOATS, INTS, LANES, emit_address, emit_fma, emit_splat

PANEL = 2 * LANES
TILE_ROWS = 12 if vector.AVX512 else 6  # two sums a row, and the operands, fill the register file
CACHE_LINE = 64
STRIP = UNROLL = 4  # depths; a strip this short gives the shortest addresses
STREAMS = 3  # panels that a GEMV reads at once
STREAM_AHEAD = 1024  # bytes


def emit_weights(builder: Any, pointer: Any, element: Any) -> list[Any]:
    """Load one depth of a panel as two vectors: of int16 pairs if it has those, else of float32."""
    if element == machine.BFLOAT16:
        # Word c holds column c in its low half and column c + LANES in its high half.
        words = builder.load(emit_address(builder, pointer, I64(0), INTS), align=2)
        low = builder.shl(words, INTS(16))
        high = builder.and_(words, INTS(-(2**16)))
        return [builder.bitcast(half, FLOATS) for half in (low, high)]
    kinds = {machine.FLOAT16: ir.VectorType(ir.HalfType(), LANES), types.int32: INTS}
    kind = kinds.get(element, FLOATS)
    pair = [builder.load(emit_address(builder, pointer, I64(i), kind), align=2) for i in (0, LANES)]
    return [builder.fpext(half, FLOATS) for half in pair] if element == machine.FLOAT16 else pair


@machine.intrinsic
def widen(_: Any, pointer: Any) -> Any:
    """Load one depth of a panel of floats as two float32 vectors."""
    result = types.UniTuple(vector.VECTOR, 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.make_tuple(builder, result, emit_weights(builder, args[0], pointer.dtype))

    return result(pointer), emit


@contextlib.contextmanager
def rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Emit a loop that LLVM may not unroll: it would hoist the loads and spill the sums."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, hint)  # LLVM wants a loop's node to name itself
    last_block.terminator.set_metadata("llvm.loop", identity)


def each_height(builder: Any, rows: Any, most: int = TILE_ROWS) -> Iterator[int]:
    """Emit a branch for each height of tile, since the sums must be named registers."""
    for height in range(1, most + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            yield height


def prefetch_lines(builder: Any, source: Any, size: int, ahead: Any) -> None:
    for line in range(0, size, CACHE_LINE):
        machine.emit_prefetch(builder, source, builder.add(ahead, I64(line)))


def unrolled_loop(builder: Any, count: Any, body: Callable[[Any, Any], None]) -> None:
    """Emit `body(run, offset)` for each index below `count`, which is `run * UNROLL + offset`."""
    whole = builder.udiv(count, I64(UNROLL))
    with rolled_loop(builder, whole) as run:
        for offset in range(UNROLL):
            body(run, I64(offset))
    with rolled_loop(builder, builder.urem(count, I64(UNROLL))) as rest:
        body(whole, rest)


def _emit_tile(builder: Any, rows: int, element: Any, args: Any) -> None:
    x, panel, depth, out, ahead = args
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2 * rows)]

    def add(strip: Any, within: Any) -> None:
        inputs = builder.gep(x, [builder.add(builder.mul(strip, I64(rows * STRIP)), within)])
        at = builder.add(builder.mul(strip, I64(STRIP)), within)
        source = builder.gep(panel, [builder.mul(at, I64(PANEL))])
        prefetch_lines(builder, source, PANEL * element.bitwidth // 8, ahead)
        weights = emit_weights(builder, source, element)
        for cell, total in enumerate(sums):
            if vector.AVX512 and cell % 4 == 1:
                # Every other row is read twice, which lets each multiply-add do its own broadcast.
                reread(builder)
            factor = emit_splat(
                builder, builder.load(builder.gep(inputs, [I64(cell // 2 * STRIP)]))
            )
            builder.store(emit_fma(builder, factor, weights[cell % 2], builder.load(total)), total)

    unrolled_loop(builder, depth, add)
    for cell, total in enumerate(sums):
        builder.store(builder.load(total), emit_address(builder, out, I64(cell * LANES)), align=4)


def reread(builder: Any) -> None:
    """Keep LLVM from reusing, and so holding in a register, a value that it loaded before."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


@machine.intrinsic
def _multiply(_: Any, rows: Any, operands: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        for height in each_height(builder, args[0]):
            _emit_tile(builder, height, operands[1].dtype, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, operands), emit


@linked_kernel
def multiply_weights(
    kind: int, rows: int, x: Pointer, panel: int, depth: int, out: Pointer, ahead: int
) -> None:
    """out[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL], where x is in strips.

    Memory `ahead` bytes past each part of the panel is prefetched meanwhile.
    """
    if kind == records.BF16:
        _multiply(rows, (x, bfloat16s(panel), depth, out, ahead))
    elif kind == records.F16:
        _multiply(rows, (x, float16s(panel), depth, out, ahead))
    else:
        _multiply(rows, (x, floats(panel), depth, out, ahead))


@machine.primitive(types.void, machine.AS_GIVEN, types.int64, vector.VECTOR)
def store_strips(builder: Any, pointer: Any, stride: Any, value: Any) -> None:
    """Store a row's next LANES depths into strips."""
    for index, start in enumerate(range(0, LANES, STRIP)):
        lanes = ir.VectorType(machine.I32, STRIP)(list(range(start, start + STRIP)))
        part = builder.shuffle_vector(value, value, lanes)
        address = emit_address(builder, pointer, builder.mul(stride, I64(index)), part.type)
        builder.store(part, address, align=4)


def _emit_gemv(builder: Any, count: int, element: Any, args: Any) -> None:
    x, first, depth, out = args
    size = PANEL * element.bitwidth // 8  # of one depth
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2 * count)]
    panels = [builder.gep(first, [builder.mul(depth, I64(n * PANEL))]) for n in range(count)]
    # Near its end, each stream reads ahead into the panel that it will have next.
    near_end = builder.sub(depth, I64(STREAM_AHEAD // size))
    onward = builder.add(builder.mul(depth, I64((count - 1) * size)), I64(STREAM_AHEAD))
    with rolled_loop(builder, depth) as index:
        ahead = builder.select(builder.icmp_signed("<", index, near_end), I64(STREAM_AHEAD), onward)
        factor = emit_splat(builder, builder.load(builder.gep(x, [index])))
        for number, panel in enumerate(panels):
            source = builder.gep(panel, [builder.mul(index, I64(PANEL))])
            prefetch_lines(builder, source, size, ahead)
            for half, weights in enumerate(emit_weights(builder, source, element)):
                total = sums[2 * number + half]
                builder.store(emit_fma(builder, factor, weights, builder.load(total)), total)
    for cell, total in enumerate(sums):
        builder.store(builder.load(total), emit_address(builder, out, I64(cell * LANES)), align=4)


@machine.intrinsic
def _gemv(_: Any, panels: Any, operands: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        for count in each_height(builder, args[0], STREAMS):
            _emit_gemv(builder, count, operands[1].dtype, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, operands), emit


@linked_kernel
def gemv(kind: int, panels: int, x: Pointer, first: int, depth: int, out: Pointer) -> None:
    """out[panels, PANEL] = one row times up to STREAMS successive panels, summed as in a tile.

    One row only waits for memory, and a core reads several distant places faster than one.
    """
    if kind == records.BF16:
        _gemv(panels, (x, bfloat16s(first), depth, out))
    elif kind == records.F16:
        _gemv(panels, (x, float16s(first), depth, out))
    else:
        _gemv(panels, (x, floats(first), depth, out))
