"""The one decoder. Every architecture of the table runs through it, on any backend."""

import math

import torch
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.interface import (
    Attention,
    AttentionShape,
    Backend,
    Hidden,
    Inputs,
    KVPool,
    LinearWeight,
    Norm,
    Runner,
)
from minivllm.models.spec import DecoderSpec, Rope
from minivllm.models.weights import Weights


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, backend: Backend) -> None:
        self.attention = AttentionShape(spec.layers, spec.heads, spec.kv_heads, spec.head_size)
        self.precision = weights.precision
        self._spec, self._weights, self._backend = spec, weights, backend

    def bind(self, batch: Batch, pool: KVPool, allowed: Tensor) -> Runner:
        return self._backend.bind(self.forward, batch, pool, allowed)

    def forward(self, batch: Inputs, pool: KVPool) -> tuple[Hidden, Hidden]:
        """Store the batch's keys and values. Returns kept rows' states, and draws' logits."""
        k, spec, weights = self._backend, self._spec, self._weights
        x = k.embed(batch, weights.embedding, weights.positions, spec.embedding_scale)
        for index, layer in enumerate(weights.layers):
            normed = k.normalize(x, layer.attention_norm)
            qkv = k.linear(normed, layer.qkv)
            if layer.head_norms:
                qkv = k.normalize_heads(qkv, layer.head_norms, self.attention)
            attended = k.attend(batch, qkv, pool, self._attention(index))
            if layer is weights.layers[-1]:  # nothing reads the other rows after this
                x, attended = k.select_hidden(batch, x), k.select_hidden(batch, attended)
                normed = normed if layer.mlp_norm else k.select_hidden(batch, normed)
            x = self._add(x, attended, layer.attention_out, layer.after_attention_norm)
            if layer.mlp_norm:
                normed = k.normalize(x, layer.mlp_norm)
            hidden = k.linear(normed, layer.mlp_in, spec.activation)
            x = self._add(x, hidden, layer.mlp_out, layer.after_mlp_norm)
        x = k.normalize(x, weights.final_norm)
        return x, k.linear(k.select_logit_rows(batch, x), weights.head)

    def ropes(self, length: int) -> list[Tensor]:
        return [_turns(rope, length) for rope in self._spec.ropes]

    def _add(self, x: Hidden, branch: Hidden, matrix: LinearWeight, norm: Norm | None) -> Hidden:
        if norm is None:
            return self._backend.linear(branch, matrix, add_to=x)
        return self._backend.normalize(self._backend.linear(branch, matrix), norm, add_to=x)

    def _attention(self, layer: int) -> Attention:
        spec = self._spec
        window = spec.windows[layer] if spec.windows else 0
        scale = spec.attention_scale or 1 / math.sqrt(spec.head_size)
        return Attention(layer, scale, window, rope=-1 if window else 0)


def _turns(rope: Rope, length: int) -> Tensor:
    """The angles are float32 products, as they were when the model was trained."""
    frequencies, amplitude = rope
    angles = torch.outer(torch.arange(length).float(), torch.tensor(frequencies)).double()
    return torch.cat([(turn(angles) * amplitude).float() for turn in (torch.cos, torch.sin)], dim=1)
