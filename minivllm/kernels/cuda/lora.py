"""LoRA's two thin products, as in Punica: shrink each row to its adapter's rank, then expand it.

A program takes a tile of rows that have one adapter, and finds its matrices in a table on the
device. So a CUDA graph stays right when adapters come and go.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels import adapter_tiles
from minivllm.kernels.cuda.inputs import ADAPTER_TILE, AdaptedRows
from minivllm.kernels.ops import MAX_ADAPTERS, MAX_RANK, LowRank

# One adapter's entry for one module. The first two are addresses.
DOWN, UP, RANK, COLUMN, OUTPUTS, WORDS = map(tl.constexpr, range(6))
SLOT, FIRST, COUNT, TILE_WORDS = map(tl.constexpr, range(adapter_tiles.WORDS + 1))
ROWS, RANKS, DEPTH, COLUMNS = map(tl.constexpr, (ADAPTER_TILE, 16, 128, 128))  # of a program's step
INNER = tl.constexpr(MAX_RANK)


class AdapterTable:
    """The adapters of one linear layer."""

    def __init__(self, first: Sequence[LowRank], place: torch.device) -> None:
        shape = (1 + MAX_ADAPTERS, len(first), WORDS.value)
        self.entries = torch.zeros(shape, dtype=torch.int64, device=place)
        self.widest = max(len(update.up) for update in first)
        self.updates: dict[int, list[LowRank]] = {}  # by slot; the entries hold only addresses

    def set(self, slot: int, updates: Sequence[LowRank], dtype: torch.dtype) -> None:
        placed, entries = [], []
        column = 0
        for update in updates:
            down, up = (each.to(self.entries.device, dtype).contiguous() for each in update)
            placed.append(LowRank(down, up))
            entries.append([down.data_ptr(), up.data_ptr(), len(down), column, len(up)])
            column += len(up)
        self.entries[slot] = torch.tensor(entries)
        self.updates[slot] = placed


def add_adapters(y: Tensor, x: Tensor, table: AdapterTable, adapted: AdaptedRows) -> Tensor:
    """Add to each row of `y` what its adapter makes of that row of `x`."""
    modules = table.entries.shape[1]
    inner = x.new_empty(len(x), modules, MAX_RANK)
    tiles = min(len(x), MAX_ADAPTERS + len(x) // ADAPTER_TILE)  # the spare ones return at once
    shared = (inner, table.entries, *adapted, modules)
    _shrink[tiles, modules](x, x.stride(0), x.shape[1], *shared)
    _expand[tiles, modules, triton.cdiv(table.widest, COLUMNS.value)](y, y.stride(0), *shared)
    return y


@triton.jit
def _locate(
    entries: tl.tensor, tiles: tl.tensor, rows: tl.tensor, MODULES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's entry, its rows, and which of those are real."""
    tile = tiles + TILE_WORDS * tl.program_id(0)
    real = tl.arange(0, ROWS) < tl.load(tile + COUNT)
    row = tl.load(rows + tl.load(tile + FIRST) + tl.arange(0, ROWS), real, other=0)
    entry = entries + (tl.load(tile + SLOT) * MODULES + tl.program_id(1)) * WORDS
    return entry, row.to(tl.int64)[:, None], real[:, None]


@triton.jit
def _shrink(
    x: tl.tensor,
    stride: tl.constexpr,
    INPUTS: tl.constexpr,
    inner: tl.tensor,
    entries: tl.tensor,
    tile_count: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    MODULES: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(tile_count):
        return
    entry, row, real = _locate(entries, tiles, rows, MODULES)
    down = tl.load(entry + DOWN).to(tl.pointer_type(x.dtype.element_ty))
    rank = tl.load(entry + RANK).to(tl.int32)
    for first in range(0, rank, RANKS):
        column = (first + tl.arange(0, RANKS))[None, :]
        sums = tl.zeros([ROWS, RANKS], tl.float32)
        for begin in range(0, INPUTS, DEPTH):
            depth = begin + tl.arange(0, DEPTH)
            a = tl.load(
                x + row * stride + depth[None, :], real & (depth < INPUTS)[None, :], other=0
            )
            stored = (column < rank) & (depth < INPUTS)[:, None]
            b = tl.load(down + column * INPUTS + depth[:, None], stored, other=0)
            sums = tl.dot(a, b, sums, input_precision="ieee")
        tl.store(inner + (row * MODULES + tl.program_id(1)) * INNER + column, sums, real)


@triton.jit
def _expand(
    y: tl.tensor,
    stride: tl.constexpr,
    inner: tl.tensor,
    entries: tl.tensor,
    tile_count: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    MODULES: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(tile_count):
        return
    entry, row, real = _locate(entries, tiles, rows, MODULES)
    rank, outputs = tl.load(entry + RANK).to(tl.int32), tl.load(entry + OUTPUTS)
    if (rank == 0) | (tl.program_id(2) * COLUMNS >= outputs):
        return
    up = tl.load(entry + UP).to(tl.pointer_type(y.dtype.element_ty))
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    own = inner + (row * MODULES + tl.program_id(1)) * INNER
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, rank, RANKS):
        depth = first + tl.arange(0, RANKS)
        a = tl.load(own + depth[None, :], real, other=0)
        stored = (column < outputs) & (depth < rank)[:, None]
        b = tl.load(up + column * rank + depth[:, None], stored, other=0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    address = y + row * stride + tl.load(entry + COLUMN) + column
    sums += tl.load(address, real & (column < outputs)).to(tl.float32)
    tl.debug_barrier()  # no thread may write before all have read
    tl.store(address, sums, real & (column < outputs))
