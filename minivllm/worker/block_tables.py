"""One sequence's block tables, as the scheduler's steps build them up."""

from collections.abc import Sequence

import numpy as np

from minivllm.kernels.batch import BLOCK_SIZE, NO_BLOCK
from minivllm.wire.messages import Prefill, TableEntry


class BlockTables:
    """An entry stays when the scheduler frees its block: no later row reads it."""

    def __init__(self, groups: Sequence[int]) -> None:
        """`groups` has the scheduler's group for each of the model's pools."""
        self.full = np.zeros(0, np.int32)  # group 0's, which has a block for every token
        self.by_pool = np.zeros((len(groups), 0), np.int32)
        self._groups = np.array(groups)

    def append(self, blocks: list[int]) -> None:
        """Add blocks of group 0, and NO_BLOCK beside them in the other groups."""
        self.full = np.concatenate([self.full, blocks], dtype=np.int32)
        columns = np.where(self._groups[:, None] == 0, blocks, NO_BLOCK)
        self.by_pool = np.concatenate([self.by_pool, columns], axis=1, dtype=np.int32)

    def place(self, entries: list[TableEntry]) -> None:
        for group, index, block in entries:
            self.by_pool[self._groups == group, index] = block

    def fill_gaps(self, chunk: Prefill, scratch: range) -> bool:
        """Put `scratch` blocks, in turn, where a chunk would store no recurrent state.

        Return whether there was such a place. The chunk must then run one block at a time.
        """
        first, last = chunk.start // BLOCK_SIZE, (chunk.start + chunk.length - 1) // BLOCK_SIZE
        table = self.by_pool[-1]  # the recurrent pool is the last
        gaps = [index for index in range(first, last + 1) if table[index] == NO_BLOCK]
        for index in gaps:
            table[index] = scratch[index % len(scratch)]
        return bool(gaps)
