"""A step's tokens, attention metadata and sampling parameters, as named parts of one buffer.

One copy to the device refills them all, at the fixed addresses that a CUDA graph needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels import adapter_tiles
from minivllm.kernels.batch import BLOCK_SIZE, ROPE_AXES, Batch
from minivllm.kernels.cache_spec import CacheSpec, locate
from minivllm.kernels.cuda.tiling import Grid, Tiles, Tiling
from minivllm.kernels.ops import MAX_ADAPTERS
from minivllm.kernels.torch_pool import TorchKVPool

ALIGNMENT = 4  # words
PER_ROW = ("tokens", "positions", "owners", "token_types", "lookahead")
PER_SAMPLE = ("inverse_temperature", "top_k", "top_p", "log_min_p", "key")
FLOAT_PARTS = ("inverse_temperature", "top_p", "log_min_p")
TYPES = dict.fromkeys(FLOAT_PARTS, torch.float32) | {"key": torch.int64}  # the rest are int32
TILE_KINDS = ("decode", "prefill")
ADAPTER_TILE = 16  # rows; a tensor core takes no fewer
ADAPTED = ("all", "selected")  # the rows that a linear layer may be given

Parts = dict[str, Tensor]
Values = dict[str, Any]  # arrays and numbers, by the name of their part


class AdaptedRows(NamedTuple):
    """`AdapterTiles` on the device."""

    tile_count: Tensor
    tiles: Tensor
    rows: Tensor


@dataclass(frozen=True)
class Inputs:
    """A step on the device. Sizes are padded; the true ones are parts, such as `count_rows`."""

    batch: Batch  # on the host, for the fallbacks alone: a graph would keep what it read there
    rows: int
    selected: int
    samples: int
    sequences: int
    grids: Sequence[tuple[Grid, ...]]  # for each cache group of attention
    parts: Parts
    group_parts: Sequence[Parts]  # each cache group's own, with the common ones
    sampled: Tensor  # the previous step's tokens, until this step's replace them
    not_finite: Tensor | None  # for the sampler to mark its samples in, as `Outcome` has them
    adapted: bool = False  # whether LoRA's kernels are launched
    embeddings: Sequence[tuple[int, NDArray[np.float32]]] = ()  # as the batch's; never in a graph

    def adapted_rows(self, which: str) -> AdaptedRows | None:
        parts = (self.parts[f"{which}_{name}"] for name in AdaptedRows._fields)
        return AdaptedRows(*parts) if self.adapted else None

    def indices(self) -> tuple[Tensor, ...]:
        """Like `Batch.indices`, with each pending token replaced by the one that was sampled."""
        tokens = self.parts["tokens"][: self.rows].long()
        positions = self.parts["positions"][: self.rows].long()
        selected = self.parts["selected"][: self.selected].long()
        logit_rows = self.parts["logit_rows"][: self.samples].long()
        earlier = self.sampled[(-1 - tokens).clamp(min=0)]
        return torch.where(tokens < 0, earlier, tokens), positions, selected, logit_rows


class LayerCache(NamedTuple):
    """A layer's place in a pool, and the step as that pool's cache group sees it."""

    pool: TorchKVPool
    place: int
    parts: Parts
    grids: tuple[Grid, ...]


class CudaBatch(NamedTuple):
    inputs: Inputs
    pools: Sequence[TorchKVPool]

    def cache(self, spec: CacheSpec) -> LayerCache:
        group, place = locate([pool.group for pool in self.pools], spec)
        pool = self.pools[group]
        grids = self.inputs.grids[group] if pool.group.attention else ()
        return LayerCache(pool, place, self.inputs.group_parts[group], grids)


class InputBuffer:
    """Names the parts of a buffer. The copies on the host and on the device have one layout."""

    def __init__(self, words: Tensor, batch: Batch) -> None:
        self.words = words
        sizes = _sizes(batch)
        pieces = words.split([sum(each.values()) for each in sizes])
        *own, self.parts = map(_named, pieces, sizes)
        self.group_parts = [self.parts | each for each in own]

    @staticmethod
    def size(batch: Batch) -> int:
        return sum(sum(each.values()) for each in _sizes(batch))

    def fill(self, batch: Batch, tilings: Sequence[Tiling], bucket: int) -> int:
        """Write the batch into a host copy, and return how many words the device needs.

        `tilings` are those of the cache groups of attention, which come first.
        """
        spans = batch.spans[: batch.span_count]
        owners = batch.owners[: batch.row_count]
        indices = batch.positions[: batch.row_count] // BLOCK_SIZE
        tables = batch.tables[:, : len(spans), : indices.max() + 1]
        for group, (parts, table) in enumerate(zip(self.group_parts, tables, strict=True)):
            if group < len(tilings):
                offsets = group * table.size + table.shape[1] * np.arange(len(spans))
                values = _tile_values(tilings[group].cut(spans, bucket, offsets))
            else:
                values = {
                    "span_offsets": np.arange(len(owners)) - spans["row"][owners],  # in its span
                    "previous_blocks": table[owners, indices - 1],
                }
            _write(parts, values | {"blocks": table[owners, indices]})
        tables = tables[: len(tilings)]
        _write(self.parts, _common_values(batch) | {"tables": tables})
        if batch.adapted:
            _write(self.parts, _adapter_values(batch))
        return len(self.words) - len(self.parts["tables"]) + tables.size


def _named(words: Tensor, sizes: dict[str, int]) -> Parts:
    pieces = zip(sizes, words.split(list(sizes.values())), strict=True)
    return {name: piece.view(TYPES.get(name, torch.int32)) for name, piece in pieces}


def _write(parts: Parts, values: Values) -> None:
    for name, value in values.items():
        parts[name].numpy()[: np.size(value)] = np.ravel(value)


def _common_values(batch: Batch) -> Values:
    rows = batch.row_count
    spans = batch.spans[: batch.span_count]
    samples = batch.samples[: batch.sample_count]
    inverse = 1 / np.maximum(samples["temperature"], 1e-30)
    return {
        "count_rows": rows,
        "count_samples": len(samples),
        "count_spans": len(spans),
        "spans": np.stack([spans["row"], spans["length"]], axis=1),
        **{name: getattr(batch, name)[:rows] for name in PER_ROW},
        "rope_shifts": batch.rope_shifts[:, :rows].T,
        "selected": _zero_filled(batch.selected[: batch.selected_count], len(batch.selected)),
        "logit_rows": _zero_filled(samples["selected"], len(batch.samples)),
        "inverse_temperature": np.where(samples["temperature"] > 0, inverse, 0),
        "top_k": samples["top_k"],
        "top_p": samples["top_p"],
        "log_min_p": np.log(np.maximum(samples["min_p"], 1e-38)),
        "key": samples["key"].astype(np.int64),
    }


def _tile_values(tiles: Sequence[Tiles]) -> Values:
    values: Values = {}
    for kind, (places, splits) in zip(TILE_KINDS, tiles, strict=True):
        values |= {f"{kind}_tiles": places, f"{kind}_counts": (len(places), splits)}
    return values


def _adapter_values(batch: Batch) -> Values:
    slots = batch.adapters[: batch.row_count]
    selected = slots[batch.selected[: batch.selected_count]]
    values: Values = {}
    for which, own in zip(ADAPTED, (slots, selected), strict=True):
        rows, tiles = adapter_tiles.cut_by_adapter(own, ADAPTER_TILE)
        values |= {
            f"{which}_tile_count": len(tiles),
            f"{which}_tiles": tiles,
            f"{which}_rows": rows,
        }
    return values


def _zero_filled(indices: NDArray[Any], size: int) -> NDArray[Any]:
    """Pad with zeros: padding is gathered too, so it must not name a row of an earlier step."""
    return np.concatenate([indices, np.zeros(size - len(indices), indices.dtype)])


def _sizes(batch: Batch) -> list[dict[str, int]]:
    """Return the words of each part: for each cache group, and then the common ones.

    Block tables come last, as a step uses few of them.
    """
    rows, samples = len(batch.tokens), len(batch.samples)
    group = {
        **{f"{kind}_counts": 2 for kind in TILE_KINDS},  # of tiles, and of each one's splits
        **dict.fromkeys(("blocks", "previous_blocks", "span_offsets"), rows),
        **{f"{kind}_tiles": 3 * rows for kind in TILE_KINDS},
    }
    tiles = adapter_tiles.WORDS * min(rows, MAX_ADAPTERS + rows // ADAPTER_TILE)
    lora = {"tile_count": 1, "tiles": tiles, "rows": rows}
    common = {
        **dict.fromkeys(("count_rows", "count_samples", "count_spans"), 1),
        **dict.fromkeys((*PER_ROW, "selected"), rows),
        "spans": 2 * len(batch.spans),
        "rope_shifts": ROPE_AXES * rows,
        **{f"{which}_{name}": size for which in ADAPTED for name, size in lora.items()},
        **dict.fromkeys(("logit_rows", *PER_SAMPLE), samples),
        "key": 2 * samples,
        "tables": batch.tables.size,
    }
    every = [*[group] * len(batch.tables), common]
    return [{name: size + -size % ALIGNMENT for name, size in each.items()} for each in every]
