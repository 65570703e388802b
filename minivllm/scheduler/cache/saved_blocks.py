"""A worker's cached blocks by their keys in a snapshot, whichever group they are of."""

from collections.abc import Iterable
from dataclasses import dataclass

from minivllm.scheduler.cache.block_pool import BlockPool, PrefixCache
from minivllm.wire.messages import make_block_key, split_block_key

Blocks = dict[bytes, int]  # ids by key, with the last to be evicted first


@dataclass(frozen=True)
class SavedBlocks:
    cache: PrefixCache
    spare: int  # blocks that each pool must keep available, for the running sequences

    def cached(self) -> Blocks:
        """Return what a snapshot should have. A sliding group needs its `spare` to decode."""
        ranked = []
        for group, pool in enumerate(self.cache.pools):
            left_out = max(0, self.spare - len(pool.free)) if group else 0
            idle = list(pool.idle.items())[left_out:]
            used = [(block, float("inf")) for block in pool.ref_counts]
            for block, used_at in used + idle:
                if hash_input := pool.hash_input(block):
                    ranked.append((used_at, make_block_key(hash_input, group), block))
        return {key: block for _, key, block in sorted(ranked, key=lambda each: -each[0])}

    def room(self, group: int) -> int:
        pool = self.cache.pools[group]
        return max(0, min(self.cache.max_bytes // pool.weight, pool.available - self.spare))

    def fitting(self, keys: list[bytes]) -> list[bytes]:
        """Return the first of these that the pools and the prefix cache have room for."""
        rooms = [self.room(group) for group in range(len(self.cache.pools))]
        budget = self.cache.max_bytes
        chosen = []
        for key in keys:
            group = split_block_key(key)[1]
            if rooms[group] and (weight := self.cache.pools[group].weight) <= budget:
                rooms[group] -= 1
                budget -= weight
                chosen.append(key)
        return chosen

    def find(self, keys: Iterable[bytes]) -> Blocks:
        found = {key: self._pool(key).find(split_block_key(key)[0]) for key in keys}
        return {key: block for key, block in found.items() if block is not None}

    def allocate(self, keys: Iterable[bytes]) -> Blocks:
        return {key: self._pool(key).allocate() for key in keys}

    def publish(self, blocks: Blocks) -> None:
        for key, block in blocks.items():
            self._pool(key).cache_block(block, split_block_key(key)[0])

    def add_ref(self, blocks: Blocks) -> None:
        for key, block in blocks.items():
            self._pool(key).add_ref([block])

    def release(self, blocks: Blocks) -> None:
        self.cache.release([(self._pool(key), block) for key, block in blocks.items()])

    def _pool(self, key: bytes) -> BlockPool:
        return self.cache.pools[split_block_key(key)[1]]
