"""Gemma 4's per-layer embeddings: each layer gets a short vector of its own for each token."""

from minivllm.kernels.ops import Activation, ForwardBatch, Hidden
from minivllm.layers.linear import Linear, embedding
from minivllm.layers.norm import RMSNorm
from minivllm.layers.weights import Weights


class PerLayerEmbedding:
    """All layers' inputs, side by side: a table's row, plus a projection of the embedding."""

    def __init__(
        self, weights: Weights, rows: int, hidden_size: int, layers: int, size: int, eps: float
    ) -> None:
        width = layers * size
        self._table = embedding(weights, "embed_tokens_per_layer", rows, width)
        self._project = Linear(weights, ["per_layer_model_projection"], hidden_size, [width], False)
        # Scaling a norm's input by hidden_size ** -0.5 only changes what its epsilon weighs.
        self._norm = RMSNorm(
            weights, {"per_layer_projection_norm": layers}, size, eps * hidden_size
        )
        self._size = size
        self._ops = weights.ops

    def __call__(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        looked_up = self._ops.embed(batch, self._table.data[0], scale=(self._size / 2) ** 0.5)
        projected = self._ops.norm_heads(self._project(x), self._norm.weight, self._size)
        return self._ops.scale(projected, 0.5**0.5, residual=looked_up)


class PerLayerInput:
    """The branch by which a layer adds its own input, gated by the hidden state."""

    def __init__(
        self, weights: Weights, hidden_size: int, size: int, eps: float, activation: Activation
    ) -> None:
        self._gate = Linear(weights, ["per_layer_input_gate"], hidden_size, [size], False)
        self._out = Linear(weights, ["per_layer_projection"], size, [hidden_size], False)
        self._norm = RMSNorm(weights, "post_per_layer_input_norm", hidden_size, eps)
        self._activation: Activation = activation
        self._ops = weights.ops

    def __call__(self, x: Hidden, own_input: Hidden) -> Hidden:
        gated = self._ops.gate(own_input, self._gate(x), self._activation)
        return self._norm(self._out(gated), residual=x)
