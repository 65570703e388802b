"""Causal paged attention with an online softmax, and split-KV as in Flash-Decoding.

`tiling` explains the programs. Keys are read in chunks that start at fixed positions, and a chunk
that a query cannot see changes none of its bits. So within one compiled kernel and number of
splits, a query's result does not depend on its tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.cuda.elementwise import KEEP_NAN
from minivllm.kernels.cuda.inputs import LayerCache
from minivllm.kernels.cuda.tiling import Grid

CHUNK_BYTES = 16 << 10  # of keys read at once; with values and prefetching, it fits an RTX 3060
PAGE = tl.constexpr(BLOCK_SIZE)
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are in base 2


def attend(cache: LayerCache, qkv: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
    """The pool must hold this step's keys and values already."""
    out = qkv.new_empty(len(qkv), spec.heads * spec.head_size)
    for name, grid in zip(("decode", "prefill"), cache.grids, strict=True):
        if grid.tiles:
            _launch(cache, name, grid, qkv, spec, sinks, out)
    return out


def _launch(
    cache: LayerCache,
    name: str,
    grid: Grid,
    qkv: Tensor,
    spec: AttentionSpec,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    parts = cache.parts
    keys, values = cache.pool.layers[cache.place]  # each is [block, KV head, slot, head_size]
    width = max(16, triton.next_power_of_2(spec.head_size))
    sizes = {"HEADS": spec.heads, "SIZE": spec.head_size, "WIDTH": width}
    sums = scales = out
    if grid.splits > 1:
        partials = (grid.rows, spec.heads, grid.splits)
        sums = qkv.new_empty(*partials, spec.head_size, dtype=torch.float32)
        scales = qkv.new_empty(*partials, 2, dtype=torch.float32)
    chunk = min(64, max(16, CHUNK_BYTES // (width * qkv.itemsize)))
    # Products in float32 use no tensor cores, and so twice the registers for each byte.
    heavy = grid.queries * width * qkv.itemsize**2 > 2 * CHUNK_BYTES
    names = (f"count_{name}_tiles", f"{name}_tiles", "positions", "lookahead", "tables")
    step = [parts[key] for key in names]
    _attend[grid.tiles, spec.kv_heads, grid.splits](
        *(qkv, qkv.stride(0), keys, values, sinks, sums, scales, *step),
        LOG2_E.value * spec.scale,
        WINDOW=spec.window,
        CAP=LOG2_E.value * spec.softcap,
        **sizes,
        KV_HEADS=spec.kv_heads,
        QUERIES=grid.queries,
        CHUNK=chunk,
        SPLIT=grid.splits > 1,
        num_warps=8 if heavy else 4,
        num_stages=1 if heavy else 3,
    )
    if grid.splits > 1:
        count = parts["count_decode_rows"]
        _merge[grid.rows, spec.heads](sums, scales, out, count, **sizes, SPLITS=grid.splits)


@triton.jit
def _attend(
    qkv: tl.tensor,
    qkv_stride: tl.constexpr,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tile_count: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    lookahead: tl.tensor,
    tables: tl.tensor,
    scale: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if tile >= tl.load(tile_count):
        return
    first, tokens = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
    table = tables + tl.load(tiles + 3 * tile + 2)
    start = tl.load(positions + first)
    token = tl.arange(0, QUERIES) // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, QUERIES) % (HEADS // KV_HEADS)
    row, column = (first + token).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    live = (token < tokens)[:, None] & (column < SIZE)
    q = tl.load(qkv + (row * qkv_stride + head * SIZE)[:, None] + column, live, other=0)
    ahead = tl.load(lookahead + row, token < tokens, other=0)
    end = start + tokens + tl.load(lookahead + first + tokens - 1)

    top = tl.full([QUERIES], -1e30, tl.float32)  # finite, for a split in which a query sees no key
    total = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:  # a sink is a key with no value, which the first split has seen already
        top = tl.where(split == 0, tl.maximum(tl.load(sinks + head) * LOG2_E, top), top)
        total += tl.where(split == 0, 1.0, 0.0)
    acc = tl.zeros([QUERIES, WIDTH], tl.float32)
    splits = tl.num_programs(2)
    origin = split * CHUNK
    if WINDOW:  # whole rounds are skipped, so that each chunk stays with its split
        origin += tl.maximum(start + 1 - WINDOW, 0) // (splits * CHUNK) * (splits * CHUNK)
    for begin in range(origin, end, splits * CHUNK):
        seen = begin + tl.arange(0, CHUNK)
        stored = seen < end  # later slots hold stale bits
        if WINDOW:  # and earlier blocks may have been freed
            stored &= seen > start - WINDOW
        block = tl.load(table + seen // PAGE, stored, other=0).to(tl.int64)
        at = (((block * KV_HEADS + kv_head) * PAGE + seen % PAGE) * SIZE)[:, None] + column
        k = tl.load(keys + at, stored[:, None] & (column < SIZE), other=0)
        v = tl.load(values + at, stored[:, None] & (column < SIZE), other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAP > 0:  # CAP * tanh(scores / CAP)
            scores = CAP * (2 * tl.sigmoid(tl.maximum(scores * (2 / CAP), -60, KEEP_NAN)) - 1)
        age = (start + token)[:, None] - seen[None, :]
        visible = age >= -ahead[:, None]
        if WINDOW:
            visible &= age < WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        rescale = tl.exp2(top - higher)
        top = higher
        total = total * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

    output = row * HEADS + head
    if SPLIT:
        output = output * splits + split
        tl.store(scales + 2 * output, top, token < tokens)
        tl.store(scales + 2 * output + 1, total, token < tokens)
    else:
        acc = acc / total[:, None]
    tl.store(out + output[:, None] * SIZE + column, acc, live)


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
    output = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1)
    partials = output * SPLITS + tl.arange(0, SPLITS)
    column = tl.arange(0, WIDTH)
    tops, totals = tl.load(scales + 2 * partials), tl.load(scales + 2 * partials + 1)
    shares = tl.exp2(tops - tl.max(tops, 0))
    columns = column[None, :]
    acc = tl.load(sums + partials[:, None] * SIZE + columns, columns < SIZE, other=0)
    merged = tl.sum(acc * shares[:, None], 0) / tl.sum(totals * shares, 0)
    tl.store(out + output * SIZE + column, merged, column < SIZE)
