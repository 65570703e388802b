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
    GPU_STEP_PATIENCE,
    Activation,
    AttentionShape,
    Forward,
    Model,
    Outcome,
    Recall,
    Run,
    read_afresh,
    run_now,
)
from minivllm.kernels.reference.sampling import sample


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    bias: Tensor | None
    gated: bool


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
    rope: Tensor | None


class ReferenceKernels:
    max_batch_size, max_batch_tokens = 32, 512
    steps_in_flight, step_patience = 2, GPU_STEP_PATIENCE  # one product can take long

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._products = 0
        self.prefix_cache_mb = CPU_PREFIX_CACHE_MB if device.type == "cpu" else None

    def describe(self) -> str:
        return f"{self._device}, reference backend"

    def numerics(self) -> str:
        return f"reference 1, {self._device.type}"

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def load_weights(self, key: str, build: Callable[[Recall], Model]) -> Model:
        return build(read_afresh)

    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return Matrix(weight.to(self._device), self._floats(bias), gated)

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Norm:
        return Norm(weight.to(self._device, torch.float32), self._floats(bias), epsilon, centred)

    def free_memory(self, trial: Callable[[], object]) -> int:
        return device_memory.free_bytes(self._device)

    def release_memory(self) -> None:
        device_memory.release(self._device)

    def gpu_memory(self) -> dict[str, int] | None:
        return device_memory.gpu_memory(self._device)

    def spare_memory(self) -> int | None:
        return device_memory.free_bytes(self._device) if self._device.type == "cpu" else None

    def block_bytes(self, shape: AttentionShape) -> int:
        return 4 * shape.token_values * BLOCK_SIZE

    def kv_pool(self, shape: AttentionShape, blocks: int, rope: Tensor | None) -> Pool:
        size = (shape.layers, 2, blocks * BLOCK_SIZE, shape.kv_heads, shape.head_size)
        return Pool(shape, torch.empty(size, device=self._device), self._floats(rope))

    def pool_block(self, pool: Pool, block: int) -> Tensor:
        return pool.slots[:, :, block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE]

    def give_back(self, pool: Pool, blocks: list[int]) -> None:
        """The pool is one allocation."""

    def warm_pool(self, pool: Pool, blocks_used: int) -> bool:
        return False

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None) -> Tensor:
        x = tokens.weight[self._indices(batch.tokens[: batch.row_count])].float()
        if positions:
            x += positions.weight[self._indices(batch.positions[: batch.row_count])]
        return x

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.centred:
            return functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, norm.epsilon)
        x = functional.rms_norm(x, list(x.shape[1:]), norm.weight, norm.epsilon)
        return x if norm.bias is None else x + norm.bias

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        self._products += 1
        y = functional.linear(x, matrix.weight.float(), matrix.bias)
        y, values = y.chunk(2, dim=1) if matrix.gated else (y, 1)
        if activation:
            y = (
                functional.silu(y)
                if activation == "silu"
                else functional.gelu(y, approximate="tanh")
            )
        return y * values if add_to is None else add_to + y * values

    def attend(self, batch: Batch, qkv: Tensor, pool: Pool, layer: int) -> Tensor:
        shape, (keys, values) = pool.shape, pool.slots[layer]
        heads = qkv.view(len(qkv), -1, shape.head_size)
        q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if pool.rope is not None:
            angles = pool.rope[self._indices(batch.positions[: batch.row_count]), None]
            q, k = _rotate(q, angles), _rotate(k, angles)
        mixed = []
        for table, span in zip(
            batch.tables, batch.spans[: batch.span_count].tolist(), strict=False
        ):
            row, length, start = span
            rows, seen = slice(row, row + length), np.arange(start + length)
            slots = self._indices(table[seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE)
            keys[slots[start:]], values[slots[start:]] = k[rows], v[rows]
            visible = torch.ones(length, len(seen), dtype=torch.bool, device=self._device).tril(
                start
            )
            by_head = (part.transpose(0, 1) for part in (q[rows], keys[slots], values[slots]))
            mixed.append(_attention(*by_head, visible=visible))
        return torch.cat(mixed)

    def keep(self, batch: Batch, x: Tensor) -> Tensor:
        return x[self._indices(batch.kept[: batch.kept_count])]

    def keep_drawn(self, batch: Batch, kept: Tensor) -> Tensor:
        return kept[self._indices(batch.draws["kept"][: batch.draw_count])]

    def bind(
        self, forward: Forward, batch: Batch, pool: Pool, allowed: Tensor
    ) -> "ReferenceRunner":
        return ReferenceRunner(self, lambda: forward(batch, pool), batch, allowed.to(self._device))

    def _floats(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self._device, torch.float32)

    def _indices(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array.tolist(), dtype=torch.long, device=self._device)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    (a, b), (cos, sin) = heads.chunk(2, dim=-1), angles.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _attention(*qkv: Tensor, visible: Tensor) -> Tensor:
    q, k, v = qkv
    mixed = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


class ReferenceRunner:
    def __init__(
        self,
        kernels: ReferenceKernels,
        forward: Callable[[], tuple[Tensor, Tensor]],
        batch: Batch,
        allowed: Tensor,
    ) -> None:
        self._kernels, self._forward, self._batch, self._allowed = kernels, forward, batch, allowed
        self._logits = torch.empty(0)

    def start(self) -> Run:
        return run_now(self._compute)

    @torch.no_grad()
    def _compute(self) -> Outcome:
        batch, (hidden, self._logits) = self._batch, self._forward()
        masked = self._logits.masked_fill(~self._allowed, -torch.inf)
        if batch.steering:
            rows, steered = logit_ops.Steer(batch.steering, masked.shape[1]).apply(masked)
            masked[rows] = steered
        tokens = [sample(row, draw) for row, draw in zip(masked, batch.draws, strict=False)]
        scorer = logit_ops.Scorer(batch.scoring)
        scorer.launch(self._logits, torch.tensor(tokens, device=masked.device), wait=True)
        return Outcome(tokens, scorer.read(), hidden.cpu().numpy() if batch.pools else None)

    def logits(self) -> Tensor:
        return self._logits.cpu()

    def progress(self) -> int:
        return self._kernels._products
