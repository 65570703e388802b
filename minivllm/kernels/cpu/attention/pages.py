"""The layout of the paged KV cache, and the kernel that fills it (vLLM's `reshape_and_cache`).

A *page* is one block's part for one layer and KV head: its keys as [head_size, BLOCK_SIZE], then
its values as [BLOCK_SIZE, padded head_size]. Both are then panels for `tile.multiply`.
"""

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cpu.matmul.tile import PANEL
from minivllm.kernels.cpu.simd.machine import Pointer, advance, floats, int32s, kernel
from minivllm.kernels.cpu.simd.records import Op, Step


def page_floats(head_size: int) -> int:
    return BLOCK_SIZE * (head_size + -(-head_size // PANEL) * PANEL)


@kernel
def padded_head(op: Op) -> int:
    return -(-op.head_size // PANEL) * PANEL


@kernel
def block_table(step: Step, span: int) -> Pointer:
    return advance(int32s(step.tables), span * step.table_stride)


@kernel
def page_address(op: Op, block: int, kv_head: int) -> int:
    size = BLOCK_SIZE * (op.head_size + padded_head(op))
    return op.kv + 4 * (block * op.block_stride + kv_head * size)


@kernel
def rotate(op: Op, head: Pointer, position: int, scale: float, out: Pointer) -> None:
    """Copy a head to `out`, scaled, with RoPE applied to its first `op.rope_size` elements."""
    factor = np.float32(scale)
    half = op.rope_size // 2
    for i in range(op.rope_size, op.head_size):
        out[i] = head[i] * factor
    angles = advance(floats(op.rope), position * op.rope_size)
    for i in range(half):
        out[i] = (head[i] * angles[i] - head[half + i] * angles[half + i]) * factor
    for i in range(half):
        out[half + i] = (head[half + i] * angles[i] + head[i] * angles[half + i]) * factor


@kernel
def store_kv(op: Op, step: Step, row: int, kv_head: int, scratch: Pointer) -> None:
    position = int32s(step.positions)[row]
    size = op.head_size
    block, slot = position // BLOCK_SIZE, position % BLOCK_SIZE
    page = floats(page_address(op, block_table(step, int32s(step.owners)[row])[block], kv_head))
    key = advance(floats(op.x), row * op.x_stride + (op.heads + kv_head) * size)
    rotate(op, key, position, 1.0, scratch)
    for i in range(size):
        page[i * BLOCK_SIZE + slot] = scratch[i]
    values = advance(page, size * BLOCK_SIZE + slot * padded_head(op))
    for i in range(size):
        values[i] = key[op.kv_heads * size + i]
