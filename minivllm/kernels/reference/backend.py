"""The kernel interface in plain torch, with float32 arithmetic. It is not batch-invariant."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from minivllm.kernels import device_memory, logit_ops
from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.interface import (
    CPU_PREFIX_CACHE_MB,
    SILENT_STEP_PATIENCE,
    Activation,
    Attention,
    AttentionShape,
    Forward,
    Model,
    Outcome,
    Recall,
    Run,
    TorchLayers,
    TorchStep,
    read_afresh,
    run_now,
)
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.reference import attention
from minivllm.kernels.reference.sampling import sample_token


@dataclass(frozen=True)
class LinearWeight:
    weight: Tensor | Quantized
    bias: Tensor | None
    gated: bool

    def floats(self, rows: Tensor | slice) -> Tensor:
        weight = self.weight
        return weight.floats(rows) if isinstance(weight, Quantized) else weight[rows].float()


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centred: bool


@dataclass(frozen=True)
class Pool:
    shape: AttentionShape
    slots: Tensor  # [layer, key or value, block and slot, KV head, head_size]
    ropes: list[Tensor]


class ReferenceBackend:
    max_batch_size, max_batch_tokens, cheap_rows = 32, 512, 8
    steps_in_flight, step_patience = 2, SILENT_STEP_PATIENCE  # one product can take long

    def __init__(self, device: torch.device) -> None:
        self.place = device
        self._products = 0
        self.prefix_cache_mb = CPU_PREFIX_CACHE_MB if device.type == "cpu" else None

    def describe(self) -> str:
        return f"{self.place}, reference backend"

    def numerics(self) -> str:
        return f"reference 1, {self.place.type}"

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def load_weights(self, key: str, build: Callable[[Recall], Model]) -> Model:
        return build(read_afresh)

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> LinearWeight:
        return LinearWeight(weight.to(self.place), self._floats(bias), gated)

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Norm:
        return Norm(weight.to(self.place, torch.float32), self._floats(bias), epsilon, centred)

    def free_memory(self, trial: Callable[[], object]) -> int:
        return device_memory.free_bytes(self.place)

    def release_memory(self) -> None:
        device_memory.release(self.place)

    def gpu_memory(self) -> dict[str, int] | None:
        return device_memory.gpu_memory(self.place)

    def spare_memory(self) -> int | None:
        return device_memory.free_bytes(self.place) if self.place.type == "cpu" else None

    def block_bytes(self, shape: AttentionShape) -> int:
        return 4 * shape.token_values * BLOCK_SIZE

    def kv_pool(self, shape: AttentionShape, blocks: int, ropes: list[Tensor]) -> Pool:
        size = (shape.layers, 2, blocks * BLOCK_SIZE, shape.kv_heads, shape.head_size)
        return Pool(
            shape, torch.empty(size, device=self.place), [rope.to(self.place) for rope in ropes]
        )

    def pool_block(self, pool: Pool, block: int) -> Tensor:
        return pool.slots[:, :, block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]

    def give_back(self, pool: Pool, blocks: list[int]) -> None:
        """The pool is one allocation."""

    def warm_pool(self, pool: Pool, blocks_used: int) -> bool:
        return False

    def embed(
        self, batch: Batch, tokens: LinearWeight, positions: LinearWeight | None, scale: float = 1
    ) -> Tensor:
        x = scale * tokens.floats(self._indices(batch.tokens[: batch.row_count]))
        if positions:
            x += positions.floats(self._indices(batch.positions[: batch.row_count]))
        return x

    def normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        y = _normalize(x, norm, x.shape[1])
        return y if add_to is None else add_to + y

    def normalize_heads(self, qkv: Tensor, norm: Norm, shape: AttentionShape) -> Tensor:
        heads, values = qkv.tensor_split([len(norm.weight)], dim=1)
        return torch.cat([_normalize(heads, norm, shape.head_size), values], dim=1)

    def linear(
        self,
        x: Tensor,
        matrix: LinearWeight,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        self._products += 1
        y = functional.linear(x, matrix.floats(slice(None)), matrix.bias)
        y, values = y.chunk(2, dim=1) if matrix.gated else (y, 1)
        if activation:
            y = (
                functional.silu(y)
                if activation == "silu"
                else functional.gelu(y, approximate="tanh")
            )
        return y * values if add_to is None else add_to + y * values

    def attend(self, batch: Batch, qkv: Tensor, pool: Pool, how: Attention) -> Tensor:
        shape, (keys, values) = pool.shape, pool.slots[how.layer]
        heads = qkv.view(len(qkv), -1, shape.head_size)
        q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if pool.ropes:
            angles = pool.ropes[how.rope][self._indices(batch.positions[: batch.row_count]), None]
            q, k = attention.rotate(q, angles), attention.rotate(k, angles)
        mixed = []
        for table, span in zip(
            batch.tables, batch.spans[: batch.span_count].tolist(), strict=False
        ):
            row, length, start = span
            rows, seen = slice(row, row + length), np.arange(start + length)
            slots = self._indices(table[seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE)
            keys[slots[start:]], values[slots[start:]] = k[rows], v[rows]
            mixed.append(attention.attend(q[rows], keys[slots], values[slots], how))
        return torch.cat(mixed)

    def select_hidden(self, batch: Batch, x: Tensor) -> Tensor:
        return x[self._indices(batch.selected[: batch.selected_count])]

    def select_logit_rows(self, batch: Batch, selected: Tensor) -> Tensor:
        return selected[self._indices(batch.samples["selected"][: batch.sample_count])]

    def bind(
        self, forward: Forward, batch: Batch, pool: Pool, allowed: Tensor
    ) -> "ReferenceRunner":
        return ReferenceRunner(self, lambda: forward(batch, pool), batch, allowed.to(self.place))

    def torch_dtype(self, wanted: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
        return wanted or torch.float32

    def bind_torch(
        self, layers: TorchLayers, batch: Batch, pool: Pool, allowed: Tensor
    ) -> "ReferenceRunner":
        def attend(qkv: Tensor, how: Attention) -> Tensor:
            self._products += 1
            return self.attend(batch, qkv.float(), pool, how)

        def forward(*_: object) -> tuple[Tensor, Tensor]:
            hidden, logits = layers.forward(TorchStep(attend, *map(self._indices, batch.indices())))
            return hidden.float(), logits.float()

        return self.bind(forward, batch, pool, allowed)

    def _floats(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self.place, torch.float32)

    def _indices(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array.tolist(), dtype=torch.long, device=self.place)


def _normalize(x: Tensor, norm: Norm, size: int) -> Tensor:
    """Each run of `size` columns by itself."""
    standard = functional.layer_norm if norm.centred else functional.rms_norm
    y = standard(x.unflatten(1, (-1, size)), [size], eps=norm.epsilon).flatten(1) * norm.weight
    return y if norm.bias is None else y + norm.bias


class ReferenceRunner:
    def __init__(
        self,
        backend: ReferenceBackend,
        forward: Callable[[], tuple[Tensor, Tensor]],
        batch: Batch,
        allowed: Tensor,
    ) -> None:
        self._backend, self._forward, self._batch, self._allowed = backend, forward, batch, allowed
        self._logits = torch.empty(0)

    def start(self) -> Run:
        return run_now(self._compute)

    @torch.no_grad()
    def _compute(self) -> Outcome:
        batch, (hidden, self._logits) = self._batch, self._forward()
        masked = self._logits.masked_fill(~self._allowed, -torch.inf)
        if batch.adjustment:
            rows, adjusted = logit_ops.AdjustLogits(batch.adjustment, masked.shape[1]).apply(masked)
            masked[rows] = adjusted
        tokens = [
            sample_token(row, sample) for row, sample in zip(masked, batch.samples, strict=False)
        ]
        gather = logit_ops.GatherLogprobs(batch.logprob_requests)
        gather.launch(self._logits, torch.tensor(tokens, device=masked.device), wait=True)
        return Outcome(tokens, gather.read(), hidden.cpu().numpy() if batch.pools else None)

    def logits(self) -> Tensor:
        return self._logits.cpu()

    def progress(self) -> int:
        return self._backend._products
