"""The CPU's KV pool. Its memory is backed only once it is touched, and can be given back."""

import itertools
import mmap

import torch
from torch import Tensor

from minivllm.kernels.cache_spec import AttentionSpec, CacheGroup
from minivllm.kernels.cpu.attention.pages import PageLayout
from minivllm.kernels.cpu.ops import recurrent
from minivllm.kernels.cpu.simd.memory import Arena, discard
from minivllm.kernels.weight_file import HUGE_PAGE

# In a VM a first touch can cost 2 ms a MB. So beyond the used pool, as much again is kept touched.
LEAST_AHEAD, MOST_AHEAD = 32 << 20, 192 << 20  # bytes


def page_layout(spec: AttentionSpec) -> PageLayout:
    return PageLayout(spec.dtype, spec.head_size)


def layer_bytes(group: CacheGroup) -> list[int]:
    """What each layer takes of a block."""
    states = [4 * recurrent.block_floats(spec) for spec in group.states]
    return [spec.kv_heads * page_layout(spec).size for spec in group.attention] + states


def block_bytes(group: CacheGroup) -> int:
    """An odd count of pages keeps a head's pages in different cache sets."""
    if not group.attention:
        return sum(layer_bytes(group))
    spec = group.attention[0]
    return (len(group.attention) * spec.kv_heads | 1) * page_layout(spec).size


class CpuKVPool:
    def __init__(self, group: CacheGroup, blocks: int, max_length: int) -> None:
        self.group = group
        self.blocks = Arena(0).zeros((blocks, block_bytes(group)), "u1")
        self.ropes = {rope: table.numpy() for rope, table in group.rope_tables(max_length).items()}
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
