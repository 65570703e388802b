"""A mixture of experts, beside an MLP that every token passes."""

from minivllm.kernels.ops import Hidden
from minivllm.kernels.weight_file import Fields
from minivllm.layers.mlp import FeedForward
from minivllm.layers.weights import Weights


class SharedExpertMoE:
    def __init__(self, routed: FeedForward, shared: FeedForward) -> None:
        self._routed = routed
        self._shared = shared

    def __call__(self, x: Hidden, residual: Hidden | None = None) -> Hidden:
        return self._routed(x, self._shared(x, residual))


class GatedExpert:
    """An MLP's result times a sigmoid, one for each token."""

    def __init__(self, weights: Weights, hidden_size: int, mlp: FeedForward) -> None:
        """`weights` are the gate's. Like a router's, they stay in floats."""

        def pack() -> list[Fields]:
            weight = weights.source.tensor(f"{weights.prefix}weight", 1, hidden_size)
            return [weights.ops.pack_linear(weight, None, False)]

        self._gate = weights.add_parameter("weight", pack)
        self._mlp = mlp
        self._ops = weights.ops

    def __call__(self, x: Hidden, residual: Hidden | None = None) -> Hidden:
        gate = self._ops.linear(x, self._gate.data[0])
        return self._ops.gate(self._mlp(x), gate, "sigmoid", residual)
