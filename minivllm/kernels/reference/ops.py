"""The ops in plain torch, with float32 arithmetic. They are not batch-invariant."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.interface import Activation
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.torch_pool import TorchKVPool
from minivllm.kernels.weight_file import Fields

ACTIVATIONS: dict[Activation, Any] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


class ReferenceBatch(NamedTuple):
    inputs: Batch
    pool: TorchKVPool


class Linear(NamedTuple):
    weight: Tensor | Quantized
    bias: Tensor | None
    gated: bool

    def floats(self, rows: Tensor | slice) -> Tensor:
        weight = self.weight
        return weight.rows(rows).floats() if isinstance(weight, Quantized) else weight[rows].float()


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool

    def apply(self, x: Tensor, size: int) -> Tensor:
        """Normalize each run of `size` columns by itself."""
        standard = functional.layer_norm if self.centred else functional.rms_norm
        y = standard(x.unflatten(1, (-1, size)), [size], eps=self.eps).flatten(1) * self.weight
        return y if self.bias is None else y + self.bias


@dataclass
class ReferenceOps:
    place: torch.device
    progress: int = 0  # rises with each product and each attention

    def pack_linear(self, weight: Tensor | Quantized, bias: Tensor | None, gated: bool) -> Fields:
        return {"weight": weight, "bias": bias, "gated": gated}

    def load_linear(self, packed: Fields) -> Linear:
        return Linear(packed["weight"].to(self.place), self._float(packed["bias"]), packed["gated"])

    def load_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Norm:
        return Norm(weight.to(self.place, torch.float32), self._float(bias), eps, centred)

    def embed(
        self,
        batch: ReferenceBatch,
        tokens: Linear,
        positions: Linear | None = None,
        scale: float = 1,
    ) -> Tensor:
        ids, places, *_ = map(self.indices, batch.inputs.indices())
        x = scale * tokens.floats(ids)
        return x + positions.floats(places) if positions else x

    def norm(self, x: Tensor, weight: Norm, residual: Tensor | None = None) -> Tensor:
        y = weight.apply(x, x.shape[1])
        return y if residual is None else residual + y

    def qk_norm(self, qkv: Tensor, weight: Norm, spec: AttentionSpec) -> Tensor:
        heads, values = qkv.tensor_split([len(weight.weight)], dim=1)
        return torch.cat([weight.apply(heads, spec.head_size), values], dim=1)

    def linear(
        self,
        x: Tensor,
        weight: Linear,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        self.progress += 1
        y = functional.linear(x, weight.floats(slice(None)), weight.bias)
        y, up = y.chunk(2, dim=1) if weight.gated else (y, 1)
        y = (ACTIVATIONS[activation](y) if activation else y) * up
        return y if residual is None else residual + y

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def attention(self, batch: ReferenceBatch, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        self.progress += 1
        inputs, pool = batch
        keys, values = (part.flatten(0, 1) for part in pool.layers[spec.layer])
        heads = qkv.view(len(qkv), -1, spec.head_size)
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if spec.rope:
            angles = pool.ropes[spec.rope][self.indices(inputs.positions[: len(qkv)]), None]
            q, k = rotate(q, angles), rotate(k, angles)
        mixed = []
        for index, (row, length, start) in enumerate(inputs.spans[: inputs.span_count].tolist()):
            rows = slice(row, row + length)
            blocks, offsets = np.divmod(np.arange(start + length), BLOCK_SIZE)
            slots = self.indices(inputs.tables[index, blocks] * BLOCK_SIZE + offsets)
            keys[slots[start:]], values[slots[start:]] = k[rows], v[rows]
            mixed.append(attend(q[rows], keys[slots], values[slots], spec))
        return torch.cat(mixed)

    def select_hidden(self, batch: ReferenceBatch, x: Tensor) -> Tensor:
        *_, selected, _ = batch.inputs.indices()
        return x[self.indices(selected)]

    def select_logit_rows(self, batch: ReferenceBatch, selected: Tensor) -> Tensor:
        *_, logit_rows = batch.inputs.indices()
        return selected[self.indices(logit_rows)]

    def indices(self, array: NDArray[np.integer]) -> Tensor:
        return torch.tensor(array.tolist(), dtype=torch.long, device=self.place)

    def _float(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self.place, torch.float32)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    a, b, rest = heads.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def attend(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
    """Attend over one sequence. q, k and v are [token, head, head_size]; q has the last tokens."""
    grouped = q.unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    positions = torch.arange(len(k), device=k.device)
    age = positions[len(k) - len(q) :, None] - positions
    masked = (age < 0) | (age >= (spec.window or len(k)))
    weights = scores.masked_fill(masked, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1)
