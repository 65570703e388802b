"""An encoder's self-attention: in both directions, and with no KV cache."""

from minivllm.kernels.cache_spec import EncoderAttentionSpec
from minivllm.kernels.ops import ForwardBatch, Hidden, Ops, VectorWeight
from minivllm.layers.linear import Linear
from minivllm.layers.mixer import Mixer


class EncoderAttention(Mixer):
    def __init__(
        self,
        ops: Ops,
        spec: EncoderAttentionSpec,
        qkv: Linear,
        out: Linear,
        rope: VectorWeight | None = None,
        distance_bias: VectorWeight | None = None,
    ) -> None:
        """Layers may share the last two, which `Ops.encoder_attention` describes."""
        super().__init__(ops, [], out)
        self.spec = spec
        self._qkv = qkv
        self._rope = rope
        self._distance_bias = distance_bias

    def _mix(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        qkv = self._qkv(x)
        return self._ops.encoder_attention(batch, qkv, self.spec, self._rope, self._distance_bias)
