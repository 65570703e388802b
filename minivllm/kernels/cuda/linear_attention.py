"""The gated delta rule and Mamba-2's scan, a token at a time, with the state in registers.

A *lane* is one value of one head. Its state is `key_size` floats, and depends on no other lane's.
A program takes some lanes of one span. It loads the state after the previous block, replays the
tokens that the span's first block already has, and goes on through the span. Replaying repeats the
very operations of the first time, so the bits do not depend on where a sequence is cut.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cache_spec import RecurrentSpec
from minivllm.kernels.cuda.elementwise import activated
from minivllm.kernels.cuda.inputs import CudaBatch
from minivllm.kernels.cuda.rope import PAGE

STATE_TILE = 4096  # floats for each program
LENGTH_EPSILON = tl.constexpr(1e-6)


class Block(NamedTuple):
    """What a block keeps. Each is a view of the pool, from where that part begins."""

    state: Tensor  # [lane, key_size]
    keys: Tensor  # [slot, key head, key_size]
    updates: Tensor  # [slot, lane]
    decays: Tensor  # [slot, head]


class Prepared(NamedTuple):
    """What all the lanes of a head share, in float32, with a row for each token."""

    queries: Tensor
    keys: Tensor
    decays: Tensor
    rates: Tensor  # what an update is multiplied by


def attend(
    batch: CudaBatch, qkv: Tensor, gates: Tensor, weight: Tensor, spec: RecurrentSpec
) -> Tensor:
    cache = batch.cache(spec)
    parts, pool = cache.parts, cache.pool.states[cache.place]
    keys, lanes = spec.key_heads * spec.key_size, spec.heads * spec.value_size
    block = _block(pool, [lanes * spec.key_size, BLOCK_SIZE * keys, BLOCK_SIZE * lanes])
    widths = (keys, keys, spec.heads, spec.heads)
    prepared = Prepared._make(qkv.new_empty(len(qkv), n, dtype=torch.float32) for n in widths)
    query, key, value = (qkv[:, start:] for start in spec.columns)
    width = triton.next_power_of_2(spec.key_size)
    places = (parts["positions"], parts["blocks"])
    common = (qkv.stride(0), weight, prepared, block, pool.stride(0), *places)
    sizes = {"HEADS": spec.heads, "KEY_HEADS": spec.key_heads, "SIZE": spec.key_size}
    sizes |= {"WIDTH": width, "DELTA": spec.rule == "delta"}
    _prepare[(len(qkv),)](
        *(query, key, *common, parts["count_rows"], gates, gates.stride(0), gates.shape[1]),
        **sizes,
        HEADS_WIDTH=triton.next_power_of_2(spec.heads),
        KEY_HEADS_WIDTH=triton.next_power_of_2(spec.key_heads),
    )
    out = qkv.new_empty(len(qkv), lanes)
    tile = min(triton.next_power_of_2(lanes), max(1, STATE_TILE // width))
    _recur[batch.inputs.sequences, triton.cdiv(lanes, tile)](
        *(value, *common, parts["previous_blocks"], parts["count_spans"], parts["spans"], out),
        **sizes,
        VALUE_SIZE=spec.value_size,
        TILED=spec.tiled,
        LANES=tile,
        enable_fp_fusion=False,  # or the compiler could round each copy of a loop in its own way
    )
    return out


def _block(pool: Tensor, sizes: list[int]) -> Block:
    """`sizes` are those of all its parts but the last."""
    return Block._make(pool[:, sum(sizes[:part]) :] for part in range(len(sizes) + 1))


@triton.jit
def _prepare(
    queries: tl.tensor,
    keys: tl.tensor,
    stride: tl.constexpr,
    weight: tl.tensor,
    prepared: Prepared,
    pool: Block,
    pool_stride: tl.constexpr,
    positions: tl.tensor,
    blocks: tl.tensor,
    row_count: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.constexpr,
    GATES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    DELTA: tl.constexpr,
    HEADS_WIDTH: tl.constexpr,
    KEY_HEADS_WIDTH: tl.constexpr,
) -> None:
    """Do all that needs no state, for every row at once."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(row_count):
        return
    block, slot = tl.load(blocks + row).to(tl.int64), tl.load(positions + row) % PAGE
    key_head, column = tl.arange(0, KEY_HEADS_WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    at, real = key_head * SIZE + column, (key_head < KEY_HEADS) & (column < SIZE)
    query = tl.load(queries + row * stride + at, real, other=0).to(tl.float32)
    key = tl.load(keys + row * stride + at, real, other=0).to(tl.float32)
    head = tl.arange(0, HEADS_WIDTH)
    is_head = head < HEADS
    own_gates = gates + row * gates_stride + head
    dt = tl.load(own_gates + (GATES - HEADS), is_head, other=0).to(tl.float32)
    rate = _softplus(dt + tl.load(weight + HEADS + head, is_head, other=0))
    decay = tl.exp(rate * tl.load(weight + head, is_head, other=0))
    if DELTA:
        query *= tl.rsqrt((tl.sum(query * query, 1)[:, None] + LENGTH_EPSILON) * SIZE)
        key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] + LENGTH_EPSILON)
        rate = activated(tl.load(own_gates, is_head, other=0).to(tl.float32), "sigmoid")
    tl.store(prepared.queries + row * (KEY_HEADS * SIZE) + at, query, real)
    tl.store(prepared.keys + row * (KEY_HEADS * SIZE) + at, key, real)
    tl.store(prepared.decays + row * HEADS + head, decay, is_head)
    tl.store(prepared.rates + row * HEADS + head, rate, is_head)
    if block >= 0:
        tl.store(pool.keys + block * pool_stride + slot * (KEY_HEADS * SIZE) + at, key, real)
        tl.store(pool.decays + block * pool_stride + slot * HEADS + head, decay, is_head)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1  # their ratio puts back what the logarithm's argument has lost
    return tl.maximum(x, 0) + tl.where(rounded > 0, tl.log(1 + small) * small / rounded, small)


