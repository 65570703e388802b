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

from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.cuda.elementwise import KEEP_NAN
from minivllm.kernels.cuda.inputs import TILE_KINDS, CudaBatch, LayerCache
from minivllm.kernels.cuda.kv_pool import pointers
from minivllm.kernels.cuda.rope import PAGE, rotate_and_store
from minivllm.kernels.cuda.tiling import DECODE_TILE, MAX_SPLITS, Grid

CHUNK_BYTES = 16 << 10  # of keys read at once; with values and prefetching, it fits an RTX 3060
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are in base 2
MERGERS = tl.constexpr(DECODE_TILE)  # programs that share out a tile's queries
SPLITS = tl.constexpr(MAX_SPLITS)


def attend(batch: CudaBatch, qkv: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
    cache = batch.cache(spec)
    rotate_and_store(cache, qkv, spec)
    out = qkv.new_empty(len(qkv), spec.heads * spec.head_size)
    for kind, grid in zip(TILE_KINDS, cache.grids, strict=True):
        if grid.programs:
            _launch(cache, kind, grid, qkv, spec, sinks, out)
    return out


def _launch(
    cache: LayerCache,
    kind: str,
    grid: Grid,
    qkv: Tensor,
    spec: AttentionSpec,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    keys, values = cache.pool.layers[cache.place]
    width = max(16, triton.next_power_of_2(spec.head_size))
    sizes = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "SIZE": spec.head_size}
    sizes |= {"WIDTH": width, "QUERIES": grid.queries}
    partials = (max(1, grid.split_programs), spec.kv_heads, grid.queries)
    sums, scales = (qkv.new_empty(*partials, n, dtype=torch.float32) for n in (spec.head_size, 2))
    tiles = [cache.parts[name] for name in (f"{kind}_counts", f"{kind}_tiles")]
    chunk = min(grid.keys, max(16, CHUNK_BYTES // (width * qkv.itemsize)))
    # Products in float32 use no tensor cores, and so twice the registers for each byte.
    heavy = grid.queries * width * qkv.itemsize**2 > 2 * CHUNK_BYTES
    _attend[grid.programs, spec.kv_heads](
        *(qkv, qkv.stride(0), *pointers(keys), *pointers(values), keys.shape[2], sinks),
        *(out, sums, scales, *tiles),
        *(cache.parts[name] for name in ("positions", "lookahead", "tables")),
        LOG2_E.value * spec.scale,
        WINDOW=spec.window,
        CAP=LOG2_E.value * spec.softcap,
        **sizes,
        CHUNK=chunk,
        num_warps=8 if heavy else 4,
        num_stages=1 if heavy else 3,
    )
    if grid.split_tiles:
        _merge[grid.split_tiles, spec.kv_heads, MERGERS.value](out, sums, scales, *tiles, **sizes)


@triton.jit
def _attend(
    qkv: tl.tensor,
    qkv_stride: tl.constexpr,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    sinks: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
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
) -> None:
    program, kv_head, splits = tl.program_id(0), tl.program_id(1), tl.load(counts + 1)
    if program >= tl.load(counts) * splits:
        return
    tile, split = program // splits, program % splits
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
    origin = split * CHUNK
    if WINDOW:  # whole rounds are skipped, so that each chunk stays with its split
        origin += tl.maximum(start + 1 - WINDOW, 0) // (splits * CHUNK) * (splits * CHUNK)
    for begin in range(origin, end, splits * CHUNK):
        seen = begin + tl.arange(0, CHUNK)
        stored = seen < end  # later slots hold stale bits
        if WINDOW:  # and earlier blocks may have been freed
            stored &= seen > start - WINDOW
        block = tl.load(table + seen // PAGE, stored, other=0).to(tl.int64)
        page = (block * KV_HEADS + kv_head) * PAGE_SIZE
        k = _read(keys, key_scales, page, seen % PAGE, stored, SIZE, WIDTH).to(q.dtype)
        v = _read(values, value_scales, page, seen % PAGE, stored, SIZE, WIDTH).to(q.dtype)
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

    if splits > 1:
        partial = (program.to(tl.int64) * KV_HEADS + kv_head) * QUERIES + tl.arange(0, QUERIES)
        tl.store(scales + 2 * partial, top, token < tokens)
        tl.store(scales + 2 * partial + 1, total, token < tokens)
        tl.store(sums + partial[:, None] * SIZE + column, acc, live)
    else:
        tl.store(out + (row * HEADS + head)[:, None] * SIZE + column, acc / total[:, None], live)


@triton.jit
def _read(
    pages: tl.tensor,
    scales: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    stored: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, WIDTH)[None, :]
    at = (page + slot * SIZE)[:, None] + column
    x = tl.load(pages + at, stored[:, None] & (column < SIZE), other=0)
    if scales is not None:
        scale = tl.load(scales + (page + PAGE * SIZE) // 4 + slot, stored, other=0)
        x = x.to(tl.float32) * scale[:, None]
    return x


@triton.jit
def _merge(
    out: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, splits = tl.program_id(0), tl.program_id(1), tl.load(counts + 1)
    if (tile >= tl.load(counts)) | (splits == 1):
        return
    first, tokens = tl.load(tiles + 3 * tile).to(tl.int64), tl.load(tiles + 3 * tile + 1)
    split, column = tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    real = split < splits
    for query in range(tl.program_id(2), tokens * GROUP, MERGERS):
        partials = ((tile.to(tl.int64) * splits + split) * KV_HEADS + kv_head) * QUERIES + query
        tops = tl.load(scales + 2 * partials, real, other=-float("inf"))
        shares = tl.exp2(tops - tl.max(tops, 0))
        total = tl.sum(tl.load(scales + 2 * partials + 1, real, other=0) * shares, 0)
        inside = real[:, None] & (column < SIZE)[None, :]
        acc = tl.load(sums + partials[:, None] * SIZE + column[None, :], inside, other=0)
        output = (first + query // GROUP) * HEADS + kv_head * GROUP + query % GROUP
        merged = tl.sum(acc * shares[:, None], 0) / total
        tl.store(out + output * SIZE + column, merged, column < SIZE)
