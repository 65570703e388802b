"""Causal self-attention over the paged KV cache, with its two projections."""

from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.interface import ForwardBatch, Hidden
from minivllm.layers.linear import Linear
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights


class Attention:
    is_last = False  # after the last layer's attention, only the selected rows are computed

    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        spec: AttentionSpec,
        qkv_bias: bool,
        out_bias: bool,
        qk_norm: RMSNorm | None = None,
        modules: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj"),
    ) -> None:
        *qkv, out = modules
        sizes = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        self.spec = spec
        self._ops = weights.ops
        self._qkv = Linear(weights, qkv, hidden_size, sizes, qkv_bias)
        self._qk_norm = qk_norm
        self._out = Linear(weights, [out], sizes[0], [hidden_size], out_bias)

    def __call__(self, batch: ForwardBatch, x: Hidden, residual: Hidden | None = None) -> Hidden:
        qkv = self._qkv(x)
        if self._qk_norm:
            qkv = self._ops.qk_norm(qkv, self._qk_norm.weight, self.spec)
        context = self.output_rows(batch, self._ops.attention(batch, qkv, self.spec))
        if residual is not None:
            residual = self.output_rows(batch, residual)
        return self._out(context, residual=residual)

    def output_rows(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        """The rows of `x` that this layer's output has."""
        return self._ops.select_hidden(batch, x) if self.is_last else x
