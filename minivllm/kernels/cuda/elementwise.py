"""Activations, gates, scaling and the sum over a row's experts. They compute in float32."""

import math
from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels import ops
from minivllm.kernels.ops import Activation

TILE = 1024  # values for each program
GELU_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))
KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)  # by default a bound would replace it
SQRT_HALF = tl.constexpr(math.sqrt(0.5))
SWIGLU_ALPHA, SWIGLU_LIMIT = tl.constexpr(ops.SWIGLU_ALPHA), tl.constexpr(ops.SWIGLU_LIMIT)


def activate(
    x: Tensor,
    activation: Activation | None,
    values: Tensor | None = None,
    residual: Tensor | None = None,
    factor: float = 1,
) -> Tensor:
    """Return activation(x) * values * factor. One column of `x` serves all those of `values`."""
    shape = x.shape if values is None else values.shape
    out = x.new_empty(shape) if residual is None else residual
    return _launch(x, activation, values, factor, out, accumulate=residual is not None)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """In place, so that logits keep their aligned rows."""
    return _launch(x, "soft_cap", None, cap, x, accumulate=False)


def weighted_sum(outputs: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
    """Add up each row's pairs, in the order of their rank."""
    rows, top_k = shares.shape
    out = outputs.new_empty(rows, outputs.shape[1]) if residual is None else residual
    grid, tile = _tiles(out)
    _weighted_sum[grid](
        *(outputs, outputs.stride(0), shares, out, out.stride(0), rows, *tile),
        TOP_K=top_k,
        ACCUMULATE=residual is not None,
    )
    return out


def _launch(
    x: Tensor,
    activation: Activation | Literal["soft_cap"] | None,
    values: Tensor | None,
    factor: float,
    out: Tensor,
    accumulate: bool,
) -> Tensor:
    grid, tile = _tiles(out)
    _activate[grid](
        *(x, x.stride(0), values, 0 if values is None else values.stride(0)),
        *(out, out.stride(0), float(factor), len(out), *tile),
        ACTIVATION=activation,
        ONE_COLUMN=x.shape[1] == 1,
        ACCUMULATE=accumulate,
    )
    return out


def _tiles(out: Tensor) -> tuple[tuple[int, int], tuple[int, int, int]]:
    """Return the grid, and the SIZE, ROWS and COLUMNS that `_locate` takes."""
    size = out.shape[1]
    columns = min(TILE, triton.next_power_of_2(size))
    rows = TILE // columns
    return (triton.cdiv(len(out), rows), triton.cdiv(size, columns)), (size, rows, columns)


@triton.jit
def _locate(
    rows: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row, column, (row < rows) & (column < SIZE)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * SQRT_HALF))
    elif ACTIVATION is not None:  # each is a sigmoid, or x times one
        z = x
        if ACTIVATION == "gelu_tanh":
            z = (x + 0.044715 * x * x * x) * GELU_SCALE
        if ACTIVATION == "swiglu_oai":
            x = tl.minimum(x, SWIGLU_LIMIT, KEEP_NAN)
            z = x * SWIGLU_ALPHA
        x = (1.0 if ACTIVATION == "sigmoid" else x) / (1 + tl.exp(-tl.maximum(z, -60, KEEP_NAN)))
    return x


@triton.jit(do_not_specialize=["rows"])
def _activate(
    inputs: tl.tensor,
    stride: tl.constexpr,
    values: tl.tensor,
    values_stride: tl.constexpr,
    out: tl.tensor,
    out_stride: tl.constexpr,
    factor: float,
    rows: int,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ONE_COLUMN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    row, column, real = _locate(rows, SIZE, ROWS, COLUMNS)
    x = tl.load(inputs + row * stride + column * (0 if ONE_COLUMN else 1), real).to(tl.float32)
    if ACTIVATION == "soft_cap":  # tanh(x / factor)
        x = 2 * activated(2 * x / factor, "sigmoid") - 1
    else:
        x = activated(x, ACTIVATION)
    if values is not None:
        value = tl.load(values + row * values_stride + column, real).to(tl.float32)
        if ACTIVATION == "swiglu_oai":
            value = (
                tl.minimum(tl.maximum(value, -SWIGLU_LIMIT, KEEP_NAN), SWIGLU_LIMIT, KEEP_NAN) + 1
            )
        x *= value
    _write(x * factor, out + row * out_stride + column, real, ACCUMULATE)


@triton.jit(do_not_specialize=["rows"])
def _weighted_sum(
    outputs: tl.tensor,
    stride: tl.constexpr,
    shares: tl.tensor,
    out: tl.tensor,
    out_stride: tl.constexpr,
    rows: int,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOP_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    row, column, real = _locate(rows, SIZE, ROWS, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        output = tl.load(outputs + pair * stride + column, real).to(tl.float32)
        total = tl.fma(output, tl.load(shares + pair, row < rows), total)
    _write(total, out + row * out_stride + column, real, ACCUMULATE)


@triton.jit
def _write(x: tl.tensor, address: tl.tensor, real: tl.tensor, ACCUMULATE: tl.constexpr) -> None:
    if ACCUMULATE:
        x += tl.load(address, real).to(tl.float32)
    tl.debug_barrier()  # no thread may write before all have read
    tl.store(address, x, real)
