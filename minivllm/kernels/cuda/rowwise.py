"""Embedding lookup, and RMS and layer norm, in Triton. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.cuda.inputs import Inputs
from minivllm.kernels.cuda.linear import Linear
from minivllm.kernels.cuda.quantized_weight import QuantizedWeight, dequantize

Norm = tuple[Tensor, Tensor | None, float, bool]  # weight, bias, epsilon, and whether centred

COLUMNS = tl.constexpr(1024)  # for each program, where a row needs no sum


def embed(
    inputs: Inputs,
    by_token: Linear,
    by_position: Linear | None,
    by_type: Linear | None,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """Padding rows are NaN. They stay so through every layer, and no expert is read for them."""
    tokens = by_token.weight
    width = tokens.inputs if isinstance(tokens, QuantizedWeight) else tokens.shape[1]
    out = inputs.sampled.new_empty(inputs.rows, width, dtype=dtype)
    _add_rows(out, tokens, inputs, "tokens", scale, accumulate=False)
    for table, ids in ((by_position, "positions"), (by_type, "token_types")):
        if table is not None:
            _add_rows(out, table.weight, inputs, ids, 1, accumulate=True)
    return out


def _add_rows(
    out: Tensor,
    table: Tensor | QuantizedWeight,
    inputs: Inputs,
    ids: str,
    scale: float,
    accumulate: bool,
) -> None:
    stored: tuple[object, ...] = (table, None, None)
    if isinstance(table, QuantizedWeight):
        assert table.gains is None, "only a projection's inputs can be rotated"
        stored = (table.planes, table.order, table.layout)
    rows, width = out.shape
    step = (inputs.parts["count_rows"], inputs.parts[ids], inputs.sampled)
    _embed[rows, triton.cdiv(width, COLUMNS.value)](
        *step, out, *stored, width, float(scale), accumulate
    )


@triton.jit
def _embed(
    row_count: tl.tensor,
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
    if row >= tl.load(row_count):
        tl.store(out + row * SIZE + column, tl.full([1, COLUMNS], float("nan"), tl.float32), real)
        return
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
