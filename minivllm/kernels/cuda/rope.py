"""RoPE fused with the write to the KV cache (vLLM's `rotary_embedding` and `reshape_and_cache`).

Queries are rotated in place. Keys are rotated on their way to the cache, and values only copied.
A layer that shares an earlier one's cache has only queries.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE, ROPE_AXES
from minivllm.kernels.cache_spec import AttentionSpec, EncoderAttentionSpec
from minivllm.kernels.cuda.inputs import LayerCache, Parts
from minivllm.kernels.cuda.kv_pool import MAX_CODE, pointers

HEADS_PER_PROGRAM = 16
AXES, PAGE, LARGEST = map(tl.constexpr, (ROPE_AXES, BLOCK_SIZE, MAX_CODE))


def rotate_and_store(cache: LayerCache, qkv: Tensor, spec: AttentionSpec) -> None:
    keys, values = cache.pool.layers[cache.place]
    rope = cache.pool.ropes[spec.rope] if spec.rope else None
    axes = _on_device(spec.rope_axes, qkv.device) if spec.rope_axes else None
    sizes = spec.heads, 0 if spec.shared else spec.kv_heads, spec.head_size
    pool = (*pointers(keys), *pointers(values), keys.shape[2], cache.parts["blocks"])
    _launch(cache.parts, qkv, pool, rope, axes, *sizes)


def rotate(parts: Parts, qkv: Tensor, spec: EncoderAttentionSpec, rope: Tensor) -> None:
    """Rotate an encoder's queries and keys in place: to the kernel, they are all queries."""
    unused = (qkv, None, qkv, None, 0, parts["positions"])
    table = rope.view(-1, spec.head_size)
    _launch(parts, qkv, unused, table, None, 2 * spec.heads, 0, spec.head_size)


@functools.cache
def _on_device(axes: tuple[int, ...], place: torch.device) -> Tensor:
    """Copied by the run that comes before a graph's capture, and then kept for the graph."""
    return torch.tensor(axes, dtype=torch.int32, device=place)


def _launch(
    parts: Parts,
    qkv: Tensor,
    cache: tuple[object, ...],
    rope: Tensor | None,
    axes: Tensor | None,
    heads: int,
    kv_heads: int,
    size: int,
) -> None:
    _rotate_and_store[len(qkv), triton.cdiv(heads + 2 * kv_heads, HEADS_PER_PROGRAM)](
        *(qkv, qkv.stride(0), *cache, rope, axes),
        *(parts["count_rows"], parts["positions"], parts["rope_shifts"]),
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        ROTARY=0 if rope is None else rope.shape[1],
        HALF_WIDTH=triton.next_power_of_2(triton.cdiv(size, 2)),
        GROUP=HEADS_PER_PROGRAM,
    )


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    qkv_stride: tl.constexpr,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    blocks: tl.tensor,
    rope: tl.tensor,
    axes: tl.tensor,
    row_count: tl.tensor,
    positions: tl.tensor,
    shifts: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(row_count):  # padding: its block is an earlier step's
        return
    position = tl.load(positions + row)
    block = tl.load(blocks + row).to(tl.int64)
    head = (tl.program_id(1) * GROUP + tl.arange(0, GROUP))[:, None]
    column = tl.arange(0, HALF_WIDTH)[None, :]
    half = (SIZE + 1) // 2
    in_first, in_second = column < half, column < SIZE // 2
    rotated = column < ROTARY // 2
    first, second = column, column + half
    if ROTARY % SIZE:  # the part that is rotated is cut in two, and so is the rest
        first = tl.where(rotated, column, column + ROTARY // 2)
        second = tl.where(rotated, column + ROTARY // 2, column + half)
    is_query = head < HEADS
    is_head = head < HEADS + 2 * KV_HEADS
    is_value = is_head & (head >= HEADS + KV_HEADS)
    is_key = is_head & ~is_query & ~is_value

    source = qkv + row * qkv_stride + head * SIZE
    a = tl.load(source + first, is_head & in_first, other=0).to(tl.float32)
    b = tl.load(source + second, is_head & in_second, other=0).to(tl.float32)
    if rope is not None:
        angles = rope + position * ROTARY + column
        if axes is not None:
            angles += (
                tl.load(shifts + row * AXES + tl.load(axes + column, rotated, other=0)) * ROTARY
            )
        cos = tl.where(is_value, 1.0, tl.load(angles, rotated, other=1))
        sin = tl.where(is_value, 0.0, tl.load(angles + ROTARY // 2, rotated, other=0))
        a, b = a * cos - b * sin, b * cos + a * sin
        tl.debug_barrier()  # with small heads several threads hold one element, and one writes it
        tl.store(source + first, a, is_query & in_first)
        tl.store(source + second, b, is_query & in_second)

    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    page = (block * KV_HEADS + kv_head) * PAGE_SIZE
    if key_scales is not None:
        scale = tl.max(tl.maximum(tl.abs(a), tl.abs(b)), 1)[:, None] / LARGEST
        tl.store(key_scales + (page + PAGE * SIZE) // 4 + position % PAGE, scale, is_key)
        tl.store(value_scales + (page + PAGE * SIZE) // 4 + position % PAGE, scale, is_value)
        a = tl.floor(a / tl.maximum(scale, 1e-30) + 0.5)
        b = tl.floor(b / tl.maximum(scale, 1e-30) + 0.5)
    at = page + position % PAGE * SIZE
    tl.store(keys + at + first, a, is_key & in_first)
    tl.store(keys + at + second, b, is_key & in_second)
    tl.store(values + at + first, a, is_value & in_first)
    tl.store(values + at + second, b, is_value & in_second)
