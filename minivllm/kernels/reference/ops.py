"""The ops in plain torch, with float32 arithmetic. They are not batch-invariant."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.cache_spec import (
    AttentionSpec,
    CacheSpec,
    ConvSpec,
    EncoderAttentionSpec,
    RecurrentSpec,
    locate,
)
from minivllm.kernels.ops import Activation, ExpertsSpec, LowRank
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.reference.formulas import (
    activate,
    attend,
    attend_both_ways,
    plus,
    rotate,
    route,
)
from minivllm.kernels.reference.recurrent import convolve, recur
from minivllm.kernels.reference.weights import Linear, Norm
from minivllm.kernels.torch_pool import TorchKVPool
from minivllm.kernels.weight_file import Fields


class ReferenceBatch(NamedTuple):
    inputs: Batch
    pools: Sequence[TorchKVPool]

    def cache(self, spec: CacheSpec) -> tuple[TorchKVPool, int]:
        """The pool that has a layer's cache, and its place there."""
        group, place = locate([pool.group for pool in self.pools], spec)
        return self.pools[group], place

    def spans(self, spec: CacheSpec) -> Iterator[tuple[slice, int, NDArray[np.int32]]]:
        """Each sequence's rows, first position, and block table for this layer."""
        tables = self.inputs.tables[self.pools.index(self.cache(spec)[0])]
        spans = self.inputs.spans[: self.inputs.span_count].tolist()
        for (row, length, start), table in zip(spans, tables, strict=False):
            yield slice(row, row + length), start, table


