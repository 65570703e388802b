"""Matmul with float weights: by cuBLAS, or by a batch-invariant Triton kernel.

cuBLAS picks its algorithm, and so its order of summation, by the number of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.cuda.routing import RowGroups, find_tile

TILE = tl.constexpr(64)  # rows and columns of the output
FEW_ROWS = 16  # a tile's rows, for experts that have no more on average
DEPTH_BYTES = 128


def by_cublas(x: Tensor, weight: Tensor, bias: Tensor | None, add_to: Tensor | None) -> Tensor:
    if add_to is None:
        return torch.nn.functional.linear(x, weight, bias)
    add_to.addmm_(x, weight.t())
    return add_to if bias is None else add_to.add_(bias)


def in_fixed_order(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    add_to: Tensor | None,
    groups: RowGroups,
    deterministic: bool,
) -> Tensor:
    """If `deterministic`, one compiled kernel serves every batch."""
    outputs = len(weight) // groups.experts
    out = x.new_empty(groups.pairs, outputs) if add_to is None else add_to
    rows = FEW_ROWS if groups.mean_size <= FEW_ROWS and not deterministic else TILE.value
    _product[groups.tiles(rows), triton.cdiv(outputs, TILE.value)](
        *(x, x.stride(0), weight, bias, out, out.stride(0), *groups.arguments(x)),
        ROWS=rows,
        OUTPUTS=outputs,
        INPUTS=weight.shape[1],
        DEPTH=DEPTH_BYTES // x.itemsize,
        ACCUMULATE=add_to is not None,
        num_stages=5,
        maxnreg=255,  # left to itself, ptxas spills a few for sm_120, to fit more programs
    )
    return out


@triton.jit(do_not_specialize=["rows"])  # one compiled kernel, whatever the batch
def _product(
    x: tl.tensor,
    x_stride: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.constexpr,
    rows: int,
    counts: tl.tensor,
    members: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_WIDTH: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    expert, pair, real_pair = find_tile(rows, counts, members, EXPERTS, EXPERTS_WIDTH, ROWS)
    if expert >= EXPERTS:
        return
    row, real_row = pair[:, None], real_pair[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    output, real = expert * OUTPUTS + column, column < OUTPUTS
    inputs = x + row // PAIRS_PER_INPUT * x_stride
    sums = tl.zeros([ROWS, TILE], tl.float32)
    for begin in range(0, INPUTS, DEPTH):
        across = (begin + tl.arange(0, DEPTH))[None, :]
        down = (begin + tl.arange(0, DEPTH))[:, None]
        a = tl.load(inputs + across, real_row & (across < INPUTS), other=0)
        b = tl.load(weight + output * INPUTS + down, real & (down < INPUTS), other=0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    write_sums(sums, bias, output, real, out + row * out_stride + column, real_row, ACCUMULATE)


@triton.jit
def write_sums(
    sums: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    real_column: tl.tensor,
    address: tl.tensor,
    real_row: tl.tensor,
    ACCUMULATE: tl.constexpr,
) -> None:
    if bias is not None:
        sums += tl.load(bias + column, real_column).to(tl.float32)
    if ACCUMULATE:
        sums += tl.load(address, real_row & real_column).to(tl.float32)
        tl.debug_barrier()  # no thread may write before all have read
    tl.store(address, sums, real_row & real_column)
