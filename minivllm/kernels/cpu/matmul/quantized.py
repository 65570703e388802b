"""How the operands of products with 8-bit and 4-bit weights lie in memory.

Depth is cut into groups, and a group into *quads*: four successive depths in one 32-bit word.
For each group, a panel has its columns' scales, laid out as one depth of bf16 weights, and then its
quads: two vectors each at 8 bits, and at 4 bits one, whose high nibbles are the second half's.
A row of activations is rounded to 8 bits. For each group it has a scale, what the weights' zero
adds to the product, negated, and its quads.
"""

import numpy as np

from minivllm.kernels.cpu.matmul.tile import PANEL, widen
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.machine import Pointer, advance, bfloat16s, floats, int32s, kernel
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.vector import (
    LANES,
    ROUNDER,
    first_lanes,
    fma,
    hadamard,
    lane,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_int8,
)
from minivllm.kernels.quantized import GROUP

QUADS = GROUP // 4
GROUP_WORDS = (LANES + QUADS * PANEL, LANES + QUADS * LANES)  # of a panel, at 8 and at 4 bits
ROW_GROUP_WORDS = 2 + QUADS


def row_words(width: int) -> int:
    return -(-width // GROUP) * ROW_GROUP_WORDS


@kernel
def group_words(kind: int) -> int:
    return GROUP_WORDS[0] if kind == records.INT8 else GROUP_WORDS[1]


@kernel
def quantize_row(op: Op, row: int, scratch: Pointer) -> None:
    """`op.scales` has the matrix's gains, if its inputs are evened out."""
    x, width = advance(floats(op.x), row * op.x_stride), op.x_width
    out, zero = op.out + 4 * row * op.out_stride, 128 if op.format == records.INT8 else 8
    if op.scales:
        _even_out(x, floats(op.scales), width, scratch)
        x, width = scratch, -(-width // GROUP) * GROUP
    for group in range(-(-width // GROUP)):
        at = group * GROUP
        _round_group(advance(x, at), width - at, zero, out + 4 * group * ROW_GROUP_WORDS)


@kernel
def _even_out(x: Pointer, gains: Pointer, width: int, out: Pointer) -> None:
    padded = -(-width // GROUP) * GROUP
    for at in range(0, padded, LANES):
        store(out, at, hadamard(first_lanes(load(x, at), width - at, 0) * load(gains, at)))
    span = LANES
    while span < GROUP:
        for start in range(0, padded, 2 * span):
            for at in range(start, start + span, LANES):
                first, second = load(out, at), load(out, at + span)
                store(out, at, first + second)
                store(out, at + span, first - second)
        span *= 2


@kernel
def _round_group(x: Pointer, width: int, zero: int, out: int) -> None:
    largest, total = splat(1e-30), splat(0)
    for at in range(0, GROUP, LANES):
        value = first_lanes(load(x, at), width - at, 0)
        largest = maximum(maximum(value, splat(0) - value), largest)
    floats(out)[0] = scale = lane_max(largest) * np.float32(1 / 127)
    inverse = splat(np.float32(1) / scale)
    for at in range(0, GROUP, LANES):
        value = first_lanes(load(x, at), width - at, 0)
        store_int8(floats(out), 2 + at // 4, value, inverse)
        total = total + (fma(value, inverse, splat(ROUNDER)) - splat(ROUNDER))
    int32s(out)[1] = -zero * np.int32(lane_sum(total))


@kernel
def quantized_weight(op: Op, output: int, depth: int) -> np.float32:
    """Of an 8-bit matrix: embeddings are never narrower."""
    group = op.weight + 4 * (output // PANEL * op.depth + depth // GROUP) * GROUP_WORDS[0]
    column, (low, high) = output % PANEL, widen(bfloat16s(group))
    quad = int32s(group)[LANES + depth % GROUP // 4 * PANEL + column]
    code = quad >> depth % 4 * 8 & 255
    return np.float32(code - 128) * lane(low if column < LANES else high, column % LANES)