@dataclass
class ReferenceOps:
    place: torch.device
    progress: int = 0  # rises with each product and each attention
    adapters: NDArray[np.int32] = field(init=False)  # the slots of the rows that the pass now has

    def pack_linear(
        self, weight: Tensor | Quantized, bias: Tensor | None, gated: bool, experts: int = 1
    ) -> Fields:
        return {"weight": weight, "bias": bias, "gated": gated, "experts": experts}

    def load_linear(self, packed: Fields) -> Linear:
        weight, bias = packed["weight"].to(self.place), self._float(packed["bias"])
        return Linear(weight, bias, packed["gated"], packed["experts"], {})

    def count_outputs(self, weight: Linear) -> int:
        return len(weight.weight)

    def set_adapter(self, weight: Linear, slot: int, updates: Sequence[LowRank]) -> None:
        weight.adapters[slot] = [
            LowRank(*(matrix.to(self.place, torch.float32) for matrix in each)) for each in updates
        ]

    def load_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Norm:
        return Norm(weight.to(self.place, torch.float32), self._float(bias), eps, centred)

    def load_vector(self, values: Tensor) -> Tensor:
        return values.flatten().to(self.place, torch.float32)

    def embed(
        self,
        batch: ReferenceBatch,
        tokens: Linear,
        positions: Linear | None = None,
        scale: float = 1,
        types: Linear | None = None,
    ) -> Tensor:
        ids, places, *_ = map(self.indices, batch.inputs.indices())
        x = scale * tokens.floats(ids)
        x = x + positions.floats(places) if positions else x
        return x + types.floats(self.indices(batch.inputs.token_types[: len(x)])) if types else x

    def merge_embeddings(self, batch: ReferenceBatch, x: Tensor) -> Tensor:
        for row, vectors in batch.inputs.embeddings:
            x[row : row + len(vectors)] = torch.tensor(vectors)
        return x

    def norm(self, x: Tensor, weight: Norm, residual: Tensor | None = None) -> Tensor:
        return plus(weight.apply(x, x.shape[1]), residual)

    def norm_heads(self, x: Tensor, weight: Norm, head_size: int) -> Tensor:
        heads, rest = x.tensor_split([len(weight.weight)], dim=1)
        return torch.cat([weight.apply(heads, head_size), rest], dim=1)

    def linear(
        self,
        x: Tensor,
        weight: Linear,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        self.progress += 1
        delta = weight.delta(x, self.adapters) if weight.adapters else None
        return plus(weight.apply(x, activation, delta=delta), residual)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        return x[:, start : start + width]

    def scale(self, x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return plus(x * factor, residual)

    def gate(
        self,
        x: Tensor,
        gate: Tensor,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return plus(activate(gate, activation, x), residual)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def attention(
        self, batch: ReferenceBatch, qkv: Tensor, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        self.progress += 1
        pool, place = batch.cache(spec)
        heads = qkv.unflatten(1, (-1, spec.head_size))
        q, k, v = heads.tensor_split([spec.heads, spec.heads + spec.kv_heads], dim=1)
        if spec.rope:
            angles = self._angles(batch.inputs, pool.ropes[spec.rope], spec.rope_axes)[:, None]
            q, k = rotate(q, angles), rotate(k, angles)
        mixed = []
        for rows, start, table in batch.spans(spec):
            first = max(0, start + 1 - spec.window) if spec.window else 0
            blocks, offsets = np.divmod(np.arange(first, start + len(q[rows])), BLOCK_SIZE)
            ids, slots = self.indices(table[blocks]), self.indices(offsets)
            if not spec.shared:
                pool.write(place, ids[start - first :], slots[start - first :], k[rows], v[rows])
            keys, values = pool.read(place, ids, slots)
            lookahead = self.indices(batch.inputs.lookahead[rows])
            mixed.append(attend(q[rows], keys, values, lookahead, spec, sinks))
        return torch.cat(mixed)

    def encoder_attention(
        self,
        batch: ReferenceBatch,
        qkv: Tensor,
        spec: EncoderAttentionSpec,
        rope: Tensor | None = None,
        distance_bias: Tensor | None = None,
    ) -> Tensor:
        self.progress += 1
        q, k, v = qkv.unflatten(1, (3, spec.heads, spec.head_size)).unbind(1)
        if rope is not None:
            angles = self._angles(batch.inputs, rope.view(-1, spec.head_size))[:, None]
            q, k = rotate(q, angles), rotate(k, angles)
        lengths = batch.inputs.spans["length"][: batch.inputs.span_count].tolist()
        spans = zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
        return torch.cat([attend_both_ways(*each, spec, distance_bias) for each in spans])

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        weights: tuple[Linear, Linear],
        spec: ExpertsSpec,
        scales: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        up, down = weights
        chosen, shares = route(logits, spec, scales)
        y = torch.zeros_like(x)
        for expert in set(chosen.flatten().tolist()):
            self.progress += 1
            rows, rank = torch.where(chosen == expert)
            inner = up.apply(x[rows], spec.activation, expert)
            y[rows] += shares[rows, rank, None] * down.apply(inner, None, expert)
        return plus(y, residual)

    def causal_conv(
        self,
        batch: ReferenceBatch,
        x: Tensor,
        weight: Tensor,
        spec: ConvSpec,
        activation: Activation | None = None,
    ) -> Tensor:
        pool, place = batch.cache(spec)
        parts = [
            convolve(x[rows], start, table.tolist(), pool.states[place], weight, spec)
            for rows, start, table in batch.spans(spec)
        ]
        return activate(torch.cat(parts), activation)

    def linear_attention(
        self, batch: ReferenceBatch, qkv: Tensor, gates: Tensor, weight: Tensor, spec: RecurrentSpec
    ) -> Tensor:
        pool, place = batch.cache(spec)
        parts = [
            recur(qkv[rows], gates[rows], start, table.tolist(), pool.states[place], weight, spec)
            for rows, start, table in batch.spans(spec)
        ]
        return torch.cat(parts)

    def select_hidden(self, batch: ReferenceBatch, x: Tensor) -> Tensor:
        *_, selected, _ = batch.inputs.indices()
        self.adapters = batch.inputs.adapters[selected]
        return x[self.indices(selected)]

    def select_logit_rows(self, batch: ReferenceBatch, selected: Tensor) -> Tensor:
        *_, logit_rows = batch.inputs.indices()
        return selected[self.indices(logit_rows)]

    def indices(self, array: NDArray[np.integer]) -> Tensor:
        return torch.tensor(array.tolist(), dtype=torch.long, device=self.place)

    def _angles(self, batch: Batch, table: Tensor, axes: tuple[int, ...] = ()) -> Tensor:
        """Each row's cosines and sines."""
        positions = batch.positions[: batch.row_count]
        if not axes:
            return table[self.indices(positions)]
        shifts = batch.rope_shifts[list(2 * axes), : batch.row_count]
        return table.gather(0, self.indices((positions + shifts).T))

    def _float(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self.place, torch.float32)
