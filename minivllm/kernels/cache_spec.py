"""What each layer asks of the KV cache. A backend lays its pools out from a model's specs.

Layers that keep the same kind of thing form a *cache group*, with a pool and a block table of its
own. Every table only grows, and a full block never changes, whatever the group.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE

MAX_DISTANCE = 128  # between a query and a key; further keys get the same bias as at this one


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
    """One attention layer: the keys and values that it caches, and how it reads them."""

    layer: int  # whose keys and values it reads
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # how many positions a query sees, its own included; 0 is full attention
    softcap: float = 0  # scores become softcap * tanh(score / softcap)
    rope: Rope | None = None
    dtype: str = "fp32"  # of the keys and values, as the setting `kv_dtype` names it
    shared: bool = False  # `layer` is an earlier one, so this one's input has only queries
    rope_axes: tuple[int, ...] = ()  # for M-RoPE: the axis whose position each frequency takes


@dataclass(frozen=True)
class EncoderAttentionSpec:
    """Attention in both directions, over a sequence that lies whole in one step: no cache."""

    heads: int
    head_size: int
    scale: float
    reach: int = 0  # how far a query sees to either side; 0 is the whole sequence


@dataclass(frozen=True)
class ConvSpec:
    """A causal convolution of each channel by itself. A block keeps its tokens' inputs."""

    layer: int
    channels: int
    taps: int  # at most BLOCK_SIZE

    @property
    def floats(self) -> int:
        return BLOCK_SIZE * self.channels


@dataclass(frozen=True)
class RecurrentSpec:
    """Linear attention: for each head, state = decay * state + outer(key, update).

    A block keeps what its tokens add, and once it is full, the state after them. So no state is
    ever overwritten: rejected draft tokens need no undoing, and a full block is a checkpoint.
    """

    layer: int
    rule: Literal["delta", "ssm"]  # the gated delta rule, or Mamba-2's
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    tiled: bool = False  # whether head h has the keys h % key_heads, and not its neighbours'

    @property
    def columns(self) -> tuple[int, int, int]:
        """Where the queries, keys and values begin. To Mamba they are C, B and x."""
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        return (0, keys, 2 * keys) if self.rule == "delta" else (values + keys, values, 0)

    @property
    def floats(self) -> int:
        per_token = self.key_heads * self.key_size + self.heads * (self.value_size + 2)
        return self.heads * self.key_size * self.value_size + BLOCK_SIZE * per_token


StateSpec = ConvSpec | RecurrentSpec
CacheSpec = AttentionSpec | StateSpec


class CacheGroup(NamedTuple):
    """The layers of one pool: attention of one window and shape, or else all that is recurrent.

    Recurrent layers read only the block of a span's first row and the one before. A later block may
    be NO_BLOCK, and is then not kept.
    """

    attention: tuple[AttentionSpec, ...] = ()
    states: tuple[StateSpec, ...] = ()

    @property
    def window(self) -> int:
        return self.attention[0].window if self.attention else 0

    @property
    def values_per_token(self) -> int:
        return sum(2 * spec.kv_heads * spec.head_size for spec in self.attention)

    def rope_tables(self, length: int) -> dict[Rope | None, Tensor]:
        """One table for each rope, however many layers share it."""
        return {rope: rope.table(length) for rope in {s.rope for s in self.attention} if rope}


def cache_groups(specs: Sequence[CacheSpec]) -> list[CacheGroup]:
    """Full attention comes first, then windows, then the recurrent layers."""
    kinds: dict[Hashable, list[AttentionSpec]] = {}
    attention = [spec for spec in specs if isinstance(spec, AttentionSpec) and not spec.shared]
    for spec in sorted(attention, key=lambda spec: spec.window):
        kinds.setdefault((spec.window, spec.heads, spec.kv_heads, spec.head_size), []).append(spec)
    groups = [CacheGroup(attention=tuple(kind)) for kind in kinds.values()]
    states = tuple(spec for spec in specs if not isinstance(spec, AttentionSpec))
    return [*groups, CacheGroup(states=states)] if states else groups


def locate(groups: Sequence[CacheGroup], spec: CacheSpec) -> tuple[int, int]:
    """Return the index of the group that has this layer's cache, and the layer's place in it."""
    return next(
        (index, place)
        for index, group in enumerate(groups)
        for place, each in enumerate((*group.attention, *group.states))
        if type(each) is type(spec) and each.layer == spec.layer
    )
