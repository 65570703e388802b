"""Causal self-attention over the paged KV cache, with its two projections."""

from torch import Tensor

from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.ops import ForwardBatch, Hidden
from minivllm.layers.linear import Linear
from minivllm.layers.mixer import Mixer
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights


class Attention(Mixer):
    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        spec: AttentionSpec,
        qkv_bias: bool,
        out_bias: bool,
        qk_norm: RMSNorm | None = None,
        modules: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj"),
        sinks: Tensor | None = None,
    ) -> None:
        """A layer that reads another's keys and values has no modules for them."""
        *qkv, out = modules
        sizes = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        super().__init__(
            weights.ops, [spec], Linear(weights, [out], sizes[0], [hidden_size], out_bias)
        )
        self.spec = spec
        self._qkv = Linear(weights, qkv, hidden_size, sizes[:1] if spec.shared else sizes, qkv_bias)
        self._qk_norm = qk_norm
        self._sinks = None if sinks is None else weights.ops.load_vector(sinks)

    def _mix(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        qkv = self._qkv(x)
        if self._qk_norm:
            qkv = self._ops.norm_heads(qkv, self._qk_norm.weight, self.spec.head_size)
        return self._ops.attention(batch, qkv, self.spec, self._sinks)
