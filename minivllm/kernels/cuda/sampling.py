"""The GPU sampler, with one program for each sample and the randomness of `kernels.noise`.

Top-k, top-p and min-p each become a floor under the logits. Nothing is sorted: a bisection finds
the first two.
"""

from collections.abc import Callable
from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from minivllm.kernels import noise
from minivllm.kernels.cuda.inputs import PER_SAMPLE, Inputs

GOLDEN, MIX_1, MIX_2 = map(tl.constexpr, (noise.GOLDEN, noise.MIX_1, noise.MIX_2))
INFINITY = tl.constexpr(float("inf"))
EXP_FLOOR = tl.constexpr(-60.0)  # tokens this much less likely than the best are left out
MAX_CHUNK = 8192  # logits read at once

Sampler = Callable[[Inputs, Tensor, Tensor], Tensor]


def sample_tokens(inputs: Inputs, logits: Tensor, allowed: Tensor) -> Tensor:
    """Overwrites `logits`. Rows are read to their stride, so `allowed` must forbid the padding."""
    size = logits.stride(0)
    chunk = min(MAX_CHUNK, triton.next_power_of_2(size))
    _sample[(inputs.samples,)](
        *(logits, allowed, inputs.sampled, inputs.not_finite, inputs.parts["count_samples"]),
        *(inputs.parts[name] for name in PER_SAMPLE),
        SIZE=size,
        CHUNK=chunk,
        num_warps=max(1, chunk // 512),
    )
    return inputs.sampled


def resample(
    sample: Sampler, inputs: Inputs, samples: Tensor, logits: Tensor, allowed: Tensor
) -> None:
    """Take these samples again from adjusted logits, which have one row for each."""
    parts = inputs.parts | {name: inputs.parts[name][samples] for name in PER_SAMPLE}
    sampled = inputs.sampled[samples]
    few = replace(inputs, samples=len(samples), parts=parts, sampled=sampled, not_finite=None)
    sample(few, pad(logits, (0, -logits.shape[1] % 16)), allowed)  # aligned rows load faster
    inputs.sampled[samples] = few.sampled


@triton.jit
def _sample(
    all_logits: tl.tensor,
    allowed: tl.tensor,
    sampled: tl.tensor,
    not_finite: tl.tensor,
    sample_count: tl.tensor,
    inverse_temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    log_min_ps: tl.tensor,
    keys: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    sample = tl.program_id(0)
    if sample >= tl.load(sample_count):
        return
    logits = all_logits + sample.to(tl.int64) * SIZE
    token, top, nans = _mask_and_find_best(logits, allowed, SIZE, CHUNK)
    if not_finite is not None:
        tl.store(not_finite + sample, nans + (tl.abs(top) == INFINITY).to(tl.int32))
    inverse = tl.load(inverse_temperatures + sample)
    if (inverse > 0) & (tl.abs(top) < INFINITY):
        floor = top + EXP_FLOOR / inverse
        top_k = tl.load(top_ks + sample)
        top_p = tl.load(top_ps + sample)
        if (top_k > 0) & (top_k < SIZE):  # at an inverse temperature of 0, each token weighs 1
            floor = _raise_floor(logits, floor, top, inverse * 0, top_k.to(tl.float32), SIZE, CHUNK)
        if top_p < 1:
            mass, _, _ = _measure(logits, floor, top, inverse, SIZE, CHUNK)
            floor = _raise_floor(logits, floor, top, inverse, top_p * mass, SIZE, CHUNK)
        floor = tl.maximum(floor, top + tl.load(log_min_ps + sample) / inverse)
        token = _race(logits, floor, top, inverse, tl.load(keys + sample), SIZE, CHUNK)
    tl.store(sampled + sample, token)


@triton.jit
def _read(logits: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(logits + ids, ids < SIZE, other=-INFINITY).to(tl.float32)


@triton.jit
def _first_highest(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values, 0), ids, 0x7FFFFFFF), 0)


@triton.jit
def _mask_and_find_best(
    logits: tl.tensor, allowed: tl.tensor, SIZE: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the best allowed token, its logit, and how many allowed logits were NaN."""
    highest = tl.full([CHUNK], -INFINITY, tl.float32)
    nans = tl.zeros([CHUNK], tl.int32)
    best = tl.zeros([CHUNK], tl.int32)
    for begin in range(0, SIZE, CHUNK):
        ids = begin + tl.arange(0, CHUNK)
        x = _read(logits, ids, SIZE)
        x = tl.where(tl.load(allowed + ids, ids < SIZE, other=0) != 0, x, -INFINITY)
        nans += (x != x).to(tl.int32)
        x = tl.where(x == x, x, -INFINITY)
        tl.store(logits + ids, x, ids < SIZE)
        best = tl.where(x > highest, ids, best)
        highest = tl.maximum(x, highest)
    tl.debug_barrier()  # the later passes read what was stored
    return _first_highest(highest, best), tl.max(highest, 0), tl.sum(nans, 0)


@triton.jit
def _measure(
    logits: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    inverse: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the weight and the lowest of the logits that reach `floor`, and the highest other."""
    mass = tl.zeros([CHUNK], tl.float32)
    above, below = tl.full([CHUNK], INFINITY, tl.float32), tl.full([CHUNK], -INFINITY, tl.float32)
    for begin in range(0, SIZE, CHUNK):
        x = _read(logits, begin + tl.arange(0, CHUNK), SIZE)
        mass += tl.where(x >= floor, tl.exp((tl.maximum(x, floor) - top) * inverse), 0)
        above = tl.where(x >= floor, tl.minimum(above, x), above)
        below = tl.where(x >= floor, below, tl.maximum(below, x))
    return tl.sum(mass, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _raise_floor(
    logits: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    inverse: tl.tensor,
    need: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Find the highest floor that leaves a weight of `need`. The bounds snap to real logits."""
    high = top
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((middle > low) & (middle < high), middle, high)
        mass, above, below = _measure(logits, middle, top, inverse, SIZE, CHUNK)
        low, high = tl.where(mass >= need, above, low), tl.where(mass >= need, high, below)
    return low


@triton.jit
def _race(
    logits: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    inverse: tl.tensor,
    key: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Return the first token to arrive, which is the one with the most weight for its wait."""
    fastest = tl.zeros([CHUNK], tl.float32)
    winners = tl.zeros([CHUNK], tl.int32)
    for begin in range(0, SIZE, CHUNK):
        ids = begin + tl.arange(0, CHUNK)
        x = _read(logits, ids, SIZE)
        weight = tl.where(x >= floor, tl.exp((tl.maximum(x, floor) - top) * inverse), 0)
        speed = weight / _wait(key, ids)
        winners = tl.where(speed > fastest, ids, winners)
        fastest = tl.maximum(speed, fastest)
    return _first_highest(fastest, winners)


@triton.jit
def _wait(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Return each token's waiting time, in float32, since most GPUs are slow at float64."""
    z = key.to(tl.uint64, bitcast=True) + (ids + 1).to(tl.uint64) * GOLDEN
    z = (z ^ z >> 30) * MIX_1
    z = (z ^ z >> 27) * MIX_2
    u = tl.minimum(((z >> 12).to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
    # Short waits win, and 1 - u would round them away, so a series computes those.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 16, series, -tl.log(1 - u))
