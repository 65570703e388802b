"""A step's tokens, attention metadata and sampling parameters, as named parts of one buffer.

One copy to the device refills them all, at the fixed addresses that a CUDA graph needs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.cuda.tiling import Grid, Tiling
from minivllm.kernels.torch_pool import TorchKVPool

ALIGNMENT = 4  # words
PER_SAMPLE = ("inverse_temperature", "top_k", "top_p", "log_min_p", "key")
FLOAT_PARTS = ("inverse_temperature", "top_p", "log_min_p")
TYPES = dict.fromkeys(FLOAT_PARTS, torch.float32) | {"key": torch.int64}  # the rest are int32
COUNTS = ("rows", "samples", "decode_rows", "decode_tiles", "prefill_tiles")


@dataclass(frozen=True)
class Inputs:
    """A step on the device. Sizes are padded; the true ones are parts, such as `count_rows`."""

    rows: int
    selected: int
    samples: int
    decode: Grid
    prefill: Grid
    parts: dict[str, Tensor]
    sampled: Tensor  # the previous step's tokens, until this step's replace them

    def indices(self) -> tuple[Tensor, ...]:
        """Like `Batch.indices`, with each pending token replaced by the one that was sampled."""
        tokens = self.parts["tokens"][: self.rows].long()
        positions = self.parts["positions"][: self.rows].long()
        selected = self.parts["selected"][: self.selected].long()
        logit_rows = self.parts["logit_rows"][: self.samples].long()
        earlier = self.sampled[(-1 - tokens).clamp(min=0)]
        return torch.where(tokens < 0, earlier, tokens), positions, selected, logit_rows


class CudaBatch(NamedTuple):
    inputs: Inputs
    pool: TorchKVPool


class InputBuffer:
    """Names the parts of a buffer. The copies on the host and on the device have one layout."""

    def __init__(self, words: Tensor, batch: Batch) -> None:
        self.words = words
        self.parts: dict[str, Tensor] = {}
        start = 0
        for name, size in _sizes(batch).items():
            self.parts[name] = words[start : start + size].view(TYPES.get(name, torch.int32))
            start += size

    @staticmethod
    def size(batch: Batch) -> int:
        return sum(_sizes(batch).values())

    def fill(self, batch: Batch, tiling: Tiling, bucket: int) -> int:
        """Write the batch into a host copy, and return how many words the device needs."""
        rows = batch.row_count
        samples = batch.samples[: batch.sample_count]
        positions = batch.positions[:rows]
        tables = batch.tables[: batch.span_count, : positions.max() // BLOCK_SIZE + 1]
        blocks = tables[batch.owners[:rows], positions // BLOCK_SIZE]
        decode, prefill = tiling.cut(batch.spans[: batch.span_count], bucket, tables.shape[1])
        counts = (rows, len(samples), decode[:, 1].sum(), len(decode), len(prefill))
        inverse = 1 / np.maximum(samples["temperature"], 1e-30)
        values = {
            **{f"count_{name}": np.array([n]) for name, n in zip(COUNTS, counts, strict=True)},
            "tokens": batch.tokens[:rows],
            "positions": positions,
            "blocks": blocks,
            "selected": _zero_filled(batch.selected[: batch.selected_count], len(batch.selected)),
            "logit_rows": _zero_filled(samples["selected"], len(batch.samples)),
            "inverse_temperature": np.where(samples["temperature"] > 0, inverse, 0),
            "top_k": samples["top_k"],
            "top_p": samples["top_p"],
            "log_min_p": np.log(np.maximum(samples["min_p"], 1e-38)),
            "key": samples["key"].astype(np.int64),
            "decode_tiles": decode,
            "prefill_tiles": prefill,
            "tables": tables,
        }
        for name, value in values.items():
            self.parts[name].numpy()[: value.size] = value.ravel()
        return len(self.words) - len(self.parts["tables"]) + tables.size


def _zero_filled(indices: NDArray[Any], size: int) -> NDArray[Any]:
    """Pad with zeros: padding is gathered too, so it must not name a row of an earlier step."""
    return np.concatenate([indices, np.zeros(size - len(indices), indices.dtype)])


def _sizes(batch: Batch) -> dict[str, int]:
    """Return each part's size in words. Block tables come last, as a step uses few of them."""
    rows, samples = len(batch.tokens), len(batch.samples)
    sizes = {
        **{f"count_{name}": 1 for name in COUNTS},
        **dict.fromkeys(("tokens", "positions", "blocks", "selected"), rows),
        **dict.fromkeys(("logit_rows", *PER_SAMPLE), samples),
        "key": 2 * samples,
        **dict.fromkeys(("decode_tiles", "prefill_tiles"), 3 * rows),
        "tables": batch.tables.size,
    }
    return {name: size + -size % ALIGNMENT for name, size in sizes.items()}
