"""The layout of the paged KV cache, and the kernel that fills it (vLLM's `reshape_and_cache`).

A *page* is one block's part for one layer and KV head: its keys as [head_size, BLOCK_SIZE], then
its values as [BLOCK_SIZE, padded head_size]. At 8 bits each key and each value has a float32
scale, and these follow.
"""

from typing import NamedTuple

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.matmul.tile import PANEL
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.machine import (
    Pointer,
    advance,
    float16s,
    floats,
    half_bits,
    int8s,
    int32s,
    kernel,
    word_bits,
)
from minivllm.kernels.cpu.simd.records import Op, Step

FORMATS = {
    "fp32": records.F32,
    "fp16": records.F16,
    "bf16": records.BF16,
    "int8": records.QUANTIZED,
}
LARGEST_HALF = 65504


class PageLayout(NamedTuple):
    """Offsets and sizes are in bytes."""

    dtype: str
    head_size: int

    @property
    def itemsize(self) -> int:
        return {"fp32": 4, "int8": 1}.get(self.dtype, 2)

    @property
    def width(self) -> int:
        return -(-self.head_size // PANEL) * PANEL

    @property
    def values(self) -> int:
        return self.itemsize * BLOCK_SIZE * self.head_size

    @property
    def key_scales(self) -> int:
        return self.values + self.itemsize * BLOCK_SIZE * self.width

    @property
    def value_scales(self) -> int:
        return self.key_scales + 4 * BLOCK_SIZE

    @property
    def size(self) -> int:
        return self.key_scales + 8 * BLOCK_SIZE * (self.dtype == "int8")


@kernel
def padded_head(op: Op) -> int:
    return -(-op.head_size // PANEL) * PANEL


@kernel
def block_table(op: Op, step: Step, span: int) -> Pointer:
    return advance(int32s(op.tables), span * step.table_stride)


@kernel
def window_start(op: Op, end: int) -> int:
    """The first position that the query before `end` sees. Earlier blocks may have been freed."""
    return max(0, end - op.window) if op.window else 0


@kernel
def page_address(op: Op, block: int, kv_head: int) -> int:
    return op.kv + block * op.block_bytes + kv_head * op.page_bytes


@kernel
def rope_angles(op: Op, step: Step, row: int, scratch: Pointer) -> Pointer:
    """Return a row's cosines and sines. For M-RoPE they are gathered into `scratch`."""
    angles = advance(floats(op.rope), int32s(step.positions)[row] * op.rope_size)
    if not op.rope_axes:
        return angles
    half = op.rope_size // 2
    for i in range(half):
        shift = int32s(step.rope_shifts)[int32s(op.rope_axes)[i] * step.rope_stride + row]
        scratch[i] = angles[shift * op.rope_size + i]
        scratch[half + i] = angles[shift * op.rope_size + half + i]
    return scratch


@kernel
def rotate(op: Op, head: Pointer, angles: Pointer, scale: float, out: Pointer) -> None:
    """Copy a head to `out`, scaled, with RoPE applied to its first `op.rope_size` elements."""
    factor = np.float32(scale)
    half = op.rope_size // 2
    for i in range(op.rope_size, op.head_size):
        out[i] = head[i] * factor
    for i in range(half):
        out[i] = (head[i] * angles[i] - head[half + i] * angles[half + i]) * factor
    for i in range(half):
        out[half + i] = (head[half + i] * angles[i] + head[i] * angles[half + i]) * factor


@kernel
def store_kv(op: Op, step: Step, row: int, kv_head: int, scratch: Pointer) -> None:
    position = int32s(step.positions)[row]
    size = op.head_size
    block, slot = position // BLOCK_SIZE, position % BLOCK_SIZE
    page = page_address(op, block_table(op, step, int32s(step.owners)[row])[block], kv_head)
    key = advance(floats(op.x), row * op.x_stride + (op.heads + kv_head) * size)
    rotate(op, key, rope_angles(op, step, row, advance(scratch, size)), 1.0, scratch)
    scales = advance(floats(page + op.page_bytes), slot - 2 * BLOCK_SIZE)
    _store_head(op, scratch, page, slot, BLOCK_SIZE, scales)
    value = advance(key, op.kv_heads * size)
    _store_head(op, value, page + op.values, slot * padded_head(op), 1, advance(scales, BLOCK_SIZE))


@kernel
def _store_head(op: Op, head: Pointer, out: int, first: int, stride: int, scale: Pointer) -> None:
    """Round a key or a value to the pool's dtype. Only int8 has room for `scale`.

    Adding a value times zero keeps a NaN or an infinity from becoming a number.
    """
    size, zero = op.head_size, np.float32(0)
    if op.format == records.F16:
        limit = np.float32(LARGEST_HALF)
        for i in range(size):
            clamped = max(min(head[i], limit), -limit)
            float16s(out)[first + i * stride] = half_bits(clamped + head[i] * zero)
    elif op.format == records.BF16:
        for i in range(size):
            bits = word_bits(head[i])
            float16s(out)[first + i * stride] = bits + 0x7FFF + (bits >> 16 & 1) >> 16
    elif op.format == records.QUANTIZED:
        largest, nan = np.float32(1e-30), zero
        for i in range(size):
            largest = max(largest, abs(head[i]))
            nan += head[i] * zero
        scale[0] = largest / np.float32(127) + nan
        for i in range(size):
            int8s(out)[first + i * stride] = np.int32(np.rint(head[i] / scale[0]))
    else:
        for i in range(size):
            floats(out)[first + i * stride] = head[i]
