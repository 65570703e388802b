"""Activation functions of a vector. Each gives NaN for NaN, so `maximum` gets its bound first."""

import numpy as np

from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.machine import kernel
from minivllm.kernels.cpu.simd.vector import Vector, exp, fma, maximum, minimum, splat
from minivllm.kernels.ops import SWIGLU_ALPHA, SWIGLU_LIMIT

_GELU_SCALE = 2 * np.sqrt(2 / np.pi)
# log(Phi(-a)) for a in 0.._TAIL_END, highest power first. Fitted so that GELU is within 2e-7.
_LOG_TAIL = (
    1.96435597e-05,
    -0.000503957084,
    0.00550361639,
    -0.0368689573,
    -0.318112517,
    -0.797913455,
    -0.693146396,
)
_TAIL_END = 6


@kernel
def activate(kind: int, x: Vector) -> Vector:
    """SiLU and the tanh form of GELU are both x times a sigmoid."""
    if kind == records.IDENTITY:
        return x
    if kind == records.GELU:
        return _gelu(x)
    z = x
    if kind == records.GELU_TANH:
        z = splat(_GELU_SCALE) * fma(splat(0.044715) * x * x, x, x)
    return _times_sigmoid(splat(1) if kind == records.SIGMOID else x, z)


@kernel
def swiglu_oai(gate: Vector, value: Vector) -> Vector:
    gate, value = _at_most_limit(gate), maximum(splat(-SWIGLU_LIMIT), _at_most_limit(value))
    return _times_sigmoid(gate, splat(SWIGLU_ALPHA) * gate) * (value + splat(1))


@kernel
def capped(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)."""
    falling = exp(splat(-2) * maximum(splat(-20), x * splat(1 / cap)))
    return splat(cap) * (splat(1) - falling) / (splat(1) + falling)


@kernel
def _gelu(x: Vector) -> Vector:
    """x * Phi(x), as max(x, 0) - |x| * Phi(-|x|), which needs no division."""
    size = minimum(maximum(splat(0) - x, x), splat(_TAIL_END))
    log_tail = splat(_LOG_TAIL[0])
    for coefficient in _LOG_TAIL[1:]:
        log_tail = fma(log_tail, size, splat(coefficient))
    return maximum(splat(0), x) - size * exp(log_tail)


@kernel
def _times_sigmoid(x: Vector, z: Vector) -> Vector:
    return x / (splat(1) + exp(splat(0) - maximum(splat(-60), z)))


@kernel
def _at_most_limit(x: Vector) -> Vector:
    return splat(0) - maximum(splat(-SWIGLU_LIMIT), splat(0) - x)
