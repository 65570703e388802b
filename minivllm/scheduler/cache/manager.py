"""Which block of a worker's KV pool holds what.

A block is free, or used by one or more sequences, or idle: used by none, but kept because a later
prompt may begin with the same tokens. Idle blocks are evicted least recently used first.
"""

from collections import OrderedDict

from minivllm.scheduler.sequence import Sequence, hash_block


class KVCacheManager:
    def __init__(self, blocks: int, block_size: int, max_idle: int) -> None:
        self.blocks, self.block_size, self.max_idle = blocks, block_size, max_idle
        self.evictions = 0
        self.unused = list(reversed(range(blocks)))  # a stack, so touched memory is reused first
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_name: dict[bytes, int] = {}
        self._labels: dict[int, tuple[bytes, bytes]] = {}  # a published block's name and recipe
        self._promised: dict[bytes, Sequence] = {}  # blocks that a prefill has yet to compute

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self.unused) + len(self._idle)

    def maker_of_prefix(self, sequence: Sequence) -> Sequence | None:
        """Another sequence that is computing the next block that this one could reuse."""
        names, hits = self._reusable(sequence), len(self._cached_prefix(sequence))
        return self._promised.get(names[hits]) if hits < len(names) else None

    def reusable_tokens(self, sequence: Sequence) -> int:
        """How many of its first tokens are cached here, or soon will be."""
        names = self._reusable(sequence)
        known = (name in self._by_name or name in self._promised for name in names)
        return self.block_size * next((at for at, hit in enumerate(known) if not hit), len(names))

    def need(self, sequence: Sequence) -> int:
        """How many of the available blocks `allocate` would take."""
        shared = sum(block in self._users for block in self._cached_prefix(sequence))
        return self._blocks_for(len(sequence.tokens)) - shared

    def allocate(self, sequence: Sequence) -> int:
        """Give blocks to all its tokens, and return how many tokens were cached already."""
        hits = self._cached_prefix(sequence)
        self.add_ref(hits)
        fresh = self._blocks_for(len(sequence.tokens)) - len(hits)
        sequence.blocks = hits + [self.take() for _ in range(fresh)]
        sequence.blocks_cached = len(hits)
        for name in sequence.block_hashes(self.block_size)[len(hits) :]:
            self._promised.setdefault(name, sequence)
        return len(hits) * self.block_size

    def append(self, sequence: Sequence, length: int) -> bool:
        """Grow it to hold `length` tokens. False if the pool is full."""
        while len(sequence.blocks) * self.block_size < length:
            if not self.available:
                return False
            sequence.blocks.append(self.take())
        return True

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Let others reuse the blocks that it has filled."""
        while (index := sequence.blocks_cached) < sequence.computed // self.block_size:
            self._promised.pop(sequence.block_hashes(self.block_size)[index], None)
            self.label(sequence.blocks[index], sequence.hash_input(index, self.block_size))
            sequence.blocks_cached += 1

    def free(self, sequence: Sequence) -> None:
        for name in sequence.block_hashes(self.block_size)[sequence.blocks_cached :]:
            if self._promised.get(name) is sequence:
                del self._promised[name]
        self.release(sequence.blocks)
        sequence.blocks = []

    def find(self, hash_input: bytes) -> int | None:
        return self._by_name.get(hash_block(hash_input))

    def contents(self) -> dict[bytes, int]:
        """Every published block by its recipe, those that would be evicted last coming first."""
        blocks = (*self._users, *reversed(self._idle))
        return {self._labels[block][1]: block for block in blocks if block in self._labels}

    def label(self, block: int, hash_input: bytes) -> None:
        if (name := hash_block(hash_input)) not in self._by_name:
            self._by_name[name], self._labels[block] = block, (name, hash_input)

    def take(self) -> int:
        if not self.unused:
            self._evict()
        block = self.unused.pop()
        self._users[block] = 1
        return block

    def add_ref(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix then outlives what follows it
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._labels:
                    self._idle[block] = None
                else:
                    self.unused.append(block)
        self.trim()

    def trim(self) -> None:
        while len(self._idle) > self.max_idle:
            self._evict()

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        return sequence.block_hashes(self.block_size)[: sequence.wanted_from // self.block_size]

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        hits = []
        for name in self._reusable(sequence):
            if name not in self._by_name:
                break
            hits.append(self._by_name[name])
        return hits

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        del self._by_name[self._labels.pop(block)[0]]
        self.unused.append(block)
        self.evictions += 1
