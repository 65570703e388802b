"""The blocks of one worker's KV pool: the free list, reference counts and the prefix cache.

A block is free, or used by one or more sequences, or idle: used by none, but cached because a later
prompt may begin with the same tokens. Idle blocks are evicted least recently used first.
"""

from collections import OrderedDict

from minivllm.scheduler.cache.hashing import hash_block


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int, max_idle: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.max_idle = max_idle
        self.evictions = 0
        self.free = list(reversed(range(num_blocks)))  # a stack, so touched memory is reused first
        self.ref_counts: dict[int, int] = {}  # of the used blocks
        self.idle: OrderedDict[int, None] = OrderedDict()
        self.by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, tuple[bytes, bytes]] = {}  # a cached block's hash and hash input

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def allocate(self) -> int:
        if not self.free:
            self._evict()
        block = self.free.pop()
        self.ref_counts[block] = 1
        return block

    def add_ref(self, blocks: list[int]) -> None:
        for block in blocks:
            self.idle.pop(block, None)
            self.ref_counts[block] = self.ref_counts.get(block, 0) + 1

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix then outlives what follows it
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                del self.ref_counts[block]
                if block in self._hashes:
                    self.idle[block] = None
                else:
                    self.free.append(block)
        self.trim()

    def trim(self) -> None:
        while len(self.idle) > self.max_idle:
            self._evict()

    def cache_block(self, block: int, hash_input: bytes) -> None:
        if (block_hash := hash_block(hash_input)) not in self.by_hash:
            self.by_hash[block_hash] = block
            self._hashes[block] = (block_hash, hash_input)

    def find(self, hash_input: bytes) -> int | None:
        return self.by_hash.get(hash_block(hash_input))

    def cached_blocks(self) -> dict[bytes, int]:
        """Return every cached block by its hash input, with the last to be evicted first."""
        blocks = (*self.ref_counts, *reversed(self.idle))
        return {self._hashes[block][1]: block for block in blocks if block in self._hashes}

    def _evict(self) -> None:
        block, _ = self.idle.popitem(last=False)
        del self.by_hash[self._hashes.pop(block)[0]]
        self.free.append(block)
        self.evictions += 1
