"""A tensor's bytes, and the changes that undo llama.cpp's converter. No torch is imported."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from minivllm.loader.formats.gguf.blocks import Bytes
from minivllm.loader.formats.gguf.header import StoredTensor

Floats = NDArray[Any]


class Rows(NamedTuple):
    name: str  # in the file
    kind: Kind
    shape: tuple[int, ...]
    data: Bytes  # a row for each index of the first dimension
    order: NDArray[np.int32] | None = None  # if given, stored column i is the model's order[i]

    @staticmethod
    def read(tensor: StoredTensor) -> "Rows":
        return Rows(tensor.name, tensor.kind, tensor.shape, tensor.read())

    @staticmethod
    def of_floats(name: str, values: Floats) -> "Rows":
        data = np.ascontiguousarray(values, np.float32).reshape(len(values), -1).view(np.uint8)
        return Rows(name, Kind.F32, values.shape, data)

    def take(self, rows: slice | NDArray[Any]) -> "Rows":
        """Select or reorder rows. Each has its own scales, so codes stay as they are."""
        data = self.data[rows]
        return self._replace(shape=(len(data), *self.shape[1:]), data=data)

    def transpose_rows(self, outer: int, inner: int) -> "Rows":
        """Reorder each run of [outer, inner] rows as [inner, outer]."""
        return self.take(np.arange(len(self.data)).reshape(-1, outer, inner).swapaxes(1, 2).ravel())

    def map(self, change: Callable[[Floats], Floats]) -> "Rows":
        """Change the values, in float32. It is for small tensors, since it drops their codes."""
        with np.errstate(all="ignore"):  # the source refuses values that are not finite
            values = change(gguf.dequantize(self.data, self.kind).reshape(self.shape))
        return Rows.of_floats(self.name, values)._replace(order=self.order)
