"""The one decoder. Every architecture runs through it, on any backend."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minivllm.kernels.interface import (
    AttentionShape,
    Inputs,
    Kernels,
    KVPool,
    Matrix,
    Norm,
    Recall,
    Rows,
)
from minivllm.model.architectures import ARCHITECTURES
from minivllm.model.checkpoint import Checkpoint
from minivllm.model.spec import DecoderSpec


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


class Decoder:
    def __init__(
        self, spec: DecoderSpec, checkpoint: Checkpoint, kernels: Kernels, recall: Recall
    ) -> None:
        self.attention = AttentionShape(spec.layers, spec.heads, spec.kv_heads, spec.head_size)
        self._spec, self._kernels, self._recall = spec, kernels, recall
        self._names = names = ARCHITECTURES[spec.architecture]
        self._checkpoint = checkpoint

        self._embedding = self._table(names.embedding, spec.vocab_size)
        self._positions = names.positions and self._table(names.positions, spec.context_length)
        self._layers = [self._layer(names.layer.format(index)) for index in range(spec.layers)]
        self._final_norm = self._norm(names.final_norm)
        tied = spec.tied_embedding
        self._head = self._embedding if tied else self._table(names.head, spec.vocab_size)

    def forward(self, batch: Inputs, pool: KVPool) -> tuple[Rows, Rows]:
        """Store the batch's keys and values. Returns kept rows' states, and draws' logits."""
        k = self._kernels
        x = k.embed(batch, self._embedding, self._positions)
        for index, layer in enumerate(self._layers):
            qkv = k.linear(k.normalize(x, layer.attention_norm), layer.qkv)
            attended = k.attend(batch, qkv, pool, index)
            if layer is self._layers[-1]:  # nothing reads the other rows after this
                x, attended = k.keep(batch, x), k.keep(batch, attended)
            x = k.linear(attended, layer.attention_out, add_to=x)
            hidden = k.linear(k.normalize(x, layer.mlp_norm), layer.mlp_in, self._spec.activation)
            x = k.linear(hidden, layer.mlp_out, add_to=x)
        x = k.normalize(x, self._final_norm)
        return x, k.linear(k.keep_drawn(batch, x), self._head)

    def rope(self, length: int) -> Tensor | None:
        """The angles are float32 products, as they were when the model was trained."""
        if self._spec.rope_frequencies is None:
            return None
        angles = torch.outer(
            torch.arange(length).float(), torch.tensor(self._spec.rope_frequencies)
        )
        turns = torch.cat([angles.double().cos(), angles.double().sin()], dim=1)
        return (turns * self._spec.rope_amplitude).float()

    def _layer(self, prefix: str) -> Layer:
        spec, names, hidden = self._spec, self._names, self._spec.hidden_size
        mixed, gated = spec.heads * spec.head_size, len(names.mlp_in) == 2

        def linear(
            parts: tuple[str, ...], outputs: int, inputs: int, bias: bool, gated: bool = False
        ) -> Matrix:
            full = [prefix + part for part in parts]

            def read() -> Matrix:
                weight = self._checkpoint.matrix(full, outputs, inputs, names.transposed)
                shift = self._checkpoint.vector(full, "bias", outputs) if bias else None
                return self._kernels.matrix(weight, shift, gated=gated)

            return self._recall(full[0], read)

        qkv_size = mixed + 2 * spec.kv_heads * spec.head_size
        mlp_in_size = len(names.mlp_in) * spec.mlp_size
        return Layer(
            self._norm(prefix + names.attention_norm),
            linear(names.qkv, qkv_size, hidden, spec.attention_bias),
            linear((names.attention_out,), hidden, mixed, spec.attention_bias),
            self._norm(prefix + names.mlp_norm),
            linear(names.mlp_in, mlp_in_size, hidden, spec.mlp_bias, gated),
            linear((names.mlp_out,), hidden, spec.mlp_size, spec.mlp_bias),
        )

    def _table(self, name: str, rows: int) -> Matrix:
        def read() -> Matrix:
            return self._kernels.matrix(
                self._checkpoint.matrix([name], rows, self._spec.hidden_size)
            )

        return self._recall(name, read)

    def _norm(self, name: str) -> Norm:
        size, centred = self._spec.hidden_size, self._names.layer_norm

        def read() -> Norm:
            weight = self._checkpoint.vector([name], "weight", size)
            bias = self._checkpoint.vector([name], "bias", size) if centred else None
            return self._kernels.norm(weight, bias, self._spec.norm_epsilon, centred=centred)

        return self._recall(name, read)
