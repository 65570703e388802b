"""A step as the kernels see it: named parts of one buffer, which one copy refills."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.cuda.tiling import Grid, Tiling

ALIGNMENT = 4  # words
PER_SAMPLE = ("inverse_temperature", "top_k", "top_p", "log_min_p", "key")
TYPES = dict.fromkeys(("inverse_temperature", "top_p", "log_min_p"), torch.float32) | {
    "key": torch.int64
}
COUNTS = ("rows", "draws", "narrow_rows", "narrow_tiles", "wide_tiles")


@dataclass(frozen=True)
class Inputs:
    """The sizes here are a bucket's. The true ones are among the parts, as `count_rows` etc."""

    rows: int
    selected: int
    samples: int
    narrow: Grid
    wide: Grid
    parts: dict[str, Tensor]
    sampled: Tensor  # the previous step's tokens, until this step's replace them

    def indices(self) -> tuple[Tensor, ...]:
        """As a batch's, with the tokens that only the device has filled in."""
        counts = {
            "tokens": self.rows,
            "positions": self.rows,
            "selected": self.selected,
            "drawn": self.samples,
        }
        tokens, *others = (self.parts[name][:count].long() for name, count in counts.items())
        earlier = self.sampled[(-1 - tokens).clamp(min=0)]
        return torch.where(tokens < 0, earlier, tokens), *others


class InputBuffer:
    """The host's copies and the device's have the same layout."""

    def __init__(self, words: Tensor, batch: Batch) -> None:
        self.words, self.parts, start = words, dict[str, Tensor](), 0
        for name, size in _sizes(batch).items():
            self.parts[name] = words[start : start + size].view(TYPES.get(name, torch.int32))
            start += size

    @staticmethod
    def size(batch: Batch) -> int:
        return sum(_sizes(batch).values())

    def fill(self, batch: Batch, tiling: Tiling, bucket: int) -> int:
        """Write the batch into a host copy, and return how many words the device needs."""
        rows, samples = batch.row_count, batch.samples[: batch.sample_count]
        positions = batch.positions[:rows]
        tables = batch.tables[: batch.span_count, : positions.max() // BLOCK_SIZE + 1]
        blocks = tables[batch.owners[:rows], positions // BLOCK_SIZE]
        narrow, wide = tiling.cut(batch.spans[: batch.span_count], bucket, tables.shape[1])
        counts = (rows, len(samples), narrow[:, 1].sum(), len(narrow), len(wide))
        inverse = 1 / np.maximum(samples["temperature"], 1e-30)
        values = {
            **{f"count_{name}": np.array([n]) for name, n in zip(COUNTS, counts, strict=True)},
            "tokens": batch.tokens[:rows],
            "positions": positions,
            "blocks": blocks,
            "selected": _zero_filled(batch.selected[: batch.selected_count], len(batch.selected)),
            "drawn": _zero_filled(samples["selected"], len(batch.samples)),
            "inverse_temperature": np.where(samples["temperature"] > 0, inverse, 0),
            "top_k": samples["top_k"],
            "top_p": samples["top_p"],
            "log_min_p": np.log(np.maximum(samples["min_p"], 1e-38)),
            "key": samples["key"].astype(np.int64),
            "narrow_tiles": narrow,
            "wide_tiles": wide,
            "tables": tables,
        }
        for name, value in values.items():
            self.parts[name].numpy()[: value.size] = value.ravel()
        return len(self.words) - len(self.parts["tables"]) + tables.size


def _zero_filled(indices: NDArray[Any], size: int) -> NDArray[Any]:
    """Spare rows are gathered too, so they must not name a row of an earlier, larger step."""
    return np.concatenate([indices, np.zeros(size - len(indices), indices.dtype)])


def _sizes(batch: Batch) -> dict[str, int]:
    """In words. The tables come last, since a step uses little of their room."""
    rows, samples = len(batch.tokens), len(batch.samples)
    sizes = {
        **{f"count_{name}": 1 for name in COUNTS},
        **dict.fromkeys(("tokens", "positions", "blocks", "selected"), rows),
        **dict.fromkeys(("drawn", *PER_SAMPLE), samples),
        "key": 2 * samples,
        **dict.fromkeys(("narrow_tiles", "wide_tiles"), 3 * rows),
        "tables": batch.tables.size,
    }
    return {name: size + -size % ALIGNMENT for name, size in sizes.items()}
