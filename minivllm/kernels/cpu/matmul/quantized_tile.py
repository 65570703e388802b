"""The inner loop of products with 8-bit and 4-bit weights, whose layout `quantized` describes.

A group's product is an exact integer, on every instruction set. It is scaled and added in order
of depth, so an output's bits are the same in a tile of any height.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from minivllm.kernels.cpu.matmul.quantized import GROUP_WORDS, QUADS, ROW_GROUP_WORDS
from minivllm.kernels.cpu.matmul.tile import (
    CACHE_LINE,
    PANEL,
    TILE_ROWS,
    each_height,
    emit_weights,
    rolled_loop,
)
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.linking import apart
from minivllm.kernels.cpu.simd.machine import (
    BFLOAT16,
    I8,
    I32,
    I64,
    Pointer,
    advance,
    call,
    emit_prefetch,
    int32s,
    intrinsic,
)
from minivllm.kernels.cpu.simd.vector import (
    AVX512,
    FEATURES,
    FLOATS,
    INTS,
    LANES,
    VNNI,
    emit_address,
    emit_fma,
    emit_pair_fma,
    emit_splat,
)

QUANTIZED_ROWS = TILE_ROWS // 2  # each output needs an integer sum and a float one
BYTES, PAIRS = ir.VectorType(I8, 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
X86 = ("+avx512bw" if AVX512 else "+avx2") in FEATURES


def _filled(kind: Any, value: int) -> Any:
    return kind([value] * kind.count)


def _pair_sums(builder: Any, unsigned: Any, signed: Any) -> Any:
    """The products of bytes, added in pairs. No caller's can pass 16 bits."""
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
    weights = builder.xor(codes, _filled(BYTES, -128))
    pairs = _pair_sums(
        builder, _with_sign(builder, weights, weights), _with_sign(builder, x, weights)
    )
    return emit_pair_fma(builder, pairs, _filled(PAIRS, 1), total)


def _codes(builder: Any, bits: int, group: Any, quad: Any) -> list[Any]:
    """For each half of the panel."""
    first = builder.gep(group, [builder.mul(quad, I64(LANES * bits // 4))])
    low = builder.load(emit_address(builder, first, I64(LANES), INTS), align=4)
    if bits == 8:
        halves = [low, builder.load(emit_address(builder, first, I64(2 * LANES), INTS), align=4)]
    else:
        nibbles = (low, builder.lshr(low, _filled(INTS, 4)))
        halves = [builder.and_(each, _filled(INTS, 0x0F0F0F0F)) for each in nibbles]
    return [builder.bitcast(half, BYTES) for half in halves]


def _group_products(builder: Any, bits: int, group: Any, inputs: list[Any]) -> list[Any]:
    """Integers, for each half of each row."""
    offsets = [offset for row in inputs for offset in [_word(builder, row, 1)] * 2]
    short = bits == 4 and not VNNI
    starts = offsets if VNNI else [(PAIRS if short else INTS)(None)] * len(offsets)
    totals = [cgutils.alloca_once_value(builder, start) for start in starts]

    def add_quad(quad: Any) -> None:
        halves = _codes(builder, bits, group, quad)
        for cell, total in enumerate(totals):
            x = builder.bitcast(_word(builder, builder.gep(inputs[cell // 2], [quad]), 2), BYTES)
            builder.store(
                _add_quads(builder, bits, builder.load(total), halves[cell % 2], x), total
            )

    if VNNI:
        for quad in range(QUADS):
            add_quad(I64(quad))
    else:  # unrolled, the additions would be reordered, and spill
        with rolled_loop(builder, I64(QUADS)) as index:
            add_quad(index)
    sums = list(map(builder.load, totals))
    if not short:
        return sums
    ones = _filled(PAIRS, 1)
    return [emit_pair_fma(builder, s, ones, o) for s, o in zip(sums, offsets, strict=True)]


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
        for line in range(0, 4 * words, CACHE_LINE):
            emit_prefetch(builder, group, builder.add(ahead, I64(line)))
        products = _group_products(builder, bits, group, inputs)
        scales = emit_weights(builder, group, BFLOAT16)
        for cell, total in enumerate(sums):
            row, half = divmod(cell, 2)
            scale = builder.fmul(_word(builder, inputs[row], 0, ir.FloatType()), scales[half])
            product = builder.sitofp(products[cell], FLOATS)
            builder.store(emit_fma(builder, product, scale, builder.load(total)), total)
    for cell, total in enumerate(sums):
        builder.store(builder.load(total), emit_address(builder, out, I64(cell * LANES)), align=4)


@intrinsic
def _multiply(_: Any, kind: Any, rows: Any, operands: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[2])
        for kind, bits in ((records.INT8, 8), (records.INT4, 4)):
            with builder.if_then(builder.icmp_signed("==", args[0], I64(kind))):
                for height in each_height(builder, args[1], QUANTIZED_ROWS):
                    _emit_tile(builder, bits, height, values)

    return types.void(types.int64, types.int64, operands), emit


@apart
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
    """As `multiply`, for up to TILE_ROWS rounded rows and a whole panel."""
    height = rows if rows <= QUANTIZED_ROWS else (rows + 1) // 2
    for row in range(0, rows, height):
        operands = (
            advance(x, row * x_stride),
            x_stride,
            int32s(panel),
            groups,
            advance(out, row * PANEL),
            ahead,
        )
        _multiply(kind, min(height, rows - row), operands)
