"""Which of the scheduler's cache groups gives each of a model's pools its block ids.

Pools that keep the same tokens share a group, and so their ids, whatever their layers' shapes.
"""

from dataclasses import dataclass

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cache_spec import CacheGroup
from minivllm.wire.messages import SlidingGroup

PRIVATE = -1  # as a pool's group: the worker hands out its blocks, and the scheduler knows none
SCRATCH_BLOCKS = 2  # end a recurrent pool, and let a chunk be cut where the scheduler stores none
DRAFT_SLOTS = 4  # sequences that a draft model with recurrent layers can follow at once
BLOCKS_PER_SLOT = 4  # two that a chunk reads, and two that it writes


@dataclass(frozen=True)
class CacheLayout:
    pools: list[CacheGroup]
    groups: list[int]  # for each pool
    block_bytes: int  # of group 0
    sliding: list[SlidingGroup]  # groups 1 and up, with one block each until they are sized

    @classmethod
    def of_model(cls, pools: list[CacheGroup], block_bytes: list[int]) -> "CacheLayout":
        sliding: dict[tuple[bool, int], SlidingGroup] = {}
        groups = []
        full_bytes = 0
        for pool, size in zip(pools, block_bytes, strict=True):
            if pool.states or pool.window:
                reach = 1 if pool.states else -(-(pool.window - 1) // BLOCK_SIZE)
                new = SlidingGroup("recurrent" if pool.states else "window", reach, 1, 0)
                sliding.setdefault(key := (bool(pool.states), reach), new).block_bytes += size
                groups.append(1 + list(sliding).index(key))
            else:
                full_bytes += size
                groups.append(0)
        return cls(pools, groups, full_bytes, list(sliding.values()))

    @classmethod
    def of_draft(cls, pools: list[CacheGroup], block_bytes: list[int]) -> "CacheLayout":
        """A draft model lags behind, so it cannot use a group that frees what its target passed."""
        attention = (size for pool, size in zip(pools, block_bytes, strict=True) if pool.attention)
        return cls(pools, [PRIVATE if pool.states else 0 for pool in pools], sum(attention), [])

    def pool_blocks(self, blocks: list[int]) -> list[int]:
        """Return each pool's size, from those of the scheduler's groups."""
        return [
            DRAFT_SLOTS * BLOCKS_PER_SLOT
            if group == PRIVATE
            else blocks[group] + SCRATCH_BLOCKS * bool(pool.states)
            for pool, group in zip(self.pools, self.groups, strict=True)
        ]
