"""Matmul with 8-bit and 4-bit weights. As in llama.cpp, activations are quantized to 8 bits too.

Depth is cut into groups, and a group into *quads*: four successive depths in one 32-bit word.
For each group, a panel has its columns' scales, laid out as one depth of bf16 weights, and then its
quads: two vectors each at 8 bits, and at 4 bits one, whose high nibbles are the second half's.
For each group, a row of activations has a scale, a term that cancels the weights' zero point, and
its quads. A group's product is an exact integer on every instruction set, and is scaled and added
in order of depth, so an output's bits are the same in a tile of any height.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from minivllm.kernels.cpu.matmul.tile import (
    PANEL,
    TILE_ROWS,
    each_height,
    emit_weights,
    prefetch_lines,
    rolled_loop,
    widen,
)
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.linking import linked_kernel
from minivllm.kernels.cpu.simd.machine import (
    AS_GIVEN,
    BFLOAT16,
    I8,
    I32,
    I64,
    Pointer,
    advance,
    bfloat16s,
    call,
    floats,
    int32s,
    kernel,
    primitive,
)
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.vector import (
    AVX512,
    FEATURES,
    FLOATS,
    INTS,
    LANES,
    ROUNDER,
    VNNI,
    emit_address,
    emit_fma,
    emit_pair_fma,
    emit_splat,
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
QUANTIZED_ROWS = TILE_ROWS // 2  # each output needs an integer sum and a float one
BYTES, PAIRS = ir.VectorType(I8, 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
X86 = ("+avx512bw" if AVX512 else "+avx2") in FEATURES


def row_words(width: int) -> int:
    return -(-width // GROUP) * ROW_GROUP_WORDS


@kernel
def group_words(kind: int) -> int:
    return GROUP_WORDS[0] if kind == records.INT8 else GROUP_WORDS[1]


@kernel
def quantize_row(op: Op, row: int, scratch: Pointer) -> None:
    """Quantize a row of activations. `op.scales` has the matrix's gains, if it was smoothed."""
    x = advance(floats(op.x), row * op.x_stride)
    width = op.x_width
    out = op.out + 4 * row * op.out_stride
    zero = 128 if op.format == records.INT8 else 8
    if op.scales:
        _smooth_and_rotate(x, floats(op.scales), width, scratch)
        x = scratch
        width = -(-width // GROUP) * GROUP
    for group in range(-(-width // GROUP)):
        at = group * GROUP
        _quantize_group(advance(x, at), width - at, zero, out + 4 * group * ROW_GROUP_WORDS)


@kernel
def _smooth_and_rotate(x: Pointer, gains: Pointer, width: int, out: Pointer) -> None:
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
def _quantize_group(x: Pointer, width: int, zero: int, out: int) -> None:
    largest = splat(1e-30)
    total = splat(0)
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
    """Dequantize one weight of an 8-bit matrix. Embeddings never have fewer bits."""
    group = op.weight + 4 * (output // PANEL * op.depth + depth // GROUP) * GROUP_WORDS[0]
    column = output % PANEL
    low, high = widen(bfloat16s(group))
    quad = int32s(group)[LANES + depth % GROUP // 4 * PANEL + column]
    code = quad >> depth % 4 * 8 & 255
    return np.float32(code - 128) * lane(low if column < LANES else high, column % LANES)


def _pair_sums(builder: Any, unsigned: Any, signed: Any) -> Any:
    """Multiply bytes and add the products in pairs. No sum may pass 16 bits."""
    if X86:
        name = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
        return call(builder, name, PAIRS, unsigned, signed)
    wide = ir.VectorType(PAIRS.element, BYTES.count)
    products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    picks = (list(range(first, BYTES.count, 2)) for first in (0, 1))
    order = ir.VectorType(I32, PAIRS.count)
    return builder.add(*(builder.shuffle_vector(products, products, order(p)) for p in picks))


def _with_sign(builder: Any, x: Any, sign: Any) -> Any:
    if X86 and not AVX512:
        return call(builder, "llvm.x86.avx2.psign.b", BYTES, x, sign)
    return builder.select(builder.icmp_signed("<", sign, BYTES(None)), builder.neg(x), x)


def _add_quads(builder: Any, bits: int, total: Any, codes: Any, x: Any) -> Any:
    if VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, total, codes, x)
    if bits == 4:  # a whole group's sums fit in 16 bits
        return builder.add(total, _pair_sums(builder, codes, x))
    # Unsigned 8-bit codes would overflow a pair, so the weights give their signs to x.
    weights = builder.xor(codes, BYTES(-128))
    pairs = _pair_sums(
        builder, _with_sign(builder, weights, weights), _with_sign(builder, x, weights)
    )
    return emit_pair_fma(builder, pairs, PAIRS(1), total)


def _codes(builder: Any, bits: int, group: Any, quad: Any) -> list[Any]:
    """Load one quad's codes, as a vector of bytes for each half of the panel."""
    first = builder.gep(group, [builder.mul(quad, I64(LANES * bits // 4))])
    low = builder.load(emit_address(builder, first, I64(LANES), INTS), align=4)
    if bits == 8:
        halves = [low, builder.load(emit_address(builder, first, I64(2 * LANES), INTS), align=4)]
    else:
        nibbles = (low, builder.lshr(low, INTS(4)))
        halves = [builder.and_(each, INTS(0x0F0F0F0F)) for each in nibbles]
    return [builder.bitcast(half, BYTES) for half in halves]


def _group_products(builder: Any, bits: int, group: Any, inputs: list[Any]) -> list[Any]:
    """Return one group's integer products, a vector for each half of each row."""
    offsets = [offset for row in inputs for offset in [_word(builder, row, 1)] * 2]
    short = bits == 4 and not VNNI
    starts = offsets if VNNI else [(PAIRS if short else INTS)(None)] * len(offsets)
    totals = [cgutils.alloca_once_value(builder, start) for start in starts]

    def add_quad(quad: Any) -> None:
        halves = _codes(builder, bits, group, quad)
        for cell, total in enumerate(totals):
            x = builder.bitcast(_word(builder, builder.gep(inputs[cell // 2], [quad]), 2), BYTES)
            added = _add_quads(builder, bits, builder.load(total), halves[cell % 2], x)
            builder.store(added, total)

    if VNNI:
        for quad in range(QUADS):
            add_quad(I64(quad))
    else:  # unrolled, the additions would be reordered, and spill
        with rolled_loop(builder, I64(QUADS)) as index:
            add_quad(index)
    sums = list(map(builder.load, totals))
    if not short:
        return sums
    return [emit_pair_fma(builder, s, PAIRS(1), o) for s, o in zip(sums, offsets, strict=True)]


def _word(builder: Any, row: Any, index: int, kind: Any = I32) -> Any:
    return emit_splat(builder, builder.load(emit_address(builder, row, I64(index), kind)))


def _emit_tile(builder: Any, bits: int, rows: int, args: Any) -> None:
    x, x_stride, panel, groups, out, ahead = args
    words = GROUP_WORDS[bits == 4]
    starts = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(rows)]
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2 * rows)]
    with rolled_loop(builder, groups) as index:
        group = builder.gep(panel, [builder.mul(index, I64(words))])
        inputs = [builder.gep(row, [builder.mul(index, I64(ROW_GROUP_WORDS))]) for row in starts]
        prefetch_lines(builder, group, 4 * words, ahead)
        products = _group_products(builder, bits, group, inputs)
        scales = emit_weights(builder, group, BFLOAT16)
        for cell, total in enumerate(sums):
            row, half = divmod(cell, 2)
            scale = builder.fmul(_word(builder, inputs[row], 0, ir.FloatType()), scales[half])
            product = builder.sitofp(products[cell], FLOATS)
            builder.store(emit_fma(builder, product, scale, builder.load(total)), total)
    for cell, total in enumerate(sums):
        builder.store(builder.load(total), emit_address(builder, out, I64(cell * LANES)), align=4)


@primitive(types.void, types.int64, types.int64, AS_GIVEN)
def _multiply(builder: Any, kind: Any, rows: Any, operands: Any) -> None:
    values = cgutils.unpack_tuple(builder, operands)
    for each, bits in ((records.INT8, 8), (records.INT4, 4)):
        with builder.if_then(builder.icmp_signed("==", kind, I64(each))):
            for height in each_height(builder, rows, QUANTIZED_ROWS):
                _emit_tile(builder, bits, height, values)


@linked_kernel
def multiply_quantized(
    kind: int,
    rows: int,
    x: Pointer,
    x_stride: int,
    panel: int,
    groups: int,
    out: Pointer,
    ahead: int,
) -> None:
    """Like `tile.multiply`, for up to TILE_ROWS rows from `quantize_row` and a whole panel."""
    height = rows if rows <= QUANTIZED_ROWS else (rows + 1) // 2
    for row in range(0, rows, height):
        inputs = advance(x, row * x_stride)
        operands = (inputs, x_stride, int32s(panel), groups, advance(out, row * PANEL), ahead)
        _multiply(kind, min(height, rows - row), operands)
