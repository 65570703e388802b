"""What the towers share: a pre-norm transformer over an image's patches.

On a CPU the patches go through each layer in runs of a fixed length, each run on one thread. So the
shapes of torch's products, and with them the bits, do not depend on the number of threads.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from minivllm.layers.weights import WeightSource
from minivllm.wire.messages import VisionConfig

CPU_ROWS = 256  # patches in a run

Map = Callable[..., Iterator["Rows"]]  # as the built-in, but perhaps on threads


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


@dataclass(frozen=True)
class TowerWeights:
    """Products run in `dtype`. Norms, and the sums between layers, are in float32."""

    source: WeightSource
    config: VisionConfig
    place: torch.device
    dtype: torch.dtype

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.source.tensor(name, *shape).to(self.place, torch.float32, copy=True)

    def dense(self, modules: str | list[str], *shape: int, bias: bool = True) -> Dense:
        """Stack the modules, each of this shape. A convolution's kernel is flattened."""

        def stacked(part: str, *shape: int) -> Tensor:
            names = [modules] if isinstance(modules, str) else modules
            parts = [self.source.tensor(f"{name}.{part}", *shape) for name in names]
            return torch.cat(parts).to(self.place, self.dtype)

        weight = stacked("weight", *shape).flatten(1)
        return Dense(weight, stacked("bias", shape[0]) if bias else None)

    def norm(self, module: str) -> Callable[[Tensor], Tensor]:
        size = self.config.hidden_size
        weight, bias = (self.floats(f"{module}.{part}", size) for part in ("weight", "bias"))
        return lambda x: F.layer_norm(x, (size,), weight, bias, self.config.eps)


class LayerNames(NamedTuple):
    attention_norm: str
    qkv: list[str]  # three modules, or one that has them all
    out: str
    mlp_norm: str
    up: str
    down: str


class Rows(NamedTuple):
    """A run of patches between two layers."""

    x: Tensor
    rope: Tensor | None  # cosines and sines: [2, rows, head size]
    qkv: Sequence[Tensor] = ()  # for the next layer, each [heads, rows, head size]


class Layer:
    def __init__(self, weights: TowerWeights, prefix: str, names: LayerNames) -> None:
        size, inner = weights.config.hidden_size, weights.config.intermediate_size
        fused = [prefix + name for name in names.qkv]
        self._heads = weights.config.num_heads
        self._attention_norm = weights.norm(prefix + names.attention_norm)
        self._qkv = weights.dense(fused, 3 * size // len(fused), size)
        self._out = weights.dense(prefix + names.out, size, size)
        self._mlp_norm = weights.norm(prefix + names.mlp_norm)
        self._up = weights.dense(prefix + names.up, inner, size)
        self._down = weights.dense(prefix + names.down, size, inner)

    def project(self, rows: Rows) -> Rows:
        qkv = self._qkv(self._attention_norm(rows.x)).unflatten(1, (3, self._heads, -1))
        q, k, v = qkv.permute(1, 2, 0, 3)
        if rows.rope is not None:
            q, k = _rotate(q, rows.rope), _rotate(k, rows.rope)
        return rows._replace(qkv=(q, k, v))

    def attend(self, keys: Tensor, values: Tensor, rows: Rows) -> Rows:
        attended = F.scaled_dot_product_attention(rows.qkv[0][None], keys[None], values[None])[0]
        x = rows.x + self._out(attended.transpose(0, 1).flatten(1))
        x += self._down(F.gelu(self._up(self._mlp_norm(x)), approximate="tanh"))
        return Rows(x, rows.rope)


class Tower:
    """A family's `__init__` calls this one, and then sets `layers`."""

    layers: list[Layer]

    def __init__(self, weights: TowerWeights) -> None:
        self.config = weights.config
        self._mean = torch.tensor(self.config.mean, device=weights.place)
        self._std = torch.tensor(self.config.std, device=weights.place)

    def __call__(self, rgb: Tensor, each: Map) -> Tensor:
        """Turn bytes, [height, width, 3], into float32 embeddings, [tokens, output size]."""
        x, rope = self.embed(self._patches(rgb))
        step = CPU_ROWS if x.is_cpu else len(x)
        cuts = [slice(at, at + step) for at in range(0, len(x), step)]
        runs = [Rows(x[cut], None if rope is None else rope[:, cut]) for cut in cuts]
        for layer in self.layers:
            runs = list(each(layer.project, runs))
            keys, values = (torch.cat([rows.qkv[part] for rows in runs], 1) for part in (1, 2))
            runs = list(each(functools.partial(layer.attend, keys, values), runs))
        x = torch.cat([rows.x for rows in runs])
        return self.merge(x.unflatten(0, (-1, self.config.merge_size**2))).float()

    def embed(self, patches: Tensor) -> tuple[Tensor, Tensor | None]:
        """Take [rows, columns, 3, size, size]. Return the vectors and the rope, `by_token`."""
        raise NotImplementedError

    def merge(self, x: Tensor) -> Tensor:
        """Turn each token's patches, [tokens, patches, hidden size], into its embedding."""
        raise NotImplementedError

    def by_token(self, grid: Tensor) -> Tensor:
        """Flatten [rows, columns, ...] so that the patches of each token lie together."""
        side = self.config.merge_size
        squares = grid.unflatten(1, (-1, side)).unflatten(0, (-1, side))
        return torch.flatten(squares.transpose(1, 2), 0, 3)

    def _patches(self, rgb: Tensor) -> Tensor:
        size = self.config.patch_size
        scaled = (rgb.to(self._mean.device) - self._mean) / self._std
        return scaled.unfold(0, size, size).unfold(1, size, size)


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * rope[0] + torch.cat([-second, first], -1) * rope[1]).to(x.dtype)
