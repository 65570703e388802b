"""The recurrence that the gated delta net and Mamba-2 share, with the convolution before it."""

import torch

from minivllm.kernels.cache_spec import ConvSpec, RecurrentSpec
from minivllm.kernels.ops import Activation, ForwardBatch, Hidden
from minivllm.layers.conv import CausalConv
from minivllm.layers.weights import Weights


class LinearAttention:
    def __init__(
        self, weights: Weights, spec: RecurrentSpec, taps: int, bias: bool, activation: Activation
    ) -> None:
        """`taps`, `bias` and `activation` are the convolution's."""

        def by_head(name: str) -> torch.Tensor:
            return weights.source.tensor(weights.prefix + name, spec.heads).float()

        self.channels = 2 * spec.key_heads * spec.key_size + spec.heads * spec.value_size
        conv = ConvSpec(spec.layer, self.channels, taps)
        rates = -by_head("A_log").double().exp().float()  # so that no library's last bit shows
        skip = by_head("D") if spec.rule == "ssm" else torch.zeros(spec.heads)
        self.specs = conv, spec
        self._conv = CausalConv(weights["conv1d"], conv, bias, activation)
        self._weight = weights.ops.load_vector(torch.stack([rates, by_head("dt_bias"), skip]))
        self._spec = spec
        self._ops = weights.ops

    def __call__(self, batch: ForwardBatch, qkv: Hidden, gates: Hidden) -> Hidden:
        qkv = self._conv(batch, qkv)
        return self._ops.linear_attention(batch, qkv, gates, self._weight, self._spec)
