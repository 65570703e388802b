"""Steering and scoring one row of logits."""

import numpy as np

from minivllm.kernels.cpu.simd.machine import Pointer, floats, int32s, kernel
from minivllm.kernels.cpu.simd.records import Extra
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
def adjust(raw: Pointer, logits: Pointer, size: int, extra: Extra) -> None:
    for at in range(0, size, LANES):
        store(logits, at, load(raw, at))
    for edit in range(extra.edits):
        token, penalty = int32s(extra.edit_tokens)[edit], floats(extra.penalties)[edit]
        worse = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
        logits[token] = worse + floats(extra.shifts)[edit]
    if extra.mask:
        for first in range(0, size, 32):
            word = int32s(extra.mask)[first // 32]
            if word != -1:
                for bit in range(min(32, size - first)):
                    if not word >> bit & 1:
                        logits[first + bit] = -np.inf


@kernel
def score(logits: Pointer, size: int, token: int, extra: Extra) -> None:
    """Writes the logprobs of the `extra.top` likeliest tokens, and after them that of `token`."""
    highest, total = splat(-np.inf), splat(0)
    for at in range(0, size, LANES):
        highest = maximum(first_lanes(load(logits, at), size - at, -np.inf), highest)
    top = lane_max(highest)
    for at in range(0, size, LANES):
        total = total + first_lanes(exp(load(logits, at) - splat(top)), size - at, 0)
    found = floats(extra.logprobs)
    if extra.top:
        _rank(logits, size, extra.top, int32s(extra.top_tokens), found)
    found[extra.top] = logits[token]
    for index in range(extra.top + 1):
        found[index] = found[index] - top - np.log(np.float64(lane_sum(total)))


@kernel
def _rank(logits: Pointer, size: int, count: int, tokens: Pointer, best: Pointer) -> None:
    """An insertion sort, which nearly every vector skips. Of equals, the lower id comes first."""
    for place in range(count):
        tokens[place], best[place] = 0, -np.inf
    for at in range(0, size, LANES):
        if lane_max(load(logits, at)) <= best[count - 1]:
            continue
        for token in range(at, min(at + LANES, size)):
            place = count - 1
            if logits[token] > best[place]:
                while place and logits[token] > best[place - 1]:
                    tokens[place], best[place] = tokens[place - 1], best[place - 1]
                    place -= 1
                tokens[place], best[place] = token, logits[token]
