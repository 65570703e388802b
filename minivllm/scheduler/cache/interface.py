"""What the scheduler asks of a worker's cache, whatever kinds of layer the model has."""

from typing import Protocol

from minivllm.scheduler.cache.block_pool import BlockPool
from minivllm.scheduler.sequence import Sequence


class CacheManager(Protocol):
    """Decides which blocks a sequence gains and frees.

    It lists those gained in a sequence's `new_blocks` and `new_entries`, and sets its `num_slots`.
    """

    pool: BlockPool  # of group 0, which has a block for every token

    def reusable_tokens(self, sequence: Sequence) -> int:
        """Count the sequence's first tokens that are cached, or soon will be."""

    def prefix_producer(self, sequence: Sequence) -> Sequence | None:
        """Return a sequence that is computing more of this one's prefix, and will cache that."""

    def fits(self, sequences: list[Sequence], spare: int) -> bool:
        """Whether these could be admitted, with `spare` blocks left for decodes to grow into."""

    def allocate(self, sequence: Sequence) -> int:
        """Admit a sequence, and return how many of its tokens were cached already."""

    def chunk_length(self, sequence: Sequence, most: int) -> int:
        """Return for how many more tokens of a prefill `allocate_slots` would find room."""

    def allocate_slots(self, sequence: Sequence, length: int) -> bool:
        """Grow a running sequence's room to `length` tokens. Return False if a pool is full."""

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """After a step, offer a sequence's full blocks to the cache, and free those it passed."""

    def free(self, sequence: Sequence) -> None: ...
