"""The CPU sampler: temperature, top-k, top-p and min-p, with the randomness of `kernels.noise`.

Nothing is sorted: a bisection finds the threshold for top-k and for top-p.
"""

from typing import Any

import numpy as np

from minivllm.kernels.cpu.simd import vector
from minivllm.kernels.cpu.simd.machine import Pointer, floats, int32s, kernel
from minivllm.kernels.cpu.simd.records import Op
from minivllm.kernels.cpu.simd.vector import LANES, load, splat, store
from minivllm.kernels.noise import GOLDEN, MIX_1, MIX_2

_GOLDEN, _MIX_1, _MIX_2 = np.uint64(GOLDEN), np.uint64(MIX_1), np.uint64(MIX_2)
_SMALLEST = np.float32(1e-30)  # below any weight that `exp` leaves


def scratch_floats(vocabulary: int) -> int:
    """Return the scratch size for the adjusted logits, the weights and their ids."""
    return 3 * (vocabulary + 2 * LANES)


@kernel
def padded(size: int) -> int:
    return -(-size // LANES) * LANES


@kernel
def sample_token(op: Op, logits: Pointer, sample: Any, scratch: int) -> int:
    """Sample from one row. `op.bias` holds 0 for each allowed token, and -inf for the others."""
    size = padded(op.x_width)
    best, highest = _argmax(logits, floats(op.bias), size)
    if sample.temperature == 0:
        return best

    # Weights are relative to the best token's, which is 1. `ids[i]` names `weights[i]`.
    weights = floats(scratch)
    ids = int32s(scratch + 4 * (size + LANES))
    scale = splat(min(1 / sample.temperature, 1e30))
    for at in range(0, size, LANES):
        shifted = load(logits, at) + load(floats(op.bias), at) - splat(highest)
        store(weights, at, vector.exp(vector.maximum(shifted * scale, splat(-np.inf))))  # no NaN
    for at in range(size):
        ids[at] = at
    if 0 < sample.top_k < size:
        size = _keep_top(weights, ids, size, np.float64(sample.top_k), False)
    if sample.top_p < 1:
        need = sample.top_p * _measure(weights, size, _SMALLEST, True)
        size = _keep_top(weights, ids, size, need, True)
    if sample.min_p > 0:
        size = _compact(weights, ids, size, np.float32(sample.min_p))
    return _race(weights, ids, size, sample.key, best)


@kernel
def is_finite(op: Op, logits: Pointer) -> bool:
    """Return whether the best allowed logit is finite, and no allowed one is NaN."""
    highest, nans = splat(-np.inf), splat(0)
    for at in range(0, op.x_width, LANES):
        mask = load(floats(op.bias), at)
        allowed = vector.if_at_least(mask, splat(0), load(logits, at))
        highest = vector.maximum(allowed + mask, highest)
        nans = nans + vector.maximum(splat(0), allowed) * splat(0)
    return bool(np.isfinite(vector.lane_max(highest) + vector.lane_sum(nans)))


@kernel
def _argmax(logits: Pointer, mask: Pointer, size: int) -> tuple[int, np.float32]:
    """Return the first of the highest allowed logits, as (token, logit)."""
    highest = splat(-np.inf)
    for at in range(0, size, LANES):
        highest = vector.maximum(load(logits, at) + load(mask, at), highest)
    top = vector.lane_max(highest)
    if top == -np.inf:  # all are NaN or forbidden, so the search below could name the padding
        return 0, top
    for at in range(0, size, LANES):
        part = vector.maximum(load(logits, at) + load(mask, at), splat(-np.inf))
        if vector.lane_max(part) == top:
            for token in range(at, at + LANES):
                if logits[token] + mask[token] == top:
                    return token, top
    return 0, top


@kernel
def _measure(weights: Pointer, size: int, floor: np.float32, by_mass: bool) -> np.float32:
    """Return the sum, or the count, of the weights that reach `floor`."""
    total = splat(0)
    for at in range(0, size, LANES):
        part = load(weights, at)
        total = total + vector.if_at_least(part, splat(floor), part if by_mass else splat(1))
    return vector.lane_sum(total)


@kernel
def _keep_top(weights: Pointer, ids: Pointer, size: int, need: float, by_mass: bool) -> int:
    """Keep the fewest top weights whose sum, or count, reaches `need`. Ties stay together."""
    # A coarse cut first, so that the bisection reads few weights.
    low, high = np.float32(1 / 16), np.float32(2)
    while low > _SMALLEST and _measure(weights, size, low, by_mass) < need:
        low, high = low / np.float32(16), low
    size = _compact(weights, ids, size, low)
    while True:
        middle = (low + high) / np.float32(2)
        if middle <= low or middle >= high:  # they are neighbouring floats
            return _compact(weights, ids, size, low)
        if _measure(weights, size, middle, by_mass) >= need:
            low = middle
        else:
            high = middle


@kernel
def _compact(weights: Pointer, ids: Pointer, size: int, floor: np.float32) -> int:
    count = 0
    for at in range(0, size, LANES):
        if vector.lane_max(load(weights, at)) >= floor:
            for i in range(at, at + LANES):
                weight = weights[i]
                weights[count], ids[count] = weight, ids[i]
                count += weight >= floor
    store(weights, count, splat(0))  # the last vector may be read whole
    return count


@kernel
def _race(weights: Pointer, ids: Pointer, size: int, key: np.uint64, best: int) -> int:
    winner, earliest = best, -np.log1p(-_uniform(key, best))
    for i in range(size):
        uniform = _uniform(key, ids[i])
        # The wait is at least `uniform`, so nearly every token loses without a logarithm.
        if uniform < earliest * weights[i]:
            arrival = -np.log1p(-uniform) / weights[i]
            if arrival < earliest:
                winner, earliest = ids[i], arrival
    return winner


@kernel
def _uniform(key: np.uint64, token: int) -> np.float64:
    z = key + np.uint64(token + 1) * _GOLDEN
    z = (z ^ z >> np.uint64(30)) * _MIX_1
    z = (z ^ z >> np.uint64(27)) * _MIX_2
    return (np.float64(np.int64(z >> np.uint64(12))) + 0.5) * 2.0**-52
