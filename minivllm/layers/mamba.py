"""Mamba-2: a selective state space, then a gate, and a norm on each group of heads."""

from minivllm.kernels.cache_spec import RecurrentSpec
from minivllm.kernels.ops import Activation, ForwardBatch, Hidden
from minivllm.layers.linear import Linear
from minivllm.layers.linear_attention import LinearAttention
from minivllm.layers.mixer import Mixer
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights


class Mamba2(Mixer):
    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        spec: RecurrentSpec,
        taps: int,
        activation: Activation,
        eps: float,
        conv_bias: bool,
        bias: bool,
    ) -> None:
        inner = spec.heads * spec.value_size
        self._core = LinearAttention(weights, spec, taps, conv_bias, activation)
        out = Linear(weights, ["out_proj"], inner, [hidden_size], bias)
        super().__init__(weights.ops, self._core.specs, out)
        self._widths = [inner, self._core.channels, spec.heads]
        self._in = Linear(weights, ["in_proj"], hidden_size, [sum(self._widths)], bias)
        self._norm = RMSNorm(weights, "norm", inner, eps)
        self._group_size = inner // spec.key_heads

    def _mix(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        z, xbc, dt = self._split(self._in(x), self._widths)
        y = self._ops.gate(self._core(batch, xbc, dt), z, "silu")
        return self._ops.norm_heads(y, self._norm.weight, self._group_size)
