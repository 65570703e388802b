"""Compile a large kernel once, as a C function that other kernels call by its symbol.

Otherwise Numba compiles a callee again inside each of its callers, and theirs, which is slow.
"""

import inspect
from typing import Any, cast

from llvmlite import binding
from numba import cfunc, types

from minivllm.kernels.cpu.simd.machine import Function, Pointer

_TYPES = {int: types.int64, bool: types.boolean, Pointer: types.CPointer(types.float32)}


class LinkedKernel(types.ExternalFunction):
    """A separately compiled kernel. It must return nothing, and its pointers are to float32."""

    def __init__(self, function: Any) -> None:
        parameters = inspect.signature(function).parameters.values()
        signature = types.void(*(_TYPES[each.annotation] for each in parameters))
        super().__init__(f"minivllm_{function.__name__}", signature)
        self._function = function

    def link(self, cache: bool = True) -> Any:
        """Compile the kernel and register its symbol, before any caller is compiled or loaded."""
        self._code = cfunc(self.sig, cache=cache, error_model="numpy")(self._function)
        binding.add_symbol(self.symbol, self._code.address)
        return self._code


def linked_kernel(function: Function) -> Function:
    return cast(Function, LinkedKernel(function))
