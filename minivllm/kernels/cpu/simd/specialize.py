"""Kernels that are emitted for one format or size, on first use, and then called by address.

A *variant* is JSON that says which. All of such a kernel's arguments are integers.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import cfunc, from_dtype, types
from numba.extending import intrinsic

from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.machine import I8, at_address

TO_FLOATS, TO_BYTES = ir.FloatType().as_pointer(), I8.as_pointer()
op_at, step_at = (at_address(from_dtype(each)) for each in (records.OP, records.STEP))


def by_variant(emit: Callable[..., None]) -> Any:
    """Make `emit(builder, variant, *integers)` an intrinsic of a literal variant and a tuple."""

    def define(_: Any, variant: Any, operands: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
            values = [builder.extract_value(args[1], at) for at in range(len(operands))]
            emit(builder, variant.literal_value, *values)

        return types.void(variant, operands), generate

    return intrinsic(prefer_literal=True)(define)


@functools.cache
def compile_variant(function: Any, variant: str = "") -> Any:
    """Compile a closure over `variant` as a C function, or load it from Numba's cache."""
    # Numba names cache files by the function. If variants shared one, workers would race for it.
    digest = hashlib.sha256(variant.encode()).hexdigest()[:16]
    function.__qualname__ = f"{function.__name__}_{digest}"
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    return cfunc(signature, cache=True, error_model="numpy")(function)
