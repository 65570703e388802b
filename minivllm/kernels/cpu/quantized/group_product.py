"""Emit the integer products of one group of quantized weights with a few rows of activations."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from minivllm.kernels.cpu.matmul.tile import reread
from minivllm.kernels.cpu.quantized.layout import QUADS, SHORT_SUMS, X_OFFSETS, X_QUADS
from minivllm.kernels.cpu.quantized.unpack import BYTES, Block
from minivllm.kernels.cpu.simd.machine import I32, I64, call
from minivllm.kernels.cpu.simd.vector import (
    AVX512,
    FLOATS,
    INTS,
    LANES,
    SHORTS,
    VNNI,
    emit_address,
    emit_fma,
    emit_splat,
)

PAIRS = ir.VectorType(SHORTS.element, 2 * LANES)
MADDUBS = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
MADDWD = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"

Cell = tuple[int, int]  # a row, and a half of the panel
Sums = dict[Cell, Any]


def x_word(builder: Any, row: Any, word: int, kind: Any = FLOATS) -> Any:
    """One word of a row's group, in every lane."""
    element = ir.FloatType() if kind is FLOATS else I32
    value = builder.load(emit_address(builder, row, I64(word), element), align=4)
    return builder.bitcast(emit_splat(builder, value), kind)


def group_products(block: Block, group: Any, x: list[Any]) -> Sums:
    """For each cell, the sum of (value - zero) * sub-scale * x. A float32 holds it exactly."""
    builder = block.builder
    if not SHORT_SUMS:
        return _in_32_bits(block, group, x)
    totals: Sums = {}
    for run, quads in _runs(block):
        sums = (_signed_run if block.layout.wide else _short_run)(block, group, x, run, quads)
        totals = {cell: builder.add(totals[cell], s) if run else s for cell, s in sums.items()}
    return {cell: builder.sitofp(total, FLOATS) for cell, total in totals.items()}


def _runs(block: Block) -> Iterator[tuple[int, range]]:
    length = QUADS // block.layout.runs
    return enumerate(range(first, first + length) for first in range(0, QUADS, length))


def _in_32_bits(block: Block, group: Any, x: list[Any]) -> Sums:
    builder, layout = block.builder, block.layout
    totals: Sums = {}
    for run, quads in _runs(block):
        offsets = [x_word(builder, row, X_OFFSETS + run, INTS) for row in x]
        sums = {(row, half): offsets[row] for row in range(len(x)) for half in range(2)}
        for quad in quads:
            values = [block.values(group, quad, half) for half in range(2)]
            for row, half in sums:
                inputs = x_word(builder, x[row], X_QUADS + quad, BYTES)
                sums[row, half] = _dot(builder, sums[row, half], values[half], inputs)
        for (row, half), total in sums.items():
            total = builder.sitofp(total, FLOATS)
            factor = FLOATS(1.0)
            if layout.sub_scales:
                factor = builder.sitofp(block.sub_scales(group, run, half), FLOATS)
            totals[row, half] = emit_fma(
                builder, total, factor, totals.get((row, half), FLOATS(-0.0))
            )
    return totals


def _dot(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each lane the products of its four bytes."""
    if VNNI:
        return call(
            builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, total, unsigned, signed
        )
    wide = ir.VectorType(I32, BYTES.count)
    products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    for first in range(4):
        picks = INTS(list(range(first, BYTES.count, 4)))
        total = builder.add(total, builder.shuffle_vector(products, products, picks))
    return total


def _short_run(block: Block, group: Any, x: list[Any], run: int, quads: range) -> Sums:
    """Sum in 16 bits. A sum may wrap on its way, but with the zero's offset it ends in range."""
    builder = block.builder
    sums: Sums = {}
    for quad in quads:
        values = [block.values(group, quad, half) for half in range(2)]
        for row, words in enumerate(x):
            if block.layout.zero and quad == quads[0]:
                sums[row, 0] = sums[row, 1] = x_word(builder, words, X_OFFSETS + run, PAIRS)
            inputs = x_word(builder, words, X_QUADS + quad, BYTES)
            for half in range(2):
                _add(
                    builder, sums, (row, half), call(builder, MADDUBS, PAIRS, values[half], inputs)
                )
    factors = [_sub_scale_pairs(block, group, run, half) for half in range(2)]
    return {cell: call(builder, MADDWD, INTS, s, factors[cell[1]]) for cell, s in sums.items()}


def _signed_run(block: Block, group: Any, x: list[Any], run: int, quads: range) -> Sums:
    """Unsigned values of 8 bits would overflow a pair, so the weights give their signs to x."""
    builder = block.builder
    sums: Sums = {}
    for half in range(2):
        factor = _sub_scale_pairs(block, group, run, half)
        for quad in quads:
            weights = builder.xor(block.values(group, quad, half), BYTES(-128))
            sizes = _with_sign(builder, weights, weights)
            for row, words in enumerate(x):
                inputs = _with_sign(builder, x_word(builder, words, X_QUADS + quad, BYTES), weights)
                pairs = call(builder, MADDUBS, PAIRS, sizes, inputs)
                _add(builder, sums, (row, half), call(builder, MADDWD, INTS, pairs, factor))
        reread(builder)
    return sums


def _with_sign(builder: Any, x: Any, sign: Any) -> Any:
    if AVX512:
        return builder.select(builder.icmp_signed("<", sign, BYTES(None)), builder.neg(x), x)
    return call(builder, "llvm.x86.avx2.psign.b", BYTES, x, sign)


def _sub_scale_pairs(block: Block, group: Any, run: int, half: int) -> Any:
    """Each column's sub-scale twice, as int16."""
    if not block.layout.sub_scales:
        return PAIRS(1)
    builder = block.builder
    shorts = builder.sext(block.sub_scales(group, run, half), SHORTS)
    twice = ir.VectorType(I32, PAIRS.count)([lane // 2 for lane in range(PAIRS.count)])
    return builder.shuffle_vector(shorts, shorts, twice)


def _add(builder: Any, sums: Sums, cell: Cell, value: Any) -> None:
    """The empty assembly keeps the additions in order. Reordered, they would spill."""
    value = builder.add(sums[cell], value) if cell in sums else value
    kind = ir.FunctionType(value.type, [value.type])
    sums[cell] = builder.asm(kind, "", "=v,0", [value], side_effect=True)
