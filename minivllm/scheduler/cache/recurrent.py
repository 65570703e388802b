"""The cache group of recurrent layers: a window of one block, which ends with their state."""

from collections.abc import Collection

from minivllm.scheduler.cache.sliding_window import SlidingWindowManager
from minivllm.scheduler.sequence import Sequence


class RecurrentManager(SlidingWindowManager):
    """A block is tens of MB, so a chunk stores only what the next step or a checkpoint needs."""

    def to_store(self, sequence: Sequence, length: int) -> Collection[int]:
        indices = super().to_store(sequence, length)
        if length > sequence.prefill_end:  # a rejected draft token may send a decode back to any
            return indices
        read_next = length // self.pool.block_size - self.reach
        return [each for each in indices if each >= read_next or each + 1 in sequence.checkpoints]
