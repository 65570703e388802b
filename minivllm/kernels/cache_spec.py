"""What each layer asks of the KV cache. A backend lays its pool out from a model's specs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    """Rotary position embedding, over the first `2 * len(frequencies)` values of each head."""

    frequencies: tuple[float, ...]
    amplitude: float

    def table(self, length: int) -> Tensor:
        """Each position's cosines, then its sines. Angles are float32 products, as in training."""
        angles = torch.outer(torch.arange(length).float(), torch.tensor(self.frequencies)).double()
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude).float()


@dataclass(frozen=True)
class AttentionSpec:
    """One attention layer: the keys and values that it caches, and how it reads them.

    The layers that share a pool must agree in `heads`, `kv_heads`, `head_size` and `dtype`.
    """

    layer: int  # its place in the pool
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # how many positions a query sees, its own included; 0 is full attention
    softcap: float = 0  # scores become softcap * tanh(score / softcap)
    rope: Rope | None = None
    dtype: str = "fp32"  # of the keys and values, as the setting `kv_dtype` names it


def values_per_token(specs: Sequence[AttentionSpec]) -> int:
    return sum(2 * spec.kv_heads * spec.head_size for spec in specs)


def rope_tables(specs: Sequence[AttentionSpec], length: int) -> dict[Rope | None, Tensor]:
    """One table for each rope, however many layers share it."""
    return {rope: rope.table(length) for rope in {spec.rope for spec in specs} if rope}
