"""The blocks of a cache group's pool: the free list, reference counts and the prefix cache.

A block is free, or used by one or more sequences, or idle: used by none, but cached because a later
prompt may begin with the same tokens. Idle blocks are evicted least recently used first.
"""

import itertools
from collections import OrderedDict

from minivllm.scheduler.cache.hashing import hash_block


class PrefixCache:
    """The one budget, and the one order of eviction, for the idle blocks of a worker's pools."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.pools: list[BlockPool] = []  # by cache group
        self.clock = itertools.count()

    def release(self, blocks: list[tuple["BlockPool", int]]) -> None:
        for pool, block in reversed(blocks):  # a prefix then outlives what follows it
            pool.drop_ref(block)
        self.trim()

    def forget(self, hashes: list[bytes]) -> None:
        for pool, block_hash in itertools.product(self.pools, hashes):
            pool.uncache(block_hash)

    def trim(self) -> None:
        excess = sum(len(pool.idle) * pool.weight for pool in self.pools) - self.max_bytes
        while excess > 0:
            with_idle = [pool for pool in self.pools if pool.idle]
            oldest = min(with_idle, key=lambda pool: next(iter(pool.idle.values())))
            oldest.evict()
            excess -= oldest.weight


class BlockPool:
    def __init__(
        self, num_blocks: int, block_size: int, block_bytes: int, prefix_cache: PrefixCache
    ) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.block_bytes = block_bytes
        self.weight = max(1, block_bytes)  # in the budget, which at 0 must keep no empty block
        self.prefix_cache = prefix_cache
        prefix_cache.pools.append(self)
        self.evictions = 0
        self.free = list(reversed(range(num_blocks)))  # a stack, so touched memory is reused first
        self.ref_counts: dict[int, int] = {}  # of the used blocks
        self.idle: OrderedDict[int, int] = OrderedDict()  # each with the time of its last use
        self.by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, tuple[bytes, bytes]] = {}  # a cached block's hash and hash input

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def allocate(self) -> int:
        if not self.free:
            self.evict()
        block = self.free.pop()
        self.ref_counts[block] = 1
        return block

    def add_ref(self, blocks: list[int]) -> None:
        for block in blocks:
            self.idle.pop(block, None)
            self.ref_counts[block] = self.ref_counts.get(block, 0) + 1

    def drop_ref(self, block: int) -> None:
        self.ref_counts[block] -= 1
        if not self.ref_counts[block]:
            del self.ref_counts[block]
            if block in self._hashes:
                self.idle[block] = next(self.prefix_cache.clock)
            else:
                self.free.append(block)

    def release(self, blocks: list[int]) -> None:
        self.prefix_cache.release([(self, block) for block in blocks])

    def cache_block(self, block: int, hash_input: bytes) -> None:
        if (block_hash := hash_block(hash_input)) not in self.by_hash:
            self.by_hash[block_hash] = block
            self._hashes[block] = (block_hash, hash_input)

    def uncache(self, block_hash: bytes) -> None:
        if (block := self.by_hash.pop(block_hash, None)) is not None:
            del self._hashes[block]
            if self.idle.pop(block, None) is not None:
                self.free.append(block)

    def restore(self, hash_inputs: dict[int, bytes]) -> None:
        """Cache blocks of a new pool, which its worker has filled already."""
        self.free = [block for block in self.free if block not in hash_inputs]
        self.add_ref(list(hash_inputs))
        for block, hash_input in hash_inputs.items():
            self.cache_block(block, hash_input)
        self.release(list(hash_inputs))

    def find(self, hash_input: bytes) -> int | None:
        return self.by_hash.get(hash_block(hash_input))

    def hash_input(self, block: int) -> bytes | None:
        return self._hashes[block][1] if block in self._hashes else None

    def evict(self) -> None:
        block, _ = self.idle.popitem(last=False)
        del self.by_hash[self._hashes.pop(block)[0]]
        self.free.append(block)
        self.evictions += 1
