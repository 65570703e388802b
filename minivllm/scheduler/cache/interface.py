"""What the scheduler asks of a cache manager. Each kind of cache implements it in its own file."""

from typing import Protocol

from minivllm.scheduler.cache.block_pool import BlockPool
from minivllm.scheduler.sequence import Sequence


class CacheManager(Protocol):
    """Decides which blocks a sequence gains and frees.

    It lists those gained in `Sequence.new_blocks`, and keeps `Sequence.num_slots` up to date.
    """

    pool: BlockPool

    def reusable_tokens(self, sequence: Sequence) -> int:
        """Count the sequence's first tokens that are cached, or soon will be."""

    def prefix_producer(self, sequence: Sequence) -> Sequence | None:
        """Return the sequence that is computing the next block that this one could reuse."""

    def blocks_needed(self, sequence: Sequence) -> int:
        """Return how many of the pool's available blocks `allocate` would take."""

    def allocate(self, sequence: Sequence) -> int:
        """Make room for all of a sequence's tokens, and return how many were cached already."""

    def allocate_slots(self, sequence: Sequence, length: int) -> bool:
        """Grow a running sequence's room to `length` tokens. Return False if the pool is full."""

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """After a step, offer the blocks that the sequence has filled to the prefix cache."""

    def free(self, sequence: Sequence) -> None: ...
