"""The `kernel` decorator, and raw pointers, prefetches and atomics for Numba code.

Kernels pass pointers and not arrays, since a pointer costs nothing to slice.
"""

import functools
import platform
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic as numba_intrinsic

Pointer = Any
Function = TypeVar("Function", bound=Callable[..., Any])
AS_GIVEN = object()  # in a `primitive`'s signature: whatever type the caller passes
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call, and that neither allocates nor raises."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = njit(error_model="numpy", **options)(function)
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(_general, args)), kws)
    return cast(Function, dispatcher)


def _general(kind: Any) -> Any:
    """Widen an argument's type, or Numba compiles a copy for each constant and width of index."""
    kind = types.unliteral(kind)
    return types.int64 if kind == types.int32 else kind


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `define`, which maps argument types to a signature and an emitter of LLVM IR."""
    return cast(Callable[..., Any], numba_intrinsic(define))


def primitive(result: Any, *parameters: Any) -> Callable[..., Callable[..., Any]]:
    """Make `emit(builder, *arguments)` an intrinsic of this signature. Callers omit `builder`."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(emit)  # Numba reads the number of arguments from the signature
        def define(_: Any, *given: Any) -> Any:
            kinds = (g if p is AS_GIVEN else p for p, g in zip(parameters, given, strict=True))
            return result(*kinds), lambda _, builder, __, args: emit(builder, *args)

        return intrinsic(define)

    return decorate


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def at_address(kind: Any) -> Callable[[int], Any]:
    """Make a cast from an address to a pointer, or to the record that lies there."""

    @intrinsic
    def from_address(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(kind))

        return kind(types.int64), emit

    return from_address


def _pointer_to(element: Any) -> Callable[[int], Pointer]:
    return at_address(types.CPointer(element))


# Numba has no 16-bit floats on the CPU, so two integer types stand for them.
BFLOAT16, FLOAT16 = types.uint16, types.int16
floats, bfloat16s, float16s = map(_pointer_to, (types.float32, BFLOAT16, FLOAT16))
int8s, int32s, int64s = map(_pointer_to, (types.int8, types.int32, types.int64))


@primitive(types.int32, types.float32)
def word_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, I32)


@primitive(FLOAT16, types.float32)
def half_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))


@intrinsic
def advance(_: Any, pointer: Any, elements: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.gep(args[0], args[1:])

    return pointer(pointer, types.int64), emit


@primitive(types.void, types.int64, AS_GIVEN)
def call_address(builder: Any, address: Any, integers: Any) -> None:
    """Call a C function that takes a tuple's integers and returns nothing."""
    arguments = cgutils.unpack_tuple(builder, integers)
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@primitive(types.int64, AS_GIVEN)
def address_of(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, I64)


# Intel's cores stream fastest into L1, and AMD's, which alone have SSE4a, into L2.
_LOCALITY = 2 if "+sse4a" in get_host_cpu_features() else 3


def emit_prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    """Start reading the cache line `offset` bytes past `pointer`. The line may be unmapped."""
    line = builder.gep(builder.bitcast(pointer, I8.as_pointer()), [offset])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(_LOCALITY), I32(1))


prefetch = primitive(types.void, AS_GIVEN, types.int64)(emit_prefetch)


@primitive(types.int64, AS_GIVEN)
def atomic_read(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "acquire", 8, typ=I64)


@primitive(types.void, AS_GIVEN, types.int64)
def atomic_write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store_atomic(value, pointer, "release", 8)


@primitive(types.void, AS_GIVEN, types.int64)
def atomic_add(builder: Any, pointer: Any, amount: Any) -> None:
    builder.atomic_rmw("add", pointer, amount, "acq_rel")


@primitive(types.boolean, AS_GIVEN, types.int64, types.int64)
def compare_and_swap(builder: Any, pointer: Any, expected: Any, new: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(pointer, expected, new, "acq_rel", "acquire"), 1)


@primitive(types.void)
def pause(builder: Any) -> None:
    """Hint to the core that this is a spin loop."""
    if platform.machine() == "x86_64":
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.int32)
def yield_core(builder: Any) -> Any:
    return call(builder, "sched_yield", I32)
