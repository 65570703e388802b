"""The decoder's matrices and norms, each read from the checkpoint and handed to the backend."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minivllm.kernels.interface import Backend, LinearWeight, Norm, Recall
from minivllm.loader.checkpoint import Checkpoint
from minivllm.models.architectures import ARCHITECTURES
from minivllm.models.spec import DecoderSpec

Part = tuple[str, int, int]  # of a norm: a tensor's name, its size, and how often it is repeated


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: LinearWeight
    head_norms: Norm | None
    attention_out: LinearWeight
    after_attention_norm: Norm | None
    mlp_norm: Norm | None
    mlp_in: LinearWeight
    mlp_out: LinearWeight
    after_mlp_norm: Norm | None


class Weights:
    def __init__(
        self, spec: DecoderSpec, checkpoint: Checkpoint, backend: Backend, recall: Recall
    ) -> None:
        self.precision = checkpoint.precision
        self._spec, self._checkpoint, self._backend = spec, checkpoint, backend
        self._recall, self._names = recall, ARCHITECTURES[spec.architecture]
        names = self._names

        self.embedding = self._table(names.embedding, spec.vocab_size)
        self.positions = names.positions and self._table(names.positions, spec.context_length)
        self.head = self.embedding
        if spec.head_bias or not spec.tied_embedding:
            source = names.embedding if spec.tied_embedding else names.head
            self.head = self._table(source, spec.vocab_size, names.head if spec.head_bias else None)
        self.layers = [self._layer(names.layer.format(index)) for index in range(spec.layers)]
        self.final_norm = self._norm([(names.final_norm, spec.hidden_size, 1)])

    def _layer(self, prefix: str) -> Layer:
        spec, names, hidden = self._spec, self._names, self._spec.hidden_size
        mixed, gated = spec.heads * spec.head_size, len(names.mlp_in) == 2

        def linear(
            parts: tuple[str, ...], sizes: list[int], inputs: int, bias: bool, gated: bool = False
        ) -> LinearWeight:
            full, outputs = [prefix + part for part in parts], sum(sizes)

            def read() -> LinearWeight:
                weight = self._checkpoint.matrix(full, outputs, inputs, names.transposed, sizes[-1])
                shift = self._checkpoint.vector(full, "bias", outputs) if bias else None
                return self._backend.matrix(weight, shift, gated=gated)

            return self._recall(full[0], read)

        def norm(name: str | None) -> Norm | None:
            return name and self._norm([(prefix + name, hidden, 1)])

        counts = zip(names.head_norms, (spec.heads, spec.kv_heads), strict=True)
        heads = [(prefix + name, spec.head_size, count) for name, count in counts]
        keys = spec.kv_heads * spec.head_size
        return Layer(
            norm(names.attention_norm),
            linear(names.qkv, [mixed, keys, keys], hidden, spec.qkv_bias),
            self._norm(heads) if spec.head_norms else None,
            linear((names.attention_out,), [hidden], mixed, spec.attention_out_bias),
            norm(names.after_attention_norm),
            norm(names.mlp_norm),
            linear(names.mlp_in, [spec.mlp_size] * (1 + gated), hidden, spec.mlp_bias, gated),
            linear((names.mlp_out,), [hidden], spec.mlp_size, spec.mlp_bias),
            norm(names.after_mlp_norm),
        )

    def _table(self, name: str, rows: int, bias: str | None = None) -> LinearWeight:
        def read() -> LinearWeight:
            table = self._checkpoint.table(name, rows, self._spec.hidden_size)
            shift = self._checkpoint.vector([bias], "bias", rows) if bias else None
            return self._backend.matrix(table, shift)

        return self._recall(bias or name, read)

    def _norm(self, parts: list[Part]) -> Norm:
        centred, vector = self._names.layer_norm, self._checkpoint.vector

        def joined(kind: str) -> Tensor:
            return torch.cat([vector([n], kind, size).repeat(count) for n, size, count in parts])

        def read() -> Norm:
            weight = joined("weight").float() + self._names.norm_offset
            bias = joined("bias") if centred else None
            return self._backend.norm(weight, bias, self._spec.norm_epsilon, centred=centred)

        return self._recall(parts[0][0], read)
