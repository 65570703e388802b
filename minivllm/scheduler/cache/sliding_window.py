"""A cache group whose layers read only a sequence's last blocks, so that it frees the others.

A *boundary* is a place between two blocks, named by the count of blocks before it. A *checkpoint*
is a boundary for which the group caches what is needed to go on from there.
"""

from collections.abc import Collection
from dataclasses import dataclass

from minivllm.scheduler.cache.block_pool import BlockPool
from minivllm.scheduler.cache.hashing import block_hash_input
from minivllm.scheduler.sequence import Sequence


@dataclass(eq=False)
class SlidingWindowManager:
    group: int
    pool: BlockPool
    reach: int  # how many blocks before its own a row may read

    def __post_init__(self) -> None:
        self.tables: dict[Sequence, dict[int, int]] = {}  # the blocks that each holds, by index
        self._block_size = self.pool.block_size
        self._working_set = self.reach + 2  # with a row's own block, and one for the step ahead

    def can_resume(self, sequence: Sequence, boundary: int) -> bool:
        hashes = sequence.block_hashes
        return all(hashes[index] in self.pool.by_hash for index in reversed(self._before(boundary)))

    def can_checkpoint(self, sequence: Sequence, boundary: int) -> bool:
        """Whether a running sequence holds, or has yet to take, the blocks before a boundary."""
        table, taken = self.tables[sequence], sequence.num_slots // self._block_size
        return all(index in table or index >= taken for index in self._before(boundary))

    def fits(self, hits: dict[Sequence, int]) -> bool:
        """Whether these could start at their boundaries, and leave the others room to go on."""
        available = self.pool.available
        if available >= self._working_set * (len(self.tables) + len(hits)):
            return True
        for sequence, table in self.tables.items():
            to_come = self._blocks_soon(sequence) - sequence.num_slots // self._block_size
            available -= max(0, min(self._working_set - len(table), to_come))
        for sequence, boundary in hits.items():
            cached = self._cached(sequence, self._before(boundary)).values()
            idle = sum(block in self.pool.idle for block in cached)
            available -= min(self._working_set, idle + self._blocks_soon(sequence) - boundary)
        return available >= 0

    def start(self, sequence: Sequence, boundary: int) -> None:
        self.tables[sequence] = table = self._cached(sequence, self._before(boundary))
        self.pool.add_ref(list(table.values()))
        sequence.new_entries += [(self.group, index, block) for index, block in table.items()]

    def to_store(self, sequence: Sequence, length: int) -> Collection[int]:
        """Return the indices that need a block, for a step that takes a sequence to `length`."""
        return range(sequence.num_slots // self._block_size, -(-length // self._block_size))

    def grow(self, sequence: Sequence, length: int) -> None:
        for index in self.to_store(sequence, length):
            self.tables[sequence][index] = block = self.pool.allocate()
            sequence.new_entries.append((self.group, index, block))

    def checkpoint(self, sequence: Sequence, boundary: int) -> None:
        """Cache the blocks before a boundary that the sequence has reached."""
        table = self.tables[sequence]
        for index in self._before(boundary):
            if index in table and sequence.block_hashes[index] not in self.pool.by_hash:
                hash_input = block_hash_input(sequence, index, self._block_size)
                self.pool.cache_block(table[index], hash_input)

    def slide(self, sequence: Sequence, boundary: int) -> None:
        """Release the blocks that no row from this boundary on reads."""
        table = self.tables[sequence]
        passed = [index for index in table if index < boundary - self.reach]
        self.pool.release([table.pop(index) for index in passed])

    def finish(self, sequence: Sequence, checkpoints: list[int]) -> list[tuple[int, int]]:
        """Return the blocks to release, each after its index.

        Those of the checkpoints are held again for that, so that they count as used last now.
        """
        indices = {index for boundary in checkpoints for index in self._before(boundary)}
        cached = self._cached(sequence, indices)
        self.pool.add_ref(list(cached.values()))
        return [*self.tables.pop(sequence).items(), *cached.items()]

    def _before(self, boundary: int) -> range:
        return range(max(0, boundary - self.reach), boundary)

    def _cached(self, sequence: Sequence, indices: Collection[int]) -> dict[int, int]:
        hashes, cached = sequence.block_hashes, self.pool.by_hash
        return {index: cached[hashes[index]] for index in indices if hashes[index] in cached}

    def _blocks_soon(self, sequence: Sequence) -> int:
        """Count the blocks of the known tokens, and one more if the reply can reach it."""
        length = min(len(sequence.tokens) + self._block_size, sequence.max_length)
        return -(-length // self._block_size)