@triton.jit
def _recur(
    values: tl.tensor,
    stride: tl.constexpr,
    weight: tl.tensor,
    prepared: Prepared,
    pool: Block,
    pool_stride: tl.constexpr,
    positions: tl.tensor,
    blocks: tl.tensor,
    previous_blocks: tl.tensor,
    span_count: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    DELTA: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * SIZE
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    span = tl.program_id(0)
    if span >= tl.load(span_count):
        return
    first, length = tl.load(spans + 2 * span).to(tl.int64), tl.load(spans + 2 * span + 1)
    start = tl.load(positions + first)
    lane = (tl.program_id(1) * LANES + tl.arange(0, LANES))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    if VALUE_SIZE % LANES == 0:  # its lanes are of one head, whose key is then loaded only once
        head = tl.program_id(1) * LANES // VALUE_SIZE
    else:
        head = tl.minimum(lane // VALUE_SIZE, HEADS - 1)
    key_at = (head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)) * SIZE + column
    is_lane, in_key = lane < VALUES, column < SIZE
    state_at, in_state = lane * SIZE + column, is_lane & in_key

    home = tl.load(previous_blocks + first).to(tl.int64) * pool_stride
    state = tl.load(pool.state + home + state_at, in_state & (start >= PAGE), other=0)
    home = tl.load(blocks + first).to(tl.int64) * pool_stride
    for done in range(start % PAGE):
        key = tl.load(pool.keys + home + done * KEYS + key_at, in_key, other=0)
        update = tl.load(pool.updates + home + done * VALUES + lane, is_lane, other=0)
        state = tl.fma(update, key, state * tl.load(pool.decays + home + done * HEADS + head))

    skip = tl.load(weight + 2 * HEADS + head)
    for token in range(length):
        row, slot = first + token, (start + token) % PAGE
        block = tl.load(blocks + row).to(tl.int64)
        query = tl.load(prepared.queries + row * KEYS + key_at, in_key, other=0)
        key = tl.load(prepared.keys + row * KEYS + key_at, in_key, other=0)
        value = tl.load(values + row * stride + lane, is_lane, other=0).to(tl.float32)
        rate = tl.load(prepared.rates + row * HEADS + head)
        state *= tl.load(prepared.decays + row * HEADS + head)
        update = rate * (value - tl.sum(state * key, 1)[:, None] if DELTA else value)
        state = tl.fma(update, key, state)
        result = tl.sum(state * query, 1)[:, None]
        tl.store(out + row * VALUES + lane, result if DELTA else result + skip * value, is_lane)
        if block >= 0:
            tl.store(pool.updates + block * pool_stride + slot * VALUES + lane, update, is_lane)
            if slot == PAGE - 1:
                tl.store(pool.state + block * pool_stride + state_at, state, in_state)
