"""Which block of a worker's KV pool holds what.

A block is free, or used by one or more sequences, or idle: used by none, but kept because a later
prompt may begin with the same tokens. Idle blocks are evicted least recently used first.
"""

from collections import OrderedDict

from minivllm.scheduler.sequence import Sequence


class KVCacheManager:
    def __init__(self, blocks: int, block_size: int, max_idle: int) -> None:
        self.blocks, self.block_size, self._max_idle = blocks, block_size, max_idle
        self.evictions = 0
        self._free = list(reversed(range(blocks)))  # a stack, so touched memory is reused first
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._promised: dict[bytes, Sequence] = {}  # blocks that a prefill has yet to compute

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def prefix_is_coming(self, sequence: Sequence) -> bool:
        """Whether another sequence is computing the next block that this one could reuse."""
        hashes, hits = self._reusable(sequence), len(self._cached_prefix(sequence))
        return hits < len(hashes) and hashes[hits] in self._promised

    def allocate(self, sequence: Sequence, headroom: int = 0) -> int | None:
        """Give blocks to all its tokens, and return how many tokens were cached already.

        Returns None, and changes nothing, unless `headroom` blocks would be left over.
        """
        hits = self._cached_prefix(sequence)
        fresh = self._blocks_for(len(sequence.tokens)) - len(hits)
        if fresh + sum(block in self._idle for block in hits) + headroom > self.available:
            return None
        for block in hits:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1
        sequence.blocks = hits + [self._take() for _ in range(fresh)]
        sequence.blocks_published = len(hits)
        for name in sequence.block_hashes(self.block_size)[len(hits) :]:
            self._promised.setdefault(name, sequence)
        return len(hits) * self.block_size

    def append(self, sequence: Sequence, length: int) -> bool:
        """Grow it to hold `length` tokens. False if the pool is full."""
        while len(sequence.blocks) * self.block_size < length:
            if not self.available:
                return False
            sequence.blocks.append(self._take())
        return True

    def publish(self, sequence: Sequence) -> None:
        """Let others reuse the blocks that it has filled."""
        while sequence.blocks_published < sequence.computed // self.block_size:
            index = sequence.blocks_published
            name, block = sequence.block_hashes(self.block_size)[index], sequence.blocks[index]
            self._promised.pop(name, None)
            if name not in self._by_hash:
                self._by_hash[name], self._hash_of[block] = block, name
            sequence.blocks_published += 1

    def free(self, sequence: Sequence) -> None:
        for name in sequence.block_hashes(self.block_size)[sequence.blocks_published :]:
            if self._promised.get(name) is sequence:
                del self._promised[name]
        for block in reversed(sequence.blocks):  # a prefix then outlives what follows it
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._free.append(block)
        sequence.blocks = []
        while len(self._idle) > self._max_idle:
            self._evict()

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        return sequence.block_hashes(self.block_size)[: sequence.wanted_from // self.block_size]

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        hits = []
        for name in self._reusable(sequence):
            if name not in self._by_hash:
                break
            hits.append(self._by_hash[name])
        return hits

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _take(self) -> int:
        if not self._free:
            self._evict()
        block = self._free.pop()
        self._users[block] = 1
        return block

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hash_of.pop(block)]
        self._free.append(block)
        self.evictions += 1
