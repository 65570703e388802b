"""The gated delta net: linear attention by the delta rule, a norm on each head, and a gate."""

from collections.abc import Collection
from typing import Literal

import torch
from torch import Tensor

from minivllm.kernels.cache_spec import RecurrentSpec
from minivllm.kernels.ops import Activation, ForwardBatch, Hidden
from minivllm.layers.linear import Linear, interleaved
from minivllm.layers.linear_attention import LinearAttention
from minivllm.layers.mixer import Mixer
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights

# The projections that a checkpoint stores as one module, interleaved by key head.
Fused = Literal["ba", "qkvz"]


class GatedDeltaNet(Mixer):
    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        spec: RecurrentSpec,
        taps: int,
        activation: Activation,
        eps: float,
        fused: Collection[Fused],
    ) -> None:
        values = spec.heads * spec.value_size
        self._core = LinearAttention(weights, spec, taps, False, activation)
        out = Linear(weights, ["out_proj"], values, [hidden_size], False)
        super().__init__(weights.ops, self._core.specs, out)
        self._widths = [2 * spec.heads, values, self._core.channels]
        # Queries, keys and values come last, where rounding to 4 bits takes the most care.
        sizes = {"ba": 2 * spec.heads} if "ba" in fused else {"b": spec.heads, "a": spec.heads}
        if "qkvz" in fused:
            sizes["qkvz"] = values + self._core.channels
        else:
            sizes |= {"z": values, "qkv": self._core.channels}
        modules = [f"in_proj_{name}" for name in sizes]
        order = _order(spec, fused) if fused else None
        self._in = Linear(weights, modules, hidden_size, list(sizes.values()), False, order=order)
        if spec.tiled:  # an adapter has transformers' order of heads, and not the file's
            self._in.modules.order, out.modules.input_order = _tiled_orders(spec)
        self._norm = RMSNorm(weights, {"norm": spec.heads}, spec.value_size, eps)
        self._value_size = spec.value_size

    def _mix(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        ba, z, qkv = self._split(self._in(x), self._widths)
        y = self._ops.norm_heads(self._core(batch, qkv, ba), self._norm.weight, self._value_size)
        return self._ops.gate(y, z, "silu")


def _tiled_orders(spec: RecurrentSpec) -> tuple[Tensor, Tensor]:
    """Where transformers has each of b, a, z, the queries, keys and values; and each result."""
    heads = torch.arange(spec.heads).view(spec.key_heads, -1).T.flatten()
    values = torch.arange(spec.heads * spec.value_size).view(spec.heads, -1)[heads].flatten()
    parts = [heads, heads, values, torch.arange(2 * spec.key_heads * spec.key_size), values]
    shifted = [part + sum(map(len, parts[:index])) for index, part in enumerate(parts)]
    return torch.cat(shifted), values


def _order(spec: RecurrentSpec, fused: Collection[Fused]) -> Tensor:
    """The stored outputs that are b, a, z, and the queries, keys and values."""
    keys, values = spec.key_heads * spec.key_size, spec.heads * spec.value_size
    gates = 2 * spec.heads
    order = torch.arange(gates + 2 * (keys + values))
    if "ba" in fused:
        order[:gates] = torch.cat(interleaved(spec.key_heads, [spec.heads, spec.heads]))
    if "qkvz" in fused:
        *qkv, z = interleaved(spec.key_heads, [keys, keys, values, values])
        order[gates:] = gates + torch.cat([z, *qkv])
    return order
