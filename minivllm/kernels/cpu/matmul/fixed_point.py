"""Matmul in 16-bit fixed point (`arithmetic = "int16"`), twice as fast as float32 with VNNI.

Depth is cut into groups. Within a group a product is an exact 32-bit integer sum, which cannot
overflow: both sides are scaled so that their lengths multiply to less than 2**31. A row of
activations has a scale for each group; a column of weights has one, a power of two, so that
all but the smallest bf16 weights keep every bit.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from minivllm.kernels.cpu.matmul import tile
from minivllm.kernels.cpu.matmul.tile import PANEL
from minivllm.kernels.cpu.simd import machine, vector
from minivllm.kernels.cpu.simd.linking import linked_kernel
from minivllm.kernels.cpu.simd.machine import I32, I64, Pointer, advance, int32s, kernel
from minivllm.kernels.cpu.simd.vector import FLOATS, INTS, LANES, emit_address, load, splat

# Without VNNI a pair takes two instructions. AVX2 has spare ports for that; AVX-512 has none.
FASTER = vector.VNNI or ("+avx2" in vector.FEATURES and not vector.AVX512)
GROUP = 192
GROUP_WORDS = 1 + GROUP // 2  # a row holds, for each group, its scale and then its pairs
LARGEST = 32_750  # a value, and the length of a group of weights; with room for rounding
LONGEST_INPUT = 65_500


def row_words(width: int) -> int:
    return -(-width // GROUP) * GROUP_WORDS


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round [outputs, inputs] to int16, padded to whole pairs. Also return each output's scale."""
    rounded = torch.zeros(len(weight), weight.shape[1] + weight.shape[1] % 2, dtype=torch.int16)
    scales = torch.empty(len(weight))
    for rows in (slice(at, at + 512) for at in range(0, len(weight), 512)):  # stay in the cache
        part = weight[rows].float()
        longest = torch.stack([group.norm(dim=1) for group in part.split(GROUP, dim=1)]).amax(0)
        scales[rows] = (longest.clamp(min=1e-20) / LARGEST).log2().ceil().exp2()
        rounded[rows, : part.shape[1]] = (part / scales[rows, None]).round()
    return rounded, scales


@kernel
def round_row(row: Pointer, length: int, out: Pointer) -> None:
    for start in range(0, length, GROUP):
        x = advance(row, start)
        width = min(GROUP, length - start)
        squares = largest = splat(0)
        for at in range(0, width, LANES):
            value = vector.first_lanes(load(x, at), width - at, 0)
            squares = vector.fma(value, value, squares)
            largest = vector.maximum(value * value, largest)
        by_length = vector.lane_sum(squares) * np.float32(1 / LONGEST_INPUT**2)
        by_value = vector.lane_max(largest) * np.float32(1 / LARGEST**2)
        nan = by_length * np.float32(0)  # integers have no NaN, so the scale must carry one
        out[0] = np.sqrt(max(by_length, by_value, np.float32(1e-36))) + nan
        inverse = splat(1) / splat(out[0])
        for at in range(0, width, LANES):
            value = vector.first_lanes(load(x, at), width - at, 0)
            vector.store_int16(out, 1 + at // 2, value, inverse)
        out = advance(out, GROUP_WORDS)


def _emit_group(builder: Any, rows: int, panels: int, args: Any) -> None:
    """Several rows times one panel, or one row times several. `stride` lies between those."""
    x, stride, panel, pairs, out, resume, ahead, *near_end = args
    inputs = [builder.gep(x, [builder.mul(stride, I64(row))]) for row in range(rows)]
    starts = [builder.gep(panel, [builder.mul(stride, I64(each))]) for each in range(panels)]
    sums = [cgutils.alloca_once_value(builder, INTS(None)) for _ in range(2 * rows * panels)]

    def factor(cell: int, index: Any, kind: Any) -> Any:
        pointer = emit_address(builder, inputs[cell // 2 % rows], index, kind)
        return vector.emit_splat(builder, builder.load(pointer))

    with tile.rolled_loop(builder, pairs) as index:
        weights = []
        if near_end:
            ahead = builder.select(builder.icmp_signed("<", index, near_end[0]), ahead, near_end[1])
        for start in starts:
            source = builder.gep(start, [builder.mul(index, I64(PANEL))])
            tile.prefetch_lines(builder, source, 4 * PANEL, ahead)
            if near_end:  # a busy core drops some prefetches, so a GEMV asks twice
                tile.prefetch_lines(builder, source, 4 * PANEL, builder.add(ahead, I64(32)))
            weights += tile.emit_weights(builder, source, types.int32)
        for cell, total in enumerate(sums):
            operands = factor(cell, index, I32), weights[cell % len(weights)], builder.load(total)
            builder.store(vector.emit_pair_fma(builder, *operands), total)

    for cell, total in enumerate(sums):
        address = emit_address(builder, out, I64(cell * LANES))
        before = builder.select(resume, builder.load(address, align=4), FLOATS(None))
        product = builder.sitofp(builder.load(total), FLOATS)
        scale = factor(cell, I64(-1), ir.FloatType())
        builder.store(vector.emit_fma(builder, product, scale, before), address, align=4)


@machine.primitive(types.void, types.int64, machine.AS_GIVEN)
def _multiply(builder: Any, rows: Any, operands: Any) -> None:
    for height in tile.each_height(builder, rows):
        _emit_group(builder, height, 1, cgutils.unpack_tuple(builder, operands))


@machine.primitive(types.void, types.int64, machine.AS_GIVEN)
def _gemv(builder: Any, panels: Any, operands: Any) -> None:
    for count in tile.each_height(builder, panels, tile.STREAMS):
        _emit_group(builder, 1, count, cgutils.unpack_tuple(builder, operands))


@linked_kernel
def multiply_fixed_point(
    rows: int, x: Pointer, x_stride: int, panel: int, pairs: int, out: Pointer, ahead: int
) -> None:
    """Like `tile.multiply_weights`, for rows from `round_row` and a whole panel."""
    for start in range(0, pairs, GROUP // 2):
        group = advance(x, start // (GROUP // 2) * GROUP_WORDS + 1)
        weights = advance(int32s(panel), start * PANEL)
        count = min(GROUP // 2, pairs - start)
        _multiply(rows, (group, x_stride, weights, count, out, start > 0, ahead))


@linked_kernel
def gemv_fixed_point(panels: int, x: Pointer, first: int, pairs: int, out: Pointer) -> None:
    """Like `tile.gemv`, for a row from `round_row`."""
    for start in range(0, pairs, GROUP // 2):
        group = advance(x, start // (GROUP // 2) * GROUP_WORDS + 1)
        weights = advance(int32s(first), start * PANEL)
        count = min(GROUP // 2, pairs - start)
        # Near its end, each stream reads ahead into the panel that it will have next.
        near_end = pairs - start - tile.STREAM_AHEAD // (4 * PANEL)
        aheads = (tile.STREAM_AHEAD, near_end, tile.STREAM_AHEAD + 4 * (panels - 1) * pairs * PANEL)
        _gemv(panels, (group, pairs * PANEL, weights, count, out, start > 0, *aheads))
