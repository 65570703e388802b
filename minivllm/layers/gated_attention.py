"""Attention whose result passes a sigmoid gate, which comes from the queries' projection."""

import torch

from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.ops import ForwardBatch, Hidden
from minivllm.layers.linear import Linear, interleaved
from minivllm.layers.mixer import Mixer
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights


class GatedAttention(Mixer):
    def __init__(
        self, weights: Weights, hidden_size: int, spec: AttentionSpec, bias: bool, qk_norm: RMSNorm
    ) -> None:
        width, kv_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        out = Linear(weights, ["o_proj"], width, [hidden_size], bias)
        super().__init__(weights.ops, [spec], out)
        sizes = [2 * width, kv_width, kv_width]
        queries, gates = interleaved(spec.heads, [width, width])
        order = torch.cat([gates, queries, torch.arange(2 * width, sum(sizes))])
        modules = ["q_proj", "k_proj", "v_proj"]
        self._in = Linear(weights, modules, hidden_size, sizes, bias, order=order)
        self._widths = [width, width + 2 * kv_width]
        self._qk_norm = qk_norm
        self._spec = spec

    def _mix(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        gates, qkv = self._split(self._in(x), self._widths)
        qkv = self._ops.norm_heads(qkv, self._qk_norm.weight, self._spec.head_size)
        return self._ops.gate(self._ops.attention(batch, qkv, self._spec), gates, "sigmoid")
