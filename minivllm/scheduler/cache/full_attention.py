"""The `CacheManager` for full attention: a sequence keeps a slot for every token until it ends."""

from itertools import takewhile

from minivllm.scheduler.cache.block_pool import BlockPool
from minivllm.scheduler.cache.hashing import block_hash_input, block_hashes
from minivllm.scheduler.sequence import Sequence


class FullAttentionManager:
    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self._block_size = pool.block_size
        self._producers: dict[bytes, Sequence] = {}  # of blocks that a prefill has yet to compute

    def reusable_tokens(self, sequence: Sequence) -> int:
        hashes = self._reusable_hashes(sequence)
        hits = takewhile(lambda each: each in self.pool.by_hash or each in self._producers, hashes)
        return self._block_size * len(list(hits))

    def prefix_producer(self, sequence: Sequence) -> Sequence | None:
        misses = self._reusable_hashes(sequence)[len(self.cached_prefix(sequence)) :]
        return self._producers.get(misses[0]) if misses else None

    def fits(self, sequences: list[Sequence], spare: int) -> bool:
        return sum(map(self._blocks_needed, sequences)) + spare <= self.pool.available

    def allocate(self, sequence: Sequence) -> int:
        hits = self.cached_prefix(sequence)
        self.pool.add_ref(hits)
        sequence.blocks = list(hits)
        sequence.new_blocks = list(hits)
        sequence.num_cached_blocks = len(hits)
        self.allocate_slots(sequence, len(sequence.tokens))
        for block_hash in block_hashes(sequence, self._block_size)[len(hits) :]:
            self._producers.setdefault(block_hash, sequence)
        return len(hits) * self._block_size

    def chunk_length(self, sequence: Sequence, most: int) -> int:
        return most  # a prefill has all its blocks from the start

    def allocate_slots(self, sequence: Sequence, length: int) -> bool:
        grown = self.grow(sequence, length)
        sequence.num_slots = len(sequence.blocks) * self._block_size
        return grown

    def grow(self, sequence: Sequence, length: int) -> bool:
        while len(sequence.blocks) * self._block_size < length:
            if not self.pool.available:
                return False
            sequence.blocks.append(block := self.pool.allocate())
            sequence.new_blocks.append(block)
        return True

    def cache_full_blocks(self, sequence: Sequence) -> None:
        if sequence.request.whole:
            return
        size = self._block_size
        while (index := sequence.num_cached_blocks) < sequence.num_computed // size:
            self._producers.pop(block_hashes(sequence, size)[index], None)
            self.pool.cache_block(sequence.blocks[index], block_hash_input(sequence, index, size))
            sequence.num_cached_blocks += 1

    def free(self, sequence: Sequence) -> None:
        self.pool.release(self.finish(sequence))

    def finish(self, sequence: Sequence) -> list[int]:
        """Take a sequence's blocks from it, for the caller to release."""
        for block_hash in block_hashes(sequence, self._block_size)[sequence.num_cached_blocks :]:
            if self._producers.get(block_hash) is sequence:
                del self._producers[block_hash]
        blocks, sequence.blocks = sequence.blocks, []
        return blocks

    def cached_prefix(self, sequence: Sequence) -> list[int]:
        cached = self.pool.by_hash
        return [cached[h] for h in takewhile(cached.__contains__, self._reusable_hashes(sequence))]

    def _blocks_needed(self, sequence: Sequence) -> int:
        shared = sum(block in self.pool.ref_counts for block in self.cached_prefix(sequence))
        return -(-len(sequence.tokens) // self._block_size) - shared

    def _reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        return block_hashes(sequence, self._block_size)[: sequence.output_start // self._block_size]
