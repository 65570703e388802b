"""Softmax over one query's scores, which lie in a strip for each block, `stride` apart."""

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.matmul.tile import wide_offset
from minivllm.kernels.cpu.simd.machine import Pointer, kernel
from minivllm.kernels.cpu.simd.vector import (
    LANES,
    exp,
    first_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)


@kernel
def soft_cap(scores: Pointer, stride: int, length: int, cap: float) -> None:
    """cap * tanh(score / cap)"""
    for position in range(0, length, LANES):
        at = wide_offset(position, stride)
        falling = exp(splat(-2) * maximum(load(scores, at) * splat(1 / cap), splat(-20)))
        store(scores, at, splat(cap) * (splat(1) - falling) / (splat(1) + falling))


@kernel
def exponentiate(scores: Pointer, stride: int, start: int, end: int, length: int) -> np.float32:
    """Turn scores into softmax's numerators, zero outside `start` to `end`. Returns their sum."""
    strips = -(-end // BLOCK_SIZE)
    for position in range(start):
        scores[wide_offset(position, stride)] = -np.inf
    for lane in range(0, BLOCK_SIZE, LANES):
        at, left = (strips - 1) * stride + lane, end - (strips - 1) * BLOCK_SIZE - lane
        store(scores, at, first_lanes(load(scores, at), left, -np.inf))
    highest, total = splat(-np.inf), splat(0)
    for strip in range(strips):
        for lane in range(0, BLOCK_SIZE, LANES):
            highest = maximum(load(scores, strip * stride + lane), highest)
    highest = splat(lane_max(highest))
    for strip in range(strips):
        for lane in range(0, BLOCK_SIZE, LANES):
            weights = exp(load(scores, strip * stride + lane) - highest)
            store(scores, strip * stride + lane, weights)
            total = total + weights
    for strip in range(strips, -(-length // BLOCK_SIZE)):
        for lane in range(0, BLOCK_SIZE, LANES):
            store(scores, strip * stride + lane, splat(0))
    return lane_sum(total)
