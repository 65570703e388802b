"""The few blocks in which a draft model keeps one sequence's recurrent state."""

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.batch import BLOCK_SIZE, NO_BLOCK
from minivllm.worker.cache_layout import BLOCKS_PER_SLOT


class StateSlot:
    def __init__(self, number: int) -> None:
        self.number = number
        self._blocks = set(range(number * BLOCKS_PER_SLOT, (number + 1) * BLOCKS_PER_SLOT))
        self._held: dict[int, int] = {}  # by index

    def table(self, start: int, end: int, last_known: int) -> NDArray[np.int32]:
        """Return the block table for these rows. A later pass may go back to `last_known`."""
        first, last = start // BLOCK_SIZE, (end - 1) // BLOCK_SIZE
        needed = range(min(start, last_known) // BLOCK_SIZE - 1, first + 1)
        self._held = held = {index: self._held[index] for index in needed if index in self._held}
        for index in range(max(first, last - 1), last + 1):
            if index not in held:
                held[index] = min(self._blocks.difference(held.values()))
        table = np.full(last + 1, NO_BLOCK, np.int32)
        table[list(held)] = list(held.values())
        return table
