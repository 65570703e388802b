"""Prepare a row of activations for a quantized matrix. As in llama.cpp, it is rounded to 8 bits."""

import numpy as np

from minivllm.kernels.cpu.quantized.layout import (
    SHORT_SUMS,
    X_OFFSETS,
    X_QUADS,
    X_SCALE,
    X_SUM,
    X_WORDS,
)
from minivllm.kernels.cpu.simd.machine import Pointer, advance, floats, int32s, kernel
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.vector import (
    LANES,
    ROUNDER,
    Vector,
    first_lanes,
    fma,
    hadamard,
    lane,
    lane_max,
    load,
    maximum,
    splat,
    store,
    store_int8,
)
from minivllm.kernels.quantized import GROUP

HALF = GROUP // 2


@kernel
def quantize_row(op: Op, row: int, to: int, scratch: Pointer) -> None:
    """`op.runs` is 0 for FP8, whose inputs stay floats. `op.scales` has the gains, if any."""
    x = advance(floats(op.x), row * op.x_stride)
    out = advance(floats(op.out), to * op.out_stride)
    width = op.x_width
    if op.order:
        for at in range(width):
            scratch[at] = x[int32s(op.order)[at]]
        x = scratch
    if op.scales:
        width = _smooth_and_rotate(x, floats(op.scales), width, scratch)
        x = scratch
    if not op.runs:
        for at in range(op.out_width):
            out[at] = x[at] if at < width else 0
        return
    for group in range(op.out_width // X_WORDS):
        at = min(group * GROUP, width)  # whole groups may be padding
        _quantize_group(op, advance(x, at), width - at, to * op.out_stride + group * X_WORDS)


@kernel
def _smooth_and_rotate(x: Pointer, gains: Pointer, width: int, out: Pointer) -> int:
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
    return padded


@kernel
def _quantize_group(op: Op, x: Pointer, width: int, word: int) -> None:
    out = advance(floats(op.out), word)
    largest = splat(1e-30)
    for at in range(0, min(GROUP, width), LANES):
        value = first_lanes(load(x, at), width - at, 0)
        largest = maximum(maximum(value, splat(0) - value), largest)
    scale = lane_max(largest) * np.float32(1 / 127)
    inverse = splat(np.float32(1) / scale)
    first = second = splat(0)  # the sums of each half's levels
    for at in range(0, GROUP, LANES):
        value = first_lanes(load(x, min(at, width)), width - at, 0)
        store_int8(out, X_QUADS + at // 4, value, inverse)
        levels = fma(value, inverse, splat(ROUNDER)) - splat(ROUNDER)
        first, second = (first + levels, second) if at < HALF else (first, second + levels)
    low, high = _pair_sums(first + second)
    out[X_SCALE] = scale + (low + high) * np.float32(0)  # integers have no NaN, so this carries one
    out[X_SUM] = scale * (low + high)
    offsets = advance(int32s(op.out), word + X_OFFSETS)
    if op.runs == 1:
        offsets[0] = _offset(op.zero, low, high)
    else:
        first_low, first_high = _pair_sums(first)
        offsets[0] = _offset(op.zero, first_low, first_high)
        offsets[1] = _offset(op.zero, low - first_low, high - first_high)


@kernel
def _pair_sums(levels: Vector) -> tuple[np.float32, np.float32]:
    """The sum of each quad's first two levels, and of its last two."""
    low = high = np.float32(0)
    for at in range(0, LANES, 4):
        low += lane(levels, at) + lane(levels, at + 1)
        high += lane(levels, at + 2) + lane(levels, at + 3)
    return low, high


@kernel
def _offset(zero: int, low_sum: np.float32, high_sum: np.float32) -> int:
    """What cancels the weights' zero in a lane's sum, or in each of its two 16-bit sums."""
    low, high = int(low_sum), int(high_sum)
    return (-zero * low & 0xFFFF) | -zero * high << 16 if SHORT_SUMS else -zero * (low + high)
