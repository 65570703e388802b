"""Embedding lookup, RMS and layer norm, and activations in Triton. They compute in float32."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.cuda.inputs import Inputs
from minivllm.kernels.cuda.quantized_weight import QuantizedWeight, dequantize
from minivllm.kernels.ops import Activation

Norm = tuple[Tensor, Tensor | None, float, bool]  # weight, bias, epsilon, and whether centred

COLUMNS = tl.constexpr(1024)  # for each program, where a row needs no sum
GELU_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def embed(
    inputs: Inputs,
    by_token: Tensor | QuantizedWeight,
    by_position: Tensor | QuantizedWeight | None,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    width = by_token.inputs if isinstance(by_token, QuantizedWeight) else by_token.shape[1]
    out = inputs.sampled.new_empty(inputs.rows, width, dtype=dtype)
    _add_rows(out, by_token, inputs.parts["tokens"], inputs.sampled, scale, accumulate=False)
    if by_position is not None:
        _add_rows(out, by_position, inputs.parts["positions"], inputs.sampled, 1, accumulate=True)
    return out


def _add_rows(
    out: Tensor,
    table: Tensor | QuantizedWeight,
    ids: Tensor,
    sampled: Tensor,
    scale: float,
    accumulate: bool,
) -> None:
    stored: tuple[object, ...] = (table, None, None)
    if isinstance(table, QuantizedWeight):
        assert table.gains is None, "only a projection's inputs can be rotated"
        stored = (table.planes, table.order, table.layout)
    rows, width = out.shape
    _embed[rows, triton.cdiv(width, COLUMNS.value)](
        ids, sampled, out, *stored, width, float(scale), accumulate
    )


@triton.jit
def _embed(
    ids: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    LAYOUT: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """`table` is floats, or with a LAYOUT the planes of a quantized one."""
    row = tl.program_id(0).to(tl.int64)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = column < SIZE
    token = tl.load(ids + row)
    if token < 0:  # the host does not have it yet
        token = tl.load(sampled + (-1 - token))
    index = tl.zeros([1, 1], tl.int64) + token
    if LAYOUT is None:
        x = tl.load(table + index * SIZE + column, real).to(tl.float32) * SCALE
    else:
        x = dequantize(table, LAYOUT, index, index >= 0, tl.program_id(1), COLUMNS) * SCALE
    if order is not None:
        column = tl.load(order + column, real, other=0)
    if ACCUMULATE:
        x += tl.load(out + row * SIZE + column, real).to(tl.float32)
        tl.debug_barrier()  # no thread may write before all have read
    tl.store(out + row * SIZE + column, x, real)


def normalize(x: Tensor, norm: Norm, out: Tensor, size: int, accumulate: bool = False) -> Tensor:
    """Normalize each run of `size` columns by itself, as far as the norm has weights."""
    weight, bias, epsilon, centred = norm
    width = triton.next_power_of_2(size)
    _normalize[len(x), len(weight) // size](
        *(x, x.stride(0), weight, bias, out, out.stride(0), epsilon),
        SIZE=size,
        WIDTH=width,
        CENTRED=centred,
        ACCUMULATE=accumulate,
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
    out_stride: tl.constexpr,
    epsilon: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    real = tl.arange(0, WIDTH) < SIZE
    column = tl.program_id(1) * SIZE + tl.arange(0, WIDTH)
    x = tl.load(rows + row * stride + column, real, other=0).to(tl.float32)
    if CENTRED:
        x = tl.where(real, x - tl.sum(x, 0) / SIZE, 0)
    x *= tl.rsqrt(tl.sum(x * x, 0) / SIZE + epsilon) * tl.load(weight + column, real)
    if bias is not None:
        x += tl.load(bias + column, real)
    if ACCUMULATE:
        x += tl.load(out + row * out_stride + column, real).to(tl.float32)
        tl.debug_barrier()  # no thread may write before all have read
    tl.store(out + row * out_stride + column, x, real)


def activate(x: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    """Apply the activation. A gated row has its gates first, then the values that they multiply."""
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
