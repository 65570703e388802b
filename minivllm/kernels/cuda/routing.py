"""Choose each row's experts and sort the rows by expert, all on the device.

A *pair* is a row with one of its experts, numbered row * top_k + rank. A grouped product has an
output row for each pair. Its tiles each hold pairs of one expert, and read only that one's weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.ops import ExpertsSpec

LOGITS = 1024  # routed by each program
PAIRS = tl.constexpr(1024)  # sorted at once


@dataclass(frozen=True)
class RowGroups:
    """The rows of a product, by the weights that they meet. A dense layer has one group."""

    rows: int
    experts: int = 1
    top_k: int = 1
    counts: Tensor | None = None  # of each expert's pairs
    members: Tensor | None = None  # [experts, rows]: each expert's pairs, in rising order

    @property
    def pairs(self) -> int:
        return self.rows * self.top_k

    @property
    def mean_size(self) -> float:
        return self.pairs / self.experts

    def tiles(self, size: int) -> int:
        """Enough tiles of `size` rows for any routing. The spare ones return at once."""
        return min(self.pairs, (self.pairs + self.experts * (size - 1)) // size)

    def by_expert(self, place: torch.device) -> Iterator[tuple[int, Tensor]]:
        """Yield each expert that has pairs, with those. This waits for the device."""
        if self.counts is None or self.members is None:
            yield 0, torch.arange(self.rows, device=place)
            return
        for expert, count in enumerate(self.counts.tolist()):
            if count:
                yield expert, self.members[expert, :count].long()

    def arguments(self, x: Tensor) -> tuple[object, ...]:
        """For `find_tile`. `x` has a row for each of our rows, or for each pair."""
        width = triton.next_power_of_2(self.experts)
        return self.rows, self.counts, self.members, self.experts, width, self.pairs // len(x)


def route(logits: Tensor, spec: ExpertsSpec, scales: Tensor | None) -> tuple[RowGroups, Tensor]:
    """Also return each pair's share of its row. A row of NaN, as padding is, gets no expert."""
    rows, width = len(logits), triton.next_power_of_2(spec.count)
    chosen = logits.new_empty(rows, spec.top_k, dtype=torch.int32)
    shares = logits.new_empty(rows, spec.top_k, dtype=torch.float32)
    tile = max(1, LOGITS // width)
    _route[(triton.cdiv(rows, tile),)](
        *(logits, logits.stride(0), scales, chosen, shares, rows),
        EXPERTS=spec.count,
        WIDTH=width,
        TOP_K=spec.top_k,
        RANKS=triton.next_power_of_2(spec.top_k),
        NORMALIZE=spec.normalize,
        ROWS=tile,
    )
    counts, members = chosen.new_empty(spec.count), chosen.new_empty(spec.count, rows)
    _sort[(spec.count,)](chosen, counts, members, rows, spec.top_k)
    return RowGroups(rows, spec.count, spec.top_k, counts, members), shares


@triton.jit(do_not_specialize=["rows"])
def _route(
    all_logits: tl.tensor,
    stride: tl.constexpr,
    scales: tl.tensor,
    all_chosen: tl.tensor,
    all_shares: tl.tensor,
    rows: int,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    RANKS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    expert, ranks = tl.arange(0, WIDTH)[None, :], tl.arange(0, RANKS)[None, :]
    free = (row < rows) & (expert < EXPERTS)
    logits = tl.load(all_logits + row * stride + expert, free, other=-float("inf")).to(tl.float32)
    free &= logits == logits
    chosen = tl.full([ROWS, RANKS], EXPERTS, tl.int32)
    highest = tl.full([ROWS, RANKS], -float("inf"), tl.float32)
    for rank in range(TOP_K):
        best = tl.max(tl.where(free, logits, -float("inf")), 1)[:, None]
        winner = tl.min(tl.where(free & (logits == best), expert, EXPERTS), 1)[:, None]
        free &= expert != winner
        chosen = tl.where(ranks == rank, winner, chosen)
        highest = tl.where(ranks == rank, best, highest)
    top = tl.max(highest, 1)[:, None]
    shares = tl.exp(highest - top)
    shares /= tl.sum(shares if NORMALIZE else tl.exp(logits - top), 1)[:, None]
    if scales is not None:
        shares *= tl.load(scales + chosen, chosen < EXPERTS, other=1)
    real = (row < rows) & (ranks < TOP_K)
    tl.store(all_chosen + row * TOP_K + ranks, chosen, real)
    tl.store(all_shares + row * TOP_K + ranks, shares, real)


@triton.jit(do_not_specialize=["rows"])
def _sort(
    chosen: tl.tensor, counts: tl.tensor, members: tl.tensor, rows: int, TOP_K: tl.constexpr
) -> None:
    """Each program lists the pairs of one expert, which no row has chosen twice."""
    expert = tl.program_id(0)
    count = 0
    for begin in range(0, rows * TOP_K, PAIRS):
        pair = begin + tl.arange(0, PAIRS)
        ours = tl.load(chosen + pair, pair < rows * TOP_K, other=-1) == expert
        place = count + tl.cumsum(ours.to(tl.int32), 0) - 1
        tl.store(members + expert * rows + place, pair, ours)
        count += tl.sum(ours.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def find_tile(
    rows: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's expert, its ROWS pairs, and which of those are real.

    The expert of a spare program is EXPERTS or more.
    """
    tile = tl.program_id(0)
    if members is None:
        expert = 0
        pair = tile * ROWS + tl.arange(0, ROWS)
        real = pair < rows
    else:
        each = tl.arange(0, WIDTH)
        sizes = tl.load(counts + each, each < EXPERTS, other=0)
        tiles = (sizes + ROWS - 1) // ROWS
        before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int32), 0)
        place = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        real = place < tl.load(counts + expert, expert < EXPERTS, other=0)
        pair = tl.load(members + expert * rows + place, real, other=0)
    return expert, pair.to(tl.int64), real
