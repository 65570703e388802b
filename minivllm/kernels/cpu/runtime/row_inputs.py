"""The adapters and the given embeddings of a step's rows, in the form that kernels read."""

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.adapter_tiles import WORDS, cut_by_adapter
from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu.matmul import lora
from minivllm.kernels.cpu.simd.memory import address


class AdaptedRows:
    """The adapters of a step's rows, or of its selected ones. Fields are `records.OP`'s."""

    def __init__(self, max_rows: int) -> None:
        self.adapters = np.zeros(max_rows, np.int32)
        self.adapter_rows = np.zeros(max_rows, np.int32)
        self.adapter_tiles = np.zeros((1 + max_rows, WORDS), np.int32)  # their count comes first

    def fill(self, slots: NDArray[np.int32], threads: int) -> None:
        share = -(-int(np.count_nonzero(slots)) // threads)
        rows, tiles = cut_by_adapter(slots, min(lora.ROWS, max(1, share)))
        self.adapters[: len(slots)] = slots
        self.adapters[len(slots) :] = 0  # or `clear` could miss them
        self.adapter_rows[: len(rows)] = rows
        self.adapter_tiles[0] = len(tiles)
        self.adapter_tiles[1 : 1 + len(tiles)] = tiles

    def clear(self) -> None:
        if self.adapter_tiles[0, 0]:
            self.adapter_tiles[0] = 0
            self.adapters[:] = 0


def embedding_addresses(batch: Batch) -> NDArray[np.int64] | None:
    """For each row, where its given embedding lies, or 0."""
    if not batch.embeddings:
        return None
    addresses = np.zeros(batch.row_count, np.int64)
    for row, vectors in batch.embeddings:
        offsets = vectors.strides[0] * np.arange(len(vectors))
        addresses[row : row + len(vectors)] = address(vectors) + offsets
    return addresses
