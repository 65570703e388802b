"""The `CacheManager` of a model with windows or recurrent layers, which has a manager a group.

Group 0 has a block for every token, even if no layer has full attention and its blocks are empty:
their hashes show where prompts part, and give snapshots their tokens. The other groups *slide*.
They take blocks step by step, and free them as the sequence passes.
"""

import bisect

from minivllm.scheduler.cache.block_pool import BlockPool
from minivllm.scheduler.cache.checkpoints import prompt_checkpoints
from minivllm.scheduler.cache.full_attention import FullAttentionManager
from minivllm.scheduler.cache.hashing import block_hashes
from minivllm.scheduler.cache.interface import CacheManager
from minivllm.scheduler.cache.recurrent import RecurrentManager
from minivllm.scheduler.cache.sliding_window import SlidingWindowManager
from minivllm.scheduler.sequence import Sequence
from minivllm.wire.messages import SlidingGroup

MANAGERS = {"window": SlidingWindowManager, "recurrent": RecurrentManager}


def make_cache_manager(pool: BlockPool, groups: list[SlidingGroup]) -> CacheManager:
    """`pool` is that of group 0. The other groups' pools join its prefix cache."""
    sliding = []
    for number, group in enumerate(groups, 1):
        own = BlockPool(group.blocks, pool.block_size, group.block_bytes, pool.prefix_cache)
        sliding.append(MANAGERS[group.kind](number, own, group.reach))
    full = FullAttentionManager(pool)
    return CacheCoordinator(full, sliding) if sliding else full


class CacheCoordinator:
    def __init__(self, full: FullAttentionManager, sliding: list[SlidingWindowManager]) -> None:
        self.pool = full.pool
        self.full = full
        self.sliding = sliding
        self._block_size = full.pool.block_size
        self._reached: dict[Sequence, int] = {}  # each running sequence's last computed boundary

    def reusable_tokens(self, sequence: Sequence) -> int:
        return self._block_size * self._best_start(sequence)[0]

    def prefix_producer(self, sequence: Sequence) -> Sequence | None:
        boundary, producer = self._best_start(sequence)
        if producer:
            producer.checkpoints.add(boundary)
        return producer

    def fits(self, sequences: list[Sequence], spare: int) -> bool:
        hits = {sequence: self._hit(sequence) for sequence in sequences}
        return self.full.fits(sequences, spare) and all(each.fits(hits) for each in self.sliding)

    def allocate(self, sequence: Sequence) -> int:
        """Group 0 shares its cached blocks past the hit too: they are written again, alike."""
        hit = self._hit(sequence)
        branch = self.full.reusable_tokens(sequence) // self._block_size
        sequence.checkpoints |= prompt_checkpoints(len(sequence.request.prompt), self.sliding)
        sequence.checkpoints |= {hit, branch}
        self.full.allocate(sequence)
        sequence.new_entries = []
        for group in self.sliding:
            group.start(sequence, hit)
        self._reached[sequence] = hit
        sequence.num_slots = hit * self._block_size
        return sequence.num_slots

    def chunk_length(self, sequence: Sequence, most: int) -> int:
        start = sequence.num_scheduled
        end = start + most
        while not self._can_grow(sequence, end):
            end = (end - 1) // self._block_size * self._block_size
        return end - start

    def allocate_slots(self, sequence: Sequence, length: int) -> bool:
        if length <= sequence.num_slots:
            return True
        if not (self._can_grow(sequence, length) and self.full.grow(sequence, length)):
            return False
        for group in self.sliding:
            group.grow(sequence, length)
        sequence.num_slots = -(-length // self._block_size) * self._block_size
        return True

    def cache_full_blocks(self, sequence: Sequence) -> None:
        before, reached = self._reached[sequence], sequence.num_computed // self._block_size
        if reached == before:
            return
        self._reached[sequence] = reached
        self.full.cache_full_blocks(sequence)
        for group in self.sliding:
            for boundary in sequence.checkpoints.intersection(range(before + 1, reached + 1)):
                group.checkpoint(sequence, boundary)
            group.slide(sequence, reached)

    def free(self, sequence: Sequence) -> None:
        """Release all groups from the end, so that what outlives eviction can still be hit."""
        reached = self._reached.pop(sequence)
        checkpoints = [reached, *(each for each in sequence.checkpoints if each < reached)]
        blocks = [(index, self.pool, each) for index, each in enumerate(self.full.finish(sequence))]
        for group in self.sliding:
            group.checkpoint(sequence, reached)
            blocks += [(at, group.pool, each) for at, each in group.finish(sequence, checkpoints)]
        blocks.sort(key=lambda each: each[0])
        self.pool.prefix_cache.release([(pool, block) for _, pool, block in blocks])

    def _can_grow(self, sequence: Sequence, length: int) -> bool:
        return all(len(g.to_store(sequence, length)) <= g.pool.available for g in self.sliding)

    def _hit(self, sequence: Sequence) -> int:
        """Return the last boundary from which every group can go on with what it has cached."""
        boundary = len(self.full.cached_prefix(sequence))
        while not all(group.can_resume(sequence, boundary) for group in self.sliding):
            boundary -= 1
        return boundary

    def _best_start(self, sequence: Sequence) -> tuple[int, Sequence | None]:
        """Return the hit, or else a later boundary and the prefill that is on its way to it."""
        best, producer = self._hit(sequence), None
        for other, reached in self._reached.items():
            if other.num_computed < other.prefill_end:
                shared = self._shared_blocks(sequence, other)
                ahead = shared > max(best, reached)
                if ahead and all(group.can_checkpoint(other, shared) for group in self.sliding):
                    best, producer = shared, other
        return best, producer

    def _shared_blocks(self, sequence: Sequence, other: Sequence) -> int:
        ours, theirs = (block_hashes(each, self._block_size) for each in (sequence, other))
        most = min(sequence.output_start, other.prefill_end) // self._block_size
        return bisect.bisect_left(range(most), True, key=lambda at: ours[at] != theirs[at])
