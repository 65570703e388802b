"""How quantized weights, and the 8-bit activations that they multiply, lie in memory.

Depth is cut into *blocks*, a block into *groups* of 32, and a group into *quads*: four successive
depths in one 32-bit word. For each block a panel has a header, and then its groups' codes.

    header   scales, mins, sub-mins and sub-scales, as far as there are any: each PANEL wide
    8 bits   for each quad, a vector for each half of the panel
    4 bits   for each quad one vector, whose high nibbles are the second half's
    5 or 6   as at 4 bits, after vectors that hold the remaining bits of each of those in turn
    FP8      for each depth, a byte for each column

A row of activations has, for each group, the words that are named below. For FP8 it stays
in float32, padded with zeros.
"""

import json
from typing import NamedTuple

from minivllm.kernels.cpu.matmul.tile import PANEL
from minivllm.kernels.cpu.simd.vector import AVX512, FEATURES, LANES, VNNI
from minivllm.kernels.quantized import GROUP

QUADS = GROUP // 4
VECTOR_BYTES = 4 * LANES
# The scale; the sum of the values; what the weights' zero adds to each run, negated; the quads.
X_SCALE, X_SUM, X_OFFSETS, X_QUADS = 0, 1, 2, 4
X_WORDS = X_QUADS + QUADS
# An x86 CPU without VNNI adds products of bytes in 16 bits. All others add them in 32.
SHORT_SUMS = ("+avx512bw" if AVX512 else "+avx2") in FEATURES and not VNNI


class Layout(NamedTuple):
    """A kind of quantized weight. Each has its own compiled kernel."""

    bits: int
    zero: int
    table: tuple[int, ...]  # the unsigned value of each 4-bit code; empty if that is the code
    block: int  # depths
    scale_type: str  # of the scales and the mins
    sub_scales: int  # in each group
    mins: bool
    sub_mins: int  # in each block
    fp8: bool

    @property
    def groups(self) -> int:
        return self.block // GROUP

    @property
    def scale_bytes(self) -> int:
        return PANEL * (4 if self.scale_type == "float32" else 2)

    @property
    def sub_mins_at(self) -> int:
        return self.scale_bytes * (1 + self.mins)

    @property
    def sub_scales_at(self) -> int:
        return self.sub_mins_at + self.sub_mins * PANEL

    @property
    def header_bytes(self) -> int:
        size = self.sub_scales_at + self.groups * self.sub_scales * PANEL
        return size + -size % VECTOR_BYTES

    @property
    def group_bytes(self) -> int:
        return PANEL * GROUP * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.groups * self.group_bytes

    @property
    def largest(self) -> int:
        return max(self.table, default=2**self.bits - 1)

    @property
    def wide(self) -> bool:
        """Whether two products of a value with an activation can pass 16 bits."""
        return 2 * 127 * self.largest >= 2**15

    @property
    def runs(self) -> int:
        """A group's parts that are summed apart: each has one sub-scale, and fits 16-bit sums."""
        reach = max(self.zero, self.largest - self.zero)
        return 2 if self.sub_scales == 2 or (reach > 16 and not self.wide) else 1

    @staticmethod
    def parse(text: str) -> "Layout":
        layout = Layout(*json.loads(text))
        return layout._replace(table=tuple(layout.table))
