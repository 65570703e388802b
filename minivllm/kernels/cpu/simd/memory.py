"""The CPU backend's allocator: aligned, zeroed memory that costs nothing until it is touched."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from minivllm.kernels.weight_file import ALIGNMENT, HUGE_PAGE

CHUNK = 64 << 20


def reserve(size: int) -> NDArray[np.uint8]:
    """Map `size` bytes, on huge pages where the system has them, so streaming misses no TLB."""
    try:
        region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        raise MemoryError from None
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(region, np.uint8)
    return whole[-whole.ctypes.data % HUGE_PAGE :][:size]


def discard(part: NDArray[Any]) -> None:
    """Free the whole pages inside `part`, a view of `reserve`d memory. They then read as zeros."""
    whole: Any = part
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    start = part.ctypes.data - whole.ctypes.data
    first = start + -start % mmap.PAGESIZE
    if (length := (start + part.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        whole.base.obj.madvise(mmap.MADV_DONTNEED, first, length)


def address(array: NDArray[Any] | None) -> int:
    return 0 if array is None else array.ctypes.data


class Arena:
    """A bump allocator: arrays lie end to end, so that small ones share huge pages too."""

    def __init__(self, chunk: int = CHUNK) -> None:
        self._chunk = chunk
        self._rest = np.zeros(0, np.uint8)
        self._chunks: list[NDArray[np.uint8]] = []  # compiled code holds only addresses

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._rest):
            self._rest = reserve(max(size, self._chunk))
            self._chunks.append(self._rest)
        taken = self._rest[:size]
        self._rest = self._rest[size + -size % ALIGNMENT :]
        return taken.view(dtype).reshape(shape)
