"""Operations on one row at a time: embedding, norms and activations. They compute in float32."""

import math

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.cuda.inputs import Inputs
from minivllm.kernels.interface import Activation

COLUMNS = tl.constexpr(1024)  # for each program, where a row needs no sum
GELU_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def embed(inputs: Inputs, by_token: Tensor, by_position: Tensor | None) -> Tensor:
    width, parts = by_token.shape[1], inputs.parts
    out = by_token.new_empty(inputs.rows, width)
    _embed[inputs.rows, triton.cdiv(width, COLUMNS.value)](
        by_token, by_position, parts["tokens"], inputs.sampled, parts["positions"], out, width
    )
    return out


@triton.jit
def _embed(
    by_token: tl.tensor,
    by_position: tl.tensor,
    tokens: tl.tensor,
    sampled: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    token = tl.load(tokens + row)
    if token < 0:  # the host does not have it yet
        token = tl.load(sampled + (-1 - token))
    x = tl.load(by_token + token.to(tl.int64) * SIZE + column, column < SIZE).to(tl.float32)
    if by_position is not None:
        position = tl.load(positions + row).to(tl.int64)
        x += tl.load(by_position + position * SIZE + column, column < SIZE).to(tl.float32)
    tl.store(out + row * SIZE + column, x, column < SIZE)


def normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centred: bool
) -> Tensor:
    out, width = x.new_empty(x.shape), triton.next_power_of_2(x.shape[1])
    _normalize[(len(x),)](
        *(x, x.stride(0), weight, bias, out, epsilon),
        SIZE=x.shape[1],
        WIDTH=width,
        CENTRED=centred,
        num_warps=min(16, max(1, width // 256)),
    )
    return out


@triton.jit
def _normalize(
    rows: tl.tensor,
    stride: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    x = tl.load(rows + row * stride + column, column < SIZE, other=0).to(tl.float32)
    if CENTRED:
        x = tl.where(column < SIZE, x - tl.sum(x, 0) / SIZE, 0)
    x *= tl.rsqrt(tl.sum(x * x, 0) / SIZE + epsilon) * tl.load(weight + column, column < SIZE)
    if bias is not None:
        x += tl.load(bias + column, column < SIZE)
    tl.store(out + row * SIZE + column, x, column < SIZE)


def activate(x: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    """A gated row has its gates first, then their values."""
    out = x.new_empty(len(x), x.shape[1] // 2 if gated else x.shape[1])
    grid = (len(x), triton.cdiv(out.shape[1], COLUMNS.value))
    _activate[grid](x, x.stride(0), out, out.shape[1], activation, gated)
    return out


@triton.jit
def _activate(
    rows: tl.tensor,
    stride: tl.constexpr,
    out: tl.tensor,
    SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(rows + row * stride + column, column < SIZE).to(tl.float32)
    if ACTIVATION is not None:  # both are x times a sigmoid
        z = x
        if ACTIVATION == "gelu_tanh":
            z = (x + 0.044715 * x * x * x) * GELU_SCALE
        x /= 1 + tl.exp(-tl.maximum(z, -60))
    if GATED:
        x *= tl.load(rows + row * stride + SIZE + column, column < SIZE).to(tl.float32)
    tl.store(out + row * SIZE + column, x, column < SIZE)
