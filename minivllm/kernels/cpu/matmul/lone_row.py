"""The inner loop of a product with one row, which only waits for memory.

A core reads several distant places faster than one, so this takes a few panels at once. Each sum is
the same chain as in `tile`.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from minivllm.kernels.cpu.matmul.tile import (
    CACHE_LINE,
    PANEL,
    each_height,
    emit_weights,
    rolled_loop,
)
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.linking import apart
from minivllm.kernels.cpu.simd.machine import (
    I64,
    Pointer,
    bfloat16s,
    emit_prefetch,
    float16s,
    floats,
    intrinsic,
)
from minivllm.kernels.cpu.simd.vector import FLOATS, LANES, emit_address, emit_fma, emit_splat

STREAMS = 3
STREAM_AHEAD = 1024  # bytes


def _emit_panels(builder: Any, count: int, element: Any, args: Any) -> None:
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
            for line in range(0, size, CACHE_LINE):
                emit_prefetch(builder, source, builder.add(ahead, I64(line)))
            for half, weights in enumerate(emit_weights(builder, source, element)):
                total = sums[2 * number + half]
                builder.store(emit_fma(builder, factor, weights, builder.load(total)), total)
    for cell, total in enumerate(sums):
        builder.store(builder.load(total), emit_address(builder, out, I64(cell * LANES)), align=4)


@intrinsic
def _multiply(_: Any, panels: Any, operands: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        for count in each_height(builder, args[0], STREAMS):
            _emit_panels(builder, count, operands[1].dtype, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, operands), emit


@apart
def multiply_lone(kind: int, panels: int, x: Pointer, first: int, depth: int, out: Pointer) -> None:
    """out[panels, PANEL], for up to STREAMS successive panels of floats."""
    if kind == records.BF16:
        _multiply(panels, (x, bfloat16s(first), depth, out))
    elif kind == records.F16:
        _multiply(panels, (x, float16s(first), depth, out))
    else:
        _multiply(panels, (x, floats(first), depth, out))
