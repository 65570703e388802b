"""The feed-forward layer."""

from typing import Protocol

from minivllm.kernels.ops import Activation, Hidden
from minivllm.layers.linear import Linear
from minivllm.layers.weights import Weights


class FeedForward(Protocol):
    def __call__(self, x: Hidden, residual: Hidden | None = None) -> Hidden: ...


class MLP:
    """down(activation(gate(x)) * up(x)), or with only two `modules`, down(activation(up(x))).

    If it is `fused`, the first of two modules holds the gate and then the up projection.
    """

    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        inner_size: int,
        activation: Activation,
        bias: bool = False,
        modules: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
        fused: bool = False,
    ) -> None:
        *up, down = modules
        gated = fused or len(up) == 2
        self._up = Linear(weights, up, hidden_size, [inner_size] * (1 + gated), bias, gated)
        self._down = Linear(weights, [down], inner_size, [hidden_size], bias)
        self._activation: Activation = activation

    def __call__(self, x: Hidden, residual: Hidden | None = None) -> Hidden:
        return self._down(self._up(x, self._activation), residual=residual)
