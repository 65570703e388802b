"""Operands in 16-bit fixed point, which CPUs with VNNI multiply twice as fast as float32.

Depth is cut into groups. Within a group a product is an exact 32-bit integer sum, which cannot
overflow: both sides are scaled so that their lengths multiply to less than 2**31. A row of
activations has a scale for each group; a column of weights has one, a power of two, so that
all but the smallest bf16 weights keep every bit.
"""

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.cpu.simd.machine import advance, floats, kernel
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.vector import (
    LANES,
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store_int16,
)

GROUP = 192
GROUP_WORDS = 1 + GROUP // 2  # a row holds, for each group, its scale and then its pairs
LARGEST = 32_750  # a value, and the length of a group of weights; with room for rounding
LONGEST_INPUT = 65_500


def row_words(width: int) -> int:
    return -(-width // GROUP) * GROUP_WORDS


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] as int16, padded to whole pairs, and each output's scale."""
    rounded = torch.zeros(len(weight), weight.shape[1] + weight.shape[1] % 2, dtype=torch.int16)
    scales = torch.empty(len(weight))
    for rows in (slice(at, at + 512) for at in range(0, len(weight), 512)):  # stay in the cache
        part = weight[rows].float()
        longest = torch.stack([group.norm(dim=1) for group in part.split(GROUP, dim=1)]).amax(0)
        scales[rows] = (longest.clamp(min=1e-20) / LARGEST).log2().ceil().exp2()
        rounded[rows, : part.shape[1]] = (part / scales[rows, None]).round()
    return rounded, scales


@kernel
def round_row(op: Op, row: int) -> None:
    out = advance(floats(op.out), row * op.out_stride)
    for start in range(0, op.x_width, GROUP):
        x, width = advance(floats(op.x), row * op.x_stride + start), min(GROUP, op.x_width - start)
        squares = largest = splat(0)
        for at in range(0, width, LANES):
            value = first_lanes(load(x, at), width - at, 0)
            squares, largest = fma(value, value, squares), maximum(value * value, largest)
        by_length = lane_sum(squares) * np.float32(1 / LONGEST_INPUT**2)
        by_value = lane_max(largest) * np.float32(1 / LARGEST**2)
        out[0] = np.sqrt(max(by_length, by_value, np.float32(1e-36)))
        inverse = splat(1) / splat(out[0])
        for at in range(0, width, LANES):
            store_int16(out, 1 + at // 2, first_lanes(load(x, at), width - at, 0), inverse)
        out = advance(out, GROUP_WORDS)
