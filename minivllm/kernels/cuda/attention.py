"""Causal attention over the paged pool, with an online softmax. `tiling` explains the programs.

Runs of keys start at fixed positions, and a run that a query cannot see changes none of its bits.
So within one compiled kernel and number of splits, a query's result does not depend on its tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cuda.inputs import Inputs
from minivllm.kernels.cuda.tiling import Grid
from minivllm.kernels.interface import Attention, AttentionShape

RUN_BYTES = 16 << 10  # of keys read at once; with values and prefetching, it fits an RTX 3060
PAGE = tl.constexpr(BLOCK_SIZE)
LOG2_E = math.log2(math.e)  # scores are in base 2


def attend(
    inputs: Inputs, qkv: Tensor, keys: Tensor, values: Tensor, shape: AttentionShape, how: Attention
) -> Tensor:
    """`keys` and `values` are [block, KV head, slot, head_size], and hold this step's already."""
    out = qkv.new_empty(inputs.rows, shape.heads * shape.head_size)
    for name, grid in (("narrow", inputs.narrow), ("wide", inputs.wide)):
        if grid.tiles:
            _launch(inputs.parts, name, grid, qkv, keys, values, shape, how, out)
    return out


def _launch(
    parts: dict[str, Tensor],
    name: str,
    grid: Grid,
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    shape: AttentionShape,
    how: Attention,
    out: Tensor,
) -> None:
    width = max(16, triton.next_power_of_2(shape.head_size))
    sizes = {"HEADS": shape.heads, "SIZE": shape.head_size, "WIDTH": width}
    sums = scales = out
    if grid.splits > 1:
        pieces = (grid.rows, shape.heads, grid.splits)
        sums = qkv.new_empty(*pieces, shape.head_size, dtype=torch.float32)
        scales = qkv.new_empty(*pieces, 2, dtype=torch.float32)
    run = min(64, max(16, RUN_BYTES // (width * qkv.itemsize)))
    # Products in float32 use no tensor cores, and so twice the registers for each byte.
    heavy = grid.queries * width * qkv.itemsize**2 > 2 * RUN_BYTES
    step = [parts[key] for key in (f"count_{name}_tiles", f"{name}_tiles", "positions", "tables")]
    _attend[grid.tiles, shape.kv_heads, grid.splits](
        *(qkv, qkv.stride(0), keys, values, sums, scales, *step),
        LOG2_E * how.scale,
        WINDOW=how.window,
        CAP=LOG2_E * how.softcap,
        **sizes,
        KV_HEADS=shape.kv_heads,
        QUERIES=grid.queries,
        RUN=run,
        SPLIT=grid.splits > 1,
        num_warps=8 if heavy else 4,
        num_stages=1 if heavy else 3,
    )
    if grid.splits > 1:
        count = parts["count_narrow_rows"]
        _merge[grid.rows, shape.heads](sums, scales, out, count, **sizes, SPLITS=grid.splits)


@triton.jit
def _attend(
    qkv: tl.tensor,
    qkv_stride: tl.constexpr,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tile_count: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    scale: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    RUN: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if tile >= tl.load(tile_count):
        return
    first, tokens = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
    table, start = tables + tl.load(tiles + 3 * tile + 2), tl.load(positions + first)
    token = tl.arange(0, QUERIES) // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, QUERIES) % (HEADS // KV_HEADS)
    row, column = (first + token).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    live = (token < tokens)[:, None] & (column < SIZE)
    q = tl.load(qkv + (row * qkv_stride + head * SIZE)[:, None] + column, live, other=0)

    top = tl.full([QUERIES], -1e30, tl.float32)  # finite, for a split in which a query sees no key
    total, mixed = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, WIDTH], tl.float32)
    splits = tl.num_programs(2)
    origin = split * RUN
    if WINDOW:  # whole rounds are skipped, so that each run stays with its split
        origin += tl.maximum(start + 1 - WINDOW, 0) // (splits * RUN) * (splits * RUN)
    for begin in range(origin, start + tokens, splits * RUN):
        seen = begin + tl.arange(0, RUN)
        stored = seen < start + tokens  # later slots hold stale bits
        block = tl.load(table + seen // PAGE, stored, other=0).to(tl.int64)
        at = (((block * KV_HEADS + kv_head) * PAGE + seen % PAGE) * SIZE)[:, None] + column
        k = tl.load(keys + at, stored[:, None] & (column < SIZE), other=0)
        v = tl.load(values + at, stored[:, None] & (column < SIZE), other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAP > 0:  # CAP * tanh(scores / CAP)
            scores = CAP * (2 * tl.sigmoid(tl.maximum(scores * (2 / CAP), -60)) - 1)
        age = (start + token)[:, None] - seen[None, :]
        visible = age >= 0
        if WINDOW:
            visible &= age < WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")

    place = row * HEADS + head
    if SPLIT:
        place = place * splits + split
        tl.store(scales + 2 * place, top, token < tokens)
        tl.store(scales + 2 * place + 1, total, token < tokens)
    else:
        mixed = mixed / total[:, None]
    tl.store(out + place[:, None] * SIZE + column, mixed, live)


@triton.jit
def _merge(
    sums: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(row_count):
        return
    place = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1)
    pieces, column = place * SPLITS + tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    tops, totals = tl.load(scales + 2 * pieces), tl.load(scales + 2 * pieces + 1)
    shares = tl.exp2(tops - tl.max(tops, 0))
    mixed = tl.load(
        sums + pieces[:, None] * SIZE + column[None, :], column[None, :] < SIZE, other=0
    )
    merged = tl.sum(mixed * shares[:, None], 0) / tl.sum(totals * shares, 0)
    tl.store(out + place * SIZE + column, merged, column < SIZE)
