"""Large kernels are compiled apart and called by name.

Numba compiles a callee again inside each of its callers, and theirs, which is slow.
"""

import inspect
from typing import Any, cast

from llvmlite import binding
from numba import cfunc, types

from minivllm.kernels.cpu.simd.machine import Function, Pointer

_TYPES = {int: types.int64, bool: types.boolean, Pointer: types.CPointer(types.float32)}


class Apart(types.ExternalFunction):
    """A kernel that returns nothing. Its pointers are to floats."""

    def __init__(self, function: Any) -> None:
        parameters = inspect.signature(function).parameters.values()
        signature = types.void(*(_TYPES[each.annotation] for each in parameters))
        super().__init__(f"minivllm_{function.__name__}", signature)
        self._function = function

    def link(self, cache: bool = True) -> Any:
        """Before a caller is compiled, or loaded from the cache."""
        self._code = cfunc(self.sig, cache=cache, error_model="numpy")(self._function)
        binding.add_symbol(self.symbol, self._code.address)
        return self._code


def apart(function: Function) -> Function:
    return cast(Function, Apart(function))
