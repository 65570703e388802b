"""Route rows to experts, and add up their results. The products between are `matmul/linear.py`'s.

Each choice of an expert gets a *slot*: a row of the products, which are sorted by expert. A token's
results are added in the order of its choices, so its company never shows in them.
"""

import numpy as np

from minivllm.kernels.cpu.matmul.linear import BAND_BITS
from minivllm.kernels.cpu.simd import vector
from minivllm.kernels.cpu.simd.machine import Pointer, advance, floats, int32s, int64s, kernel
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.specialize import op_at
from minivllm.kernels.cpu.simd.vector import LANES, load, splat, store


def route(op_address: int, step_address: int, rows: int, item: int, scratch: int) -> None:
    op = op_at(op_address)
    slots, ends = int32s(op.slots), int32s(scratch)
    for row in range(rows):
        _choose(op, row, floats(scratch))
    for expert in range(op.experts):
        ends[expert] = 0
    for choice in range(rows * op.top_k):
        ends[slots[choice]] += 1
    _list_bands(op, rows * op.top_k, ends)
    for choice in range(rows * op.top_k):
        expert = slots[choice]
        slots[choice] = ends[expert]
        ends[expert] += 1


@kernel
def _choose(op: Op, row: int, scores: Pointer) -> None:
    """Write a row's experts into its slots, and their weights into its shares."""
    logits = advance(floats(op.x), row * op.x_stride)
    chosen = advance(int32s(op.slots), row * op.top_k)
    shares = advance(floats(op.shares), row * op.top_k)
    for at in range(0, op.experts, LANES):
        # -inf marks the chosen ones. A NaN is chosen first, so that the row's result is NaN.
        finite = vector.maximum(vector.minimum(load(logits, at), splat(3e38)), splat(-3e38))
        store(scores, at, vector.first_lanes(finite, op.experts - at, -np.inf))
    total = np.float32(0)
    for rank in range(op.top_k):
        chosen[rank] = expert = _highest(scores, op.experts)
        scores[expert] = -np.inf
        shares[rank] = vector.lane(vector.exp(splat(logits[expert] - logits[chosen[0]])), 0)
        total += shares[rank]
    for at in range(0, 0 if op.normalize else op.experts, LANES):
        total += vector.lane_sum(vector.exp(load(scores, at) - splat(logits[chosen[0]])))
    for rank in range(op.top_k):
        shares[rank] /= total
        if op.scales:
            shares[rank] *= floats(op.scales)[chosen[rank]]


@kernel
def _highest(scores: Pointer, count: int) -> int:
    highest = splat(-np.inf)
    for at in range(0, count, LANES):
        highest = vector.maximum(load(scores, at), highest)
    wanted, index = vector.lane_max(highest), 0
    while scores[index] != wanted:
        index += 1
    return index


@kernel
def _list_bands(op: Op, slots: int, counts: Pointer) -> None:
    """Cut each expert's slots into bands, and replace its count with its first slot."""
    bands = int64s(op.bands)
    band = first = 0
    for expert in range(op.experts):
        count, counts[expert] = counts[expert], first
        for done in range(0, count, op.band_rows):
            rows = min(op.band_rows, count - done)
            bands[band] = (expert << BAND_BITS | first + done) << BAND_BITS | rows
            band += 1
        first += count
    for unused in range(band, min(slots, op.experts + slots // op.band_rows)):
        bands[unused] = 0


def combine(op_address: int, step_address: int, row: int, split: int) -> None:
    op = op_at(op_address)
    out = advance(floats(op.out), row * op.out_stride)
    for choice in range(row * op.top_k, (row + 1) * op.top_k):
        result = advance(floats(op.x), int32s(op.slots)[choice] * op.x_stride)
        share = splat(floats(op.shares)[choice])
        resumes = op.accumulate or choice > row * op.top_k
        for at in range(0, op.out_width, LANES):
            before = load(out, at) if resumes else splat(0)
            store(out, at, vector.fma(share, load(result, at), before))
