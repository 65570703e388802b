"""The CPU's KV pool. Its memory is backed only once it is touched, and can be given back."""

import itertools
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from minivllm.kernels.cache_spec import AttentionSpec, rope_tables
from minivllm.kernels.cpu.attention.pages import PageLayout
from minivllm.kernels.cpu.simd.memory import Arena, discard
from minivllm.kernels.weight_file import HUGE_PAGE

# In a VM a first touch can cost 2 ms a MB. So beyond the used pool, as much again is kept touched.
LEAST_AHEAD, MOST_AHEAD = 32 << 20, 192 << 20  # bytes


def block_shape(specs: Sequence[AttentionSpec]) -> tuple[int, int]:
    """Pages, and bytes in each. An odd count keeps a head's pages in different cache sets."""
    return len(specs) * specs[0].kv_heads | 1, PageLayout(specs[0].dtype, specs[0].head_size).size


class CpuKVPool:
    def __init__(self, specs: Sequence[AttentionSpec], blocks: int, max_length: int) -> None:
        self.layout = PageLayout(specs[0].dtype, specs[0].head_size)
        self.blocks = Arena(0).zeros((blocks, *block_shape(specs)), "u1")  # [block, page, byte]
        self.ropes = {rope: table.numpy() for rope, table in rope_tables(specs, max_length).items()}
        self._touched = 0  # bytes, from the start, that are backed by memory

    def block(self, block: int) -> Tensor:
        return torch.from_numpy(self.blocks[block])

    def give_back(self, blocks: list[int]) -> None:
        for _, pairs in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
            run = [block for _, block in pairs]
            discard(self.blocks[run[0] : run[-1] + 1])

    def prefault(self, blocks_used: int) -> bool:
        used = blocks_used * self.blocks[0].size
        start = max(self._touched, used)
        ahead = min(max(used, LEAST_AHEAD), MOST_AHEAD)
        self._touched = min(start + HUGE_PAGE, used + ahead, self.blocks.size)
        self.blocks.reshape(-1)[start : self._touched : mmap.PAGESIZE] = 0
        return self._touched > start
