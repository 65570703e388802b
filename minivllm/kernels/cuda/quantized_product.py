"""Matmul with quantized weights, dequantized in registers. Activations stay floats."""

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels import quantized
from minivllm.kernels.cuda.product import write_sums
from minivllm.kernels.cuda.quantized_weight import Planes, QuantizedWeight, dequantize
from minivllm.kernels.cuda.routing import RowGroups, find_tile

GROUP = tl.constexpr(quantized.GROUP)
ROTATED_GROUPS = tl.constexpr(16)  # for each program
# By the most rows that each suits: a tile's rows, outputs and bytes of depth, and its warps.
TILES = {16: (16, 32, 512, 4), 128: (64, 64, 256, 4), float("inf"): (128, 128, 128, 8)}
WGMMA_ROWS = 64  # of its first operand, which here are outputs


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    add_to: Tensor | None,
    groups: RowGroups,
    deterministic: bool,
    architecture: int,
) -> Tensor:
    """Sums run in order of depth. If `deterministic`, one compiled kernel serves every batch."""
    x = _arranged(x, weight)
    out = x.new_empty(groups.pairs, len(weight) // groups.experts) if add_to is None else add_to
    most = 128 if deterministic else next(rows for rows in TILES if groups.mean_size <= rows)
    rows, columns, depth_bytes, warps = TILES[most]
    # ptxas before 13.3 can miscompile a pipelined WGMMA whose first operand is in registers
    # (triton-lang/triton#9433). Only sm_90 has WGMMA, and float32 does not use it.
    uses_wgmma = architecture // 10 == 9 and columns >= WGMMA_ROWS and x.itemsize == 2
    _quantized_product[groups.tiles(rows), triton.cdiv(out.shape[1], columns)](
        *(x, x.stride(0), weight.planes, bias, out, out.stride(0), *groups.arguments(x)),
        LAYOUT=weight.layout,
        OUTPUTS=out.shape[1],
        INPUTS=x.shape[1],
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth_bytes // x.itemsize,
        ACCUMULATE=add_to is not None,
        num_warps=warps,
        num_stages=1 if uses_wgmma else 3,
    )
    return out


def _arranged(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """Return the activations that the codes multiply."""
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    if weight.gains is None:
        return x
    groups = len(weight.gains) // GROUP.value
    rotated = x.new_empty(len(x), len(weight.gains))
    _smooth_and_rotate[len(x), triton.cdiv(groups, ROTATED_GROUPS.value)](
        x, x.stride(0), weight.gains, rotated, x.shape[1], groups
    )
    return rotated


@triton.jit
def _smooth_and_rotate(
    rows: tl.tensor,
    stride: tl.constexpr,
    gains: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, GROUP)
    group = tl.program_id(1) * ROTATED_GROUPS + tl.arange(0, ROTATED_GROUPS)
    at = group[:, None] * GROUP + lane[None, :]
    x = tl.load(rows + row * stride + at, at < INPUTS, other=0).to(tl.float32)
    x *= tl.load(gains + at, at < INPUTS, other=0)
    shared = lane[:, None] & lane[None, :]  # a Hadamard entry is -1 if this has an odd bit count
    odd = (shared ^ shared >> 1 ^ shared >> 2 ^ shared >> 3 ^ shared >> 4) & 1
    mixed = tl.dot(x, (1 - 2 * odd).to(tl.float32), input_precision="ieee")
    tl.store(out + row * (GROUPS * GROUP) + at, mixed, at < GROUPS * GROUP)


@triton.jit(do_not_specialize=["rows"])
def _quantized_product(
    x: tl.tensor,
    x_stride: tl.constexpr,
    planes: Planes,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.constexpr,
    rows: int,
    counts: tl.tensor,
    members: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_WIDTH: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Compute the transpose, as a tensor core takes only its first operand from registers."""
    expert, pair, real_pair = find_tile(rows, counts, members, EXPERTS, EXPERTS_WIDTH, ROWS)
    if expert >= EXPERTS:
        return
    row, real_row = pair[None, :], real_pair[None, :]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    output, real = expert * OUTPUTS + column, column < OUTPUTS
    starts = x + row // PAIRS_PER_INPUT * x_stride
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for chunk in range((INPUTS + DEPTH - 1) // DEPTH):
        weight = dequantize(planes, LAYOUT, output, real, chunk, DEPTH)
        down = (chunk * DEPTH + tl.arange(0, DEPTH))[:, None]
        inputs = tl.load(starts + down, real_row & (down < INPUTS), other=0)
        sums = tl.dot(weight.to(inputs.dtype), inputs, sums, input_precision="ieee")
    write_sums(sums, bias, output, real, out + row * out_stride + column, real_row, ACCUMULATE)
