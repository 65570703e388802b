"""Raw memory and atomics for Numba code. Kernels pass pointers, which cost nothing to slice."""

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
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call. It cannot allocate or raise."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = njit(error_model="numpy", **options)(function)
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(_general, args)), kws)
    return cast(Function, dispatcher)


def _general(kind: Any) -> Any:
    """Numba would compile another copy for each constant, and each width of index, passed in."""
    kind = types.unliteral(kind)
    return types.int64 if kind == types.int32 else kind


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """`define` takes its arguments' types, and returns a signature and an emitter of LLVM IR."""
    return cast(Callable[..., Any], numba_intrinsic(define))


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _pointer_to(element: Any) -> Callable[[int], Pointer]:
    kind = types.CPointer(element)

    @intrinsic
    def from_address(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(kind))

        return kind(types.int64), emit

    return from_address


# Numba has no 16-bit floats on the CPU, so two integer types stand for them.
BFLOAT16, FLOAT16 = types.uint16, types.int16
floats, bfloat16s, float16s = map(_pointer_to, (types.float32, BFLOAT16, FLOAT16))
int32s, int64s = map(_pointer_to, (types.int32, types.int64))


@intrinsic
def advance(_: Any, pointer: Any, elements: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(
        args[0], args[1:]
    )


# Intel's cores stream fastest into L1, and AMD's, which alone have SSE4a, into L2.
_LOCALITY = 2 if "+sse4a" in get_host_cpu_features() else 3


def emit_prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    """Start reading the cache line `offset` bytes past `pointer`. It may be unmapped."""
    line = builder.gep(builder.bitcast(pointer, I8.as_pointer()), [offset])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(_LOCALITY), I32(1))


@intrinsic
def prefetch(_: Any, pointer: Any, offset: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        emit_prefetch(builder, *args)

    return types.void(pointer, types.int64), emit


@intrinsic
def atomic_read(_: Any, pointer: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8, typ=I64)

    return types.int64(pointer), emit


@intrinsic
def atomic_write(_: Any, pointer: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(pointer, types.int64), emit


@intrinsic
def atomic_add(_: Any, pointer: Any, amount: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        builder.atomic_rmw("add", args[0], args[1], "acq_rel")

    return types.void(pointer, types.int64), emit


@intrinsic
def compare_and_swap(_: Any, pointer: Any, expected: Any, new: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(pointer, types.int64, types.int64), emit


@intrinsic
def pause(_: Any) -> Any:
    """Tell the core that this is a spin loop."""

    def emit(_: Any, builder: Any, *__: Any) -> None:
        if platform.machine() == "x86_64":
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def yield_core(_: Any) -> Any:
    return types.int32(), lambda _, builder, *__: call(builder, "sched_yield", I32)
