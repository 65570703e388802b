"""A causal convolution over a few tokens, and LFM2's mixer, which is little more."""

import torch

from minivllm.kernels.cache_spec import ConvSpec
from minivllm.kernels.ops import Activation, ForwardBatch, Hidden
from minivllm.layers.linear import Linear
from minivllm.layers.mixer import Mixer
from minivllm.layers.weights import Weights


class CausalConv:
    def __init__(
        self, weights: Weights, spec: ConvSpec, bias: bool, activation: Activation | None = None
    ) -> None:
        source, prefix = weights.source, weights.prefix
        taps = source.tensor(f"{prefix}weight", spec.channels, spec.taps)
        shift = source.tensor(f"{prefix}bias", 1, spec.channels) if bias else torch.zeros(1)
        rows = [taps.t().float(), shift.float().expand(1, spec.channels)]
        self.spec = spec
        self._weight = weights.ops.load_vector(torch.cat(rows))
        self._activation = activation
        self._ops = weights.ops

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        return self._ops.causal_conv(batch, x, self._weight, self.spec, self._activation)


class ShortConv(Mixer):
    """A convolution between two linear gates."""

    def __init__(self, weights: Weights, spec: ConvSpec, bias: bool) -> None:
        size = spec.channels
        super().__init__(weights.ops, [spec], Linear(weights, ["out_proj"], size, [size], bias))
        self._in = Linear(weights, ["in_proj"], size, [size] * 3, bias)
        self._conv = CausalConv(weights["conv"], spec, bias)

    def _mix(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        before, after, values = self._split(self._in(x), [self._conv.spec.channels] * 3)
        return self._ops.gate(self._conv(batch, self._ops.gate(values, before)), after)
