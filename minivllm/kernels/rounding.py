"""Quantize weights to 8 or 4 bits, with a scale for each group of 32 inputs (like Q8_0 and Q4_0).

Rounding to 4 bits costs far less if the inputs are first *smoothed and rotated*. Each input's
weights are scaled to a common size, since small weights tend to meet large activations, and each
group is then mixed by a Hadamard matrix, which spreads an outlier over all 32. A matmul does the
inverse to its activations. Nothing here needs calibration text, or depends on the thread count.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.quantized import GROUP, Quantized
from minivllm.utils import host

BITS = {"int8": 8, "int4": 4}
CLIP_LEVELS = (6.8, 7.2, 7.6, 8.0, 8.4, 8.8, 9.3)  # levels tried for a group's largest weight
SMOOTHING = 0.6  # an exponent
MAX_SMOOTHING = 16  # a limit on the factor
CHUNK = 1 << 17  # weights rounded at once; they stay in a core's cache
MAX_THREADS = 4  # more would only wait for the GIL

Floats = NDArray[np.float32]


def quantize(weight: Tensor, bits: int, values: int | None = None) -> Quantized:
    """`weight` is [outputs, inputs]. Errors matter most in its last `values` rows."""
    outputs, inputs = weight.shape
    groups = -(-inputs // GROUP)
    codes = torch.empty(outputs, groups * GROUP, dtype=torch.uint8)
    scales = torch.empty(outputs, groups, dtype=torch.bfloat16)
    sizes = _input_sizes(weight, values or outputs) if bits == 4 else None

    def quantize_rows(rows: slice) -> None:
        part = _padded(weight[rows])
        if sizes is not None:
            part = part / (sizes * np.float32(GROUP**0.5))
        columns = np.ascontiguousarray(part.reshape(-1, GROUP).T)  # a group each: numpy is faster
        with np.errstate(all="ignore"):
            levels, found = _round(columns if sizes is None else hadamard(columns), bits)
            codes.numpy()[rows].reshape(-1, GROUP)[:] = (levels + 2 ** (bits - 1)).T
        scales[rows] = torch.from_numpy(found).view(-1, groups)

    with ThreadPoolExecutor(min(MAX_THREADS, host.usable_cores())) as pool:
        list(pool.map(quantize_rows, _chunks(weight)))
    gains = None if sizes is None else torch.from_numpy(sizes / np.float32(GROUP**0.5))
    return Quantized(bits, inputs, weight.dtype, codes, scales, 2 ** (bits - 1), gains=gains)


def hadamard(columns: Floats) -> Floats:
    """Transform each column in place. Doing so twice multiplies by GROUP."""
    for span in (1, 2, 4, 8, 16):
        first, second = columns.reshape(GROUP // (2 * span), 2, -1).swapaxes(0, 1)
        difference = first - second
        first += second
        second[:] = difference
    return columns


def _chunks(weight: Tensor) -> Iterator[slice]:
    rows = max(1, CHUNK // weight.shape[1])
    return (slice(first, first + rows) for first in range(0, len(weight), rows))


def _padded(rows: Tensor) -> Floats:
    """Convert to float32 in whole groups, using numpy, as torch would start threads of its own."""
    if rows.dtype == torch.bfloat16:
        bits = rows.view(torch.uint16).numpy()
        part = np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    else:
        part = rows.numpy().astype(np.float32, copy=False)
    missing = -part.shape[1] % GROUP
    return np.pad(part, ((0, 0), (0, missing))) if missing else part


def _input_sizes(weight: Tensor, values: int) -> Floats:
    last = _mean_squares(weight[-values:])
    others = _mean_squares(weight[:-values]) if values < len(weight) else last
    every = (last * values + others * (len(weight) - values)) / len(weight)
    sizes = np.clip((last * every) ** (SMOOTHING / 2), 1 / MAX_SMOOTHING, MAX_SMOOTHING)
    sizes[weight.shape[1] :] = 1
    return _to_bfloat16(sizes.astype(np.float32))  # so that no library's last bit shows


def _mean_squares(weight: Tensor) -> NDArray[np.float64]:
    """Return each column's mean square, after scaling every row to a mean square of 1."""
    total: Any = np.float64(0)
    for rows in _chunks(weight):
        squares = np.square(_padded(weight[rows]))
        shares = weight.shape[1] / np.maximum(squares.sum(1), np.float32(1e-30))
        total = total + np.einsum("ij,i->j", squares, shares)
    return np.asarray(total / len(weight))


def _round(columns: Floats, bits: int) -> tuple[Floats, Floats]:
    """Round each column to signed integer levels. Also return each column's scale."""
    high, low = columns.max(0), columns.min(0)
    if bits == 8:
        scales = _to_bfloat16(np.maximum(high, -low) / np.float32(127))
        return _levels(columns, scales, -127, 127), scales
    extreme = np.where(high > -low, high, low)  # it gets the side that has 8 levels, not 7
    scales = np.zeros_like(high)
    best = np.zeros_like(high)
    for clip in CLIP_LEVELS:
        levels = _levels(columns, extreme / np.float32(-clip), -8, 7)
        overlap = np.einsum("ij,ij->j", columns, levels)
        fitted = overlap / np.einsum("ij,ij->j", levels, levels)  # by least squares
        better = fitted * overlap > best  # that much of the squared length is kept
        scales = np.where(better, fitted, scales)
        best = np.where(better, fitted * overlap, best)
    scales = _to_bfloat16(scales)
    return _levels(columns, scales, -8, 7), scales


def _levels(columns: Floats, scales: Floats, lowest: int, highest: int) -> Floats:
    levels: Floats = columns * np.where(abs(scales) > 1e-30, 1 / scales, 0)
    return np.rint(levels, out=levels).clip(lowest, highest, out=levels)


def _to_bfloat16(values: Floats) -> Floats:
    return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
