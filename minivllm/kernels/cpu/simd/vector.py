"""An explicit SIMD type for Numba. With it the order of every sum is ours, not the compiler's."""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

from minivllm.kernels.cpu.simd.machine import I32, call, intrinsic, kernel

_CHOSEN = numba.config.CPU_FEATURES  # NUMBA_CPU_FEATURES narrows the target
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
    """Each lane of a and b holds two int16. Add both products to c's lane."""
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


def _emit_add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


def _emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, builder, __, args: emit(builder, *args)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return VECTOR(types.float32), _emitter(emit_splat)


@intrinsic
def load(_: Any, pointer: Any, offset: Any) -> Any:
    def emit(builder: Any, pointer: Any, offset: Any) -> Any:
        return builder.load(emit_address(builder, pointer, offset), align=4)

    return VECTOR(pointer, types.int64), _emitter(emit)


@intrinsic
def store(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def emit(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
        builder.store(value, emit_address(builder, pointer, offset), align=4)

    return types.void(pointer, types.int64, VECTOR), _emitter(emit)


def _rounding_store(bits: int) -> Callable[..., None]:
    """Stores `value * factor`, rounded. `offset` counts the pointer's own elements."""
    kind = ir.VectorType(ir.IntType(bits), LANES)

    def emit(builder: Any, pointer: Any, offset: Any, value: Any, factor: Any) -> None:
        rounded = emit_fma(builder, value, factor, FLOATS([ROUNDER] * LANES))
        narrow = builder.trunc(builder.bitcast(rounded, INTS), kind)
        builder.store(narrow, emit_address(builder, pointer, offset, kind), align=1)

    def define(_: Any, pointer: Any, offset: Any, value: Any, factor: Any) -> Any:
        return types.void(pointer, types.int64, VECTOR, VECTOR), _emitter(emit)

    return intrinsic(define)


store_int16, store_int8 = _rounding_store(16), _rounding_store(8)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float32(VECTOR, types.int64), _emitter(ir.IRBuilder.extract_element)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return VECTOR(VECTOR, VECTOR, VECTOR), _emitter(emit_fma)


@intrinsic
def first_lanes(_: Any, vector: Any, count: Any, others: Any) -> Any:
    """The first `count` lanes of `vector`, and `others` in the rest."""

    def emit(builder: Any, vector: Any, count: Any, others: Any) -> Any:
        kept = builder.icmp_signed("<", INTS(list(range(LANES))), emit_splat(builder, count))
        return builder.select(kept, vector, emit_splat(builder, others))

    return VECTOR(VECTOR, types.int32, types.float32), _emitter(emit)


@intrinsic
def if_at_least(_: Any, vector: Any, floor: Any, value: Any) -> Any:
    """`value` in the lanes where `vector` reaches `floor`, and zero in the rest."""

    def emit(builder: Any, vector: Any, floor: Any, value: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", vector, floor), value, FLOATS(None))

    return VECTOR(VECTOR, VECTOR, VECTOR), _emitter(emit)


@intrinsic
def hadamard(_: Any, vector: Any) -> Any:
    """The lanes times a Hadamard matrix."""

    def emit(builder: Any, vector: Any) -> Any:
        for span in (1, 2, 4, 8)[: LANES.bit_length() - 1]:
            partners = builder.shuffle_vector(
                vector, vector, INTS([i ^ span for i in range(LANES)])
            )
            signs = FLOATS([-1.0 if i & span else 1.0 for i in range(LANES)])
            vector = emit_fma(builder, vector, signs, partners)
        return vector

    return VECTOR(VECTOR), _emitter(emit)


@intrinsic
def _power_of_two(_: Any, rounded: Any) -> Any:
    """2**n, from a float whose lowest bits hold the integer n."""

    def emit(builder: Any, rounded: Any) -> Any:
        biased = builder.add(builder.bitcast(rounded, INTS), INTS([127] * LANES))
        return builder.bitcast(builder.shl(biased, INTS([23] * LANES)), FLOATS)

    return VECTOR(VECTOR), _emitter(emit)


def _binary(emit: Callable[..., Any]) -> Callable[[Vector, Vector], Vector]:
    return intrinsic(lambda _, a, b: (VECTOR(VECTOR, VECTOR), _emitter(emit)))


def _operator(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    apply = _binary(emit)
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == VECTOR else None)


def _reduction(emit: Callable[..., Any]) -> Callable[[Vector], np.float32]:
    def fold(builder: Any, vector: Any) -> Any:
        for shift in (8, 4, 2, 1)[-LANES.bit_length() + 1 :]:
            order = INTS([index ^ shift for index in range(LANES)])
            vector = emit(builder, vector, builder.shuffle_vector(vector, vector, order))
        return builder.extract_element(vector, I32(0))

    return intrinsic(lambda _, vector: (types.float32(VECTOR), _emitter(fold)))


_operator(operator.add, _emit_add)
_operator(operator.sub, ir.IRBuilder.fsub)
_operator(operator.mul, ir.IRBuilder.fmul)
_operator(operator.truediv, ir.IRBuilder.fdiv)
maximum = _binary(_emit_max)  # gives its second argument where either is NaN
lane_sum, lane_max = _reduction(_emit_add), _reduction(_emit_max)

EXP_FLOOR = -60.0  # far enough from the denormals, which are slow, that products stay clear too
_LN2_HIGH = 0.693359375  # few bits, so its product with a small integer is exact
_LN2_LOW = np.log(2) - _LN2_HIGH
_LOG2_E = 1 / np.log(2)


@kernel
def exp(x: Vector) -> Vector:
    """e**x for x up to 88, to about 2e-7. Zero below EXP_FLOOR, and for NaN."""
    rounded = fma(x, splat(_LOG2_E), splat(ROUNDER))
    n = rounded - splat(ROUNDER)
    r = fma(n, splat(-_LN2_LOW), fma(n, splat(-_LN2_HIGH), x))
    series = fma(splat(1 / 720), r, splat(1 / 120))
    series = fma(fma(series, r, splat(1 / 24)), r, splat(1 / 6))
    series = fma(fma(fma(series, r, splat(0.5)), r, splat(1)), r, splat(1))
    return if_at_least(x, splat(EXP_FLOOR), series * _power_of_two(rounded))
