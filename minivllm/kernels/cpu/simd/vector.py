"""An explicit SIMD vector of float32 for Numba, used as intrinsics are in kernels written in C.

Written with it, a kernel fixes the order of every sum, where a vectorizing compiler would not.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

from minivllm.kernels.cpu.simd.machine import AS_GIVEN, I32, call, kernel, primitive

_CHOSEN = numba.config.CPU_FEATURES  # NUMBA_CPU_FEATURES restricts the target
FEATURES = (get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(",")
AVX512 = "+avx512f" in FEATURES
VNNI = ("+avx512vnni" if AVX512 else "+avxvnni") in FEATURES
LANES = 16 if AVX512 else 8  # LLVM splits a vector that is wider than the host's
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)

SHORTS = ir.VectorType(ir.IntType(16), LANES)
ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is then in the lowest bits

Vector = Any


class VectorType(types.Type):
    pass


VECTOR = VectorType("vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def emit_splat(builder: Any, scalar: Any) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(one, one, INTS(None))


def emit_address(builder: Any, pointer: Any, offset: Any, kind: Any = FLOATS) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer())


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)


def emit_pair_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Multiply the two int16 in each lane of a and b, and add both products to c's lane."""
    pairs = ir.VectorType(SHORTS.element, 2 * LANES)
    a, b = builder.bitcast(a, pairs), builder.bitcast(b, pairs)
    if VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", INTS, c, a, b)
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    even, odd = (
        builder.shuffle_vector(products, products, INTS(list(range(first, 2 * LANES, 2))))
        for first in (0, 1)
    )
    return builder.add(c, builder.add(even, odd))


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_min(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


splat = primitive(VECTOR, types.float32)(emit_splat)
fma = primitive(VECTOR, VECTOR, VECTOR, VECTOR)(emit_fma)


@primitive(VECTOR, AS_GIVEN, types.int64)
def load(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.load(emit_address(builder, pointer, offset), align=4)


@primitive(types.void, AS_GIVEN, types.int64, VECTOR)
def store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    builder.store(value, emit_address(builder, pointer, offset), align=4)


def _rounding_store(bits: int) -> Callable[..., None]:
    """Make a store of `value * factor` as integers. `offset` counts the pointer's own elements."""
    kind = ir.VectorType(ir.IntType(bits), LANES)

    @primitive(types.void, AS_GIVEN, types.int64, VECTOR, VECTOR)
    def store_rounded(builder: Any, pointer: Any, offset: Any, value: Any, factor: Any) -> None:
        rounded = emit_fma(builder, value, factor, FLOATS(ROUNDER))
        truncated = builder.trunc(builder.bitcast(rounded, INTS), kind)
        builder.store(truncated, emit_address(builder, pointer, offset, kind), align=1)

    return store_rounded


store_int16, store_int8 = _rounding_store(16), _rounding_store(8)


@primitive(types.float32, VECTOR, types.int64)
def lane(builder: Any, vector: Any, index: Any) -> Any:
    return builder.extract_element(vector, index)


@primitive(VECTOR, VECTOR, types.int32, types.float32)
def first_lanes(builder: Any, vector: Any, count: Any, others: Any) -> Any:
    """Keep the first `count` lanes of `vector`, and fill the rest with `others`."""
    wanted = builder.icmp_signed("<", INTS(list(range(LANES))), emit_splat(builder, count))
    return builder.select(wanted, vector, emit_splat(builder, others))


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def if_at_least(builder: Any, vector: Any, floor: Any, value: Any) -> Any:
    """Return `value` in the lanes where `vector` reaches `floor`, and zero in the rest."""
    return builder.select(builder.fcmp_ordered(">=", vector, floor), value, FLOATS(None))


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def unless_below(builder: Any, vector: Any, floor: Any, value: Any) -> Any:
    """Like `if_at_least`, but a lane where `vector` is NaN gets `value` too."""
    return builder.select(builder.fcmp_unordered(">=", vector, floor), value, FLOATS(None))


@primitive(VECTOR, VECTOR)
def hadamard(builder: Any, vector: Any) -> Any:
    """Multiply the lanes by a Hadamard matrix."""
    for span in (1, 2, 4, 8)[: LANES.bit_length() - 1]:
        partners = builder.shuffle_vector(vector, vector, INTS([i ^ span for i in range(LANES)]))
        signs = FLOATS([-1.0 if i & span else 1.0 for i in range(LANES)])
        vector = emit_fma(builder, vector, signs, partners)
    return vector


@primitive(VECTOR, VECTOR)
def _power_of_two(builder: Any, rounded: Any) -> Any:
    """2**n, from a float whose lowest bits hold the integer n."""
    biased = builder.add(builder.bitcast(rounded, INTS), INTS(127))
    return builder.bitcast(builder.shl(biased, INTS(23)), FLOATS)


def _binary(emit: Callable[..., Any]) -> Callable[[Vector, Vector], Vector]:
    return primitive(VECTOR, VECTOR, VECTOR)(lambda builder, a, b: emit(builder, a, b))


def _operator(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    apply = _binary(emit)
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == VECTOR else None)


def _reduction(emit: Callable[..., Any]) -> Callable[[Vector], np.float32]:
    @primitive(types.float32, VECTOR)
    def fold(builder: Any, vector: Any) -> Any:
        for shift in (8, 4, 2, 1)[-LANES.bit_length() + 1 :]:
            order = INTS([index ^ shift for index in range(LANES)])
            vector = emit(builder, vector, builder.shuffle_vector(vector, vector, order))
        return builder.extract_element(vector, I32(0))

    return fold


_operator(operator.add, ir.IRBuilder.fadd)
_operator(operator.sub, ir.IRBuilder.fsub)
_operator(operator.mul, ir.IRBuilder.fmul)
_operator(operator.truediv, ir.IRBuilder.fdiv)
maximum, minimum = _binary(_emit_max), _binary(_emit_min)  # the second argument, if either is NaN
lane_sum, lane_max = _reduction(ir.IRBuilder.fadd), _reduction(_emit_max)

EXP_FLOOR = -60.0  # far enough from the denormals, which are slow, that products stay clear too
_LN2_HIGH = 0.693359375  # few bits, so its product with a small integer is exact
_LN2_LOW = np.log(2) - _LN2_HIGH
_LOG2_E = 1 / np.log(2)


@kernel
def exp(x: Vector) -> Vector:
    """e**x for x up to 88, to about 2e-7. Zero below EXP_FLOOR, and NaN for NaN."""
    rounded = fma(x, splat(_LOG2_E), splat(ROUNDER))
    n = rounded - splat(ROUNDER)
    r = fma(n, splat(-_LN2_LOW), fma(n, splat(-_LN2_HIGH), x))
    series = fma(splat(1 / 720), r, splat(1 / 120))
    series = fma(fma(series, r, splat(1 / 24)), r, splat(1 / 6))
    series = fma(fma(fma(series, r, splat(0.5)), r, splat(1)), r, splat(1))
    return unless_below(x, splat(EXP_FLOOR), series * _power_of_two(rounded))
