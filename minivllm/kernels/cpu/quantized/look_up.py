"""Emit code that dequantizes one column of a panel: a token's row of an embedding."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from minivllm.kernels.cpu.matmul.tile import rolled_loop
from minivllm.kernels.cpu.quantized.layout import QUADS, Layout
from minivllm.kernels.cpu.quantized.unpack import Block
from minivllm.kernels.cpu.simd.machine import I8, I32, I64
from minivllm.kernels.cpu.simd.vector import INTS, LANES, emit_address
from minivllm.kernels.quantized import GROUP

FOUR_BYTES, FOUR_INTS, FOUR_FLOATS = (ir.VectorType(kind, 4) for kind in (I8, I32, ir.FloatType()))


def emit_look_up(
    builder: Any, layout: Layout, panel: Any, column: Any, blocks: Any, out: Any
) -> None:
    with rolled_loop(builder, blocks) as index, rolled_loop(builder, I64(layout.groups)) as group:
        start = builder.gep(panel, [builder.mul(index, I64(layout.block_bytes))])
        first = builder.add(builder.mul(index, I64(layout.block)), builder.mul(group, I64(GROUP)))
        for quad in range(QUADS):
            weights = _quad(Block(builder, layout, start), group, quad, column)
            place = emit_address(builder, out, builder.add(first, I64(4 * quad)), FOUR_FLOATS)
            builder.store(weights, place, align=4)


def _quad(block: Block, group: Any, quad: int, column: Any) -> Any:
    builder, layout = block.builder, block.layout

    def pick(vector: Callable[[int], Any]) -> Any:
        chosen = builder.select(builder.icmp_signed("<", column, I64(LANES)), vector(0), vector(1))
        return builder.extract_element(chosen, builder.urem(column, I64(LANES)))

    def four(scalar: Any) -> Any:
        one = builder.insert_element(FOUR_FLOATS(None), scalar, I32(0))
        return builder.shuffle_vector(one, one, FOUR_INTS(None))

    word = pick(lambda half: builder.bitcast(block.values(group, quad, half), INTS))
    values = builder.zext(builder.bitcast(word, FOUR_BYTES), FOUR_INTS)
    levels = builder.sitofp(builder.sub(values, FOUR_INTS(layout.zero)), FOUR_FLOATS)
    scale = pick(block.scales)
    if layout.sub_scales:
        sub_scale = pick(lambda half: block.sub_scales(group, 2 * quad // QUADS, half))
        scale = builder.fmul(scale, builder.sitofp(sub_scale, ir.FloatType()))
    weights = builder.fmul(levels, four(scale))
    if layout.mins or layout.sub_mins:
        weights = builder.fsub(weights, four(pick(lambda half: block.mins(group, half))))
    return weights
