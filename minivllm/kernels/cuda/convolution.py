"""A causal convolution of each channel. A block keeps its tokens' inputs, in float32."""

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.cache_spec import ConvSpec
from minivllm.kernels.cuda.elementwise import activated
from minivllm.kernels.cuda.inputs import CudaBatch
from minivllm.kernels.cuda.rope import PAGE
from minivllm.kernels.ops import Activation

ROWS, CHANNELS = tl.constexpr(8), tl.constexpr(128)  # for each program


def convolve(
    batch: CudaBatch, x: Tensor, weight: Tensor, spec: ConvSpec, activation: Activation | None
) -> Tensor:
    cache = batch.cache(spec)
    pool = cache.pool.states[cache.place]
    out = x.new_empty(len(x), spec.channels)
    step = ("count_rows", "positions", "span_offsets", "blocks", "previous_blocks")
    _convolve[triton.cdiv(len(x), ROWS.value), triton.cdiv(spec.channels, CHANNELS.value)](
        *(x, x.stride(0), weight, pool, pool.stride(0), out),
        *(cache.parts[name] for name in step),
        SIZE=spec.channels,
        TAPS=spec.taps,
        ACTIVATION=activation,
    )
    return out


@triton.jit
def _convolve(
    x: tl.tensor,
    stride: tl.constexpr,
    weight: tl.tensor,
    pool: tl.tensor,
    pool_stride: tl.constexpr,
    out: tl.tensor,
    row_count: tl.tensor,
    positions: tl.tensor,
    span_offsets: tl.tensor,
    blocks: tl.tensor,
    previous_blocks: tl.tensor,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Only inputs from before a row's span are read from the pool, so none is being written."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    real_row = row < tl.load(row_count)
    real = real_row & (channel < SIZE)
    position = tl.load(positions + row, real_row, other=0)
    offset = tl.load(span_offsets + row, real_row, other=0)
    block = tl.load(blocks + row, real_row, other=0).to(tl.int64)
    previous = tl.load(previous_blocks + row, real_row, other=0).to(tl.int64)

    total = tl.load(weight + TAPS * SIZE + channel, channel < SIZE)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        value = tl.load(x + (row - back) * stride + channel, real & (back <= offset)).to(tl.float32)
        home = tl.where(position % PAGE >= back, block, previous)
        slot = pool + home * pool_stride + (position + PAGE - back) % PAGE * SIZE + channel
        if tap < TAPS - 1:
            kept = tl.load(slot, real & (back > offset) & (back <= position), other=0)
            value = tl.where(back <= offset, value, kept)
        else:
            tl.store(slot, value, real & (block >= 0))
        total = tl.fma(value, tl.load(weight + tap * SIZE + channel, channel < SIZE), total)
    tl.store(out + row * SIZE + channel, activated(total, ACTIVATION), real)
