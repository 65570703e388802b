"""Group a step's rows by their LoRA adapter, so that an adapter is read once for each tile."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SLOT, FIRST, COUNT, WORDS = range(4)  # a tile; FIRST is an index into `AdapterTiles.rows`


class AdapterTiles(NamedTuple):
    rows: NDArray[np.intp]  # those that have an adapter, by slot
    tiles: NDArray[np.int32]  # [tiles, WORDS]


def cut_by_adapter(slots: NDArray[np.int32], most: int) -> AdapterTiles:
    """Cut each adapter's rows into tiles of about one size, with no more than `most` in any."""
    counts = np.bincount(slots, minlength=1).tolist()
    tiles = []
    first = 0
    for slot, count in enumerate(counts[1:], 1):
        for left in range(-(-count // most), 0, -1):
            size = count // left
            tiles.append((slot, first, size))
            first += size
            count -= size
    rows = np.argsort(slots, kind="stable")[counts[0] :]
    return AdapterTiles(rows, np.array(tiles, np.int32).reshape(-1, WORDS))
