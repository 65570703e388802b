"""The small layers between a pooled vector and a result: dense layers, and classifiers' heads.

They run on the host, for one sequence at a time and without BLAS, so nothing changes their bits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from minivllm.kernels.quantized import Quantized
from minivllm.layers.weights import WeightSource
from minivllm.wire.messages import Manifest
from minivllm.wire.messages.pooling import HeadActivation, HeadLayer

Vector = NDArray[np.float64]
Step = Callable[[Vector], Vector]
Sources = Callable[[str], WeightSource]  # by `HeadLayer.file`


def _unit(x: Vector) -> Vector:
    return x / max(1e-12, float(np.sqrt(np.square(x).sum())))


def _sigmoid(x: Vector) -> Vector:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x: Vector) -> Vector:
    odds: Vector = np.exp(x - x.max())
    return odds / float(odds.sum())


ACTIVATIONS: dict[HeadActivation, Step] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: torch.nn.functional.gelu(torch.from_numpy(x)).numpy(),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "softmax": _softmax,
}


class Head(NamedTuple):
    pooling: list[str]
    steps: list[Step]
    activation: Step

    def __call__(self, x: Vector, dimensions: int, activate: bool) -> Vector:
        """The result is NaN if any value on the way is not finite, which tanh would hide."""
        for step in (*self.steps, lambda x: x[:dimensions], *[self.activation] * activate):
            if not np.isfinite(x).all():
                return np.full(dimensions, np.nan)
            x = step(x)
        return x


class Heads(NamedTuple):
    embedding: Head
    classifier: Head | None = None


def load_heads(model: Manifest, sources: Sources) -> Heads:
    steps = _steps(model, model.pooling, model.pooler.layers, sources)
    embedding = Head(model.pooling, steps, _unit)
    if not (config := model.pooler.classifier):
        return Heads(embedding)
    steps = _steps(model, config.pooling, config.layers, sources)
    if config.contrast:
        steps.append(lambda x: x[:1] - x[1:].sum())
    return Heads(embedding, Head(config.pooling, steps, ACTIVATIONS[config.activation]))


def _steps(
    model: Manifest, pooling: list[str], layers: list[HeadLayer], sources: Sources
) -> list[Step]:
    width = len(pooling) * model.decoder["hidden_size"]
    steps: list[Step] = []
    for layer in layers:
        if layer.kind == "linear":
            steps.append(_linear(layer, sources(layer.file), width, model))
            width = layer.outputs
        elif layer.kind == "layer_norm":
            steps.append(_layer_norm(layer, sources(layer.file), width))
        else:
            steps.append(_unit)
    return steps


def _linear(layer: HeadLayer, source: WeightSource, inputs: int, model: Manifest) -> Step:
    tied = layer.tokens and model.decoder["tie_word_embeddings"]
    name = f"{'embed_tokens' if tied else layer.module}.weight"
    table = source.table(name, model.vocab_size if layer.tokens else layer.outputs, inputs)
    rows = torch.tensor(layer.tokens) if layer.tokens else slice(None)
    floats = table.rows(rows).floats() if isinstance(table, Quantized) else table[rows]
    weight = floats.double().numpy()
    bias = _bias(layer, source, layer.outputs)
    activation = ACTIVATIONS[layer.activation]
    return lambda x: activation(np.einsum("oi,i->o", weight, x) + bias)


def _layer_norm(layer: HeadLayer, source: WeightSource, width: int) -> Step:
    weight = source.vector([f"{layer.module}.weight"], width).double().numpy()
    bias = _bias(layer, source, width)
    return lambda x: (x - x.mean()) / np.sqrt(x.var() + layer.epsilon) * weight + bias


def _bias(layer: HeadLayer, source: WeightSource, size: int) -> Vector:
    if not layer.bias:
        return np.zeros(size)
    return source.vector([f"{layer.module}.bias"], size).double().numpy()
