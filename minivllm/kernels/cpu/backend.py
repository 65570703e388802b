"""The kernel interface on the CPU. Its operations only record; `CpuRunner` computes."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm import host
from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu import ops
from minivllm.kernels.cpu.attention import page_floats
from minivllm.kernels.cpu.compile_cache import enable_compile_cache
from minivllm.kernels.cpu.fixed_point import row_words
from minivllm.kernels.cpu.memory import HUGE_PAGE, Arena, address
from minivllm.kernels.cpu.packing import PackedMatrix, pack_matrix, pack_vector
from minivllm.kernels.cpu.recording import Rows
from minivllm.kernels.cpu.runner import CpuRunner
from minivllm.kernels.cpu.vector import LANES, VNNI
from minivllm.kernels.interface import CPU_PREFIX_CACHE_MB, Activation, AttentionShape, Forward

ACTIVATIONS = {None: ops.IDENTITY, "gelu_tanh": ops.GELU_TANH, "silu": ops.SILU}
WARM_BYTES = 192 << 20  # of unused pool kept touched: in a VM a first touch can cost 2 ms a MB
Fields = dict[str, Any]


@dataclass
class Pool:
    shape: AttentionShape
    blocks: NDArray[np.float32]  # [block, layer and KV head, page]
    rope: NDArray[np.float32] | None
    touched: int = 0  # floats, from the start, that are backed by memory


def _pages_per_block(shape: AttentionShape) -> int:
    # Odd, or a head's pages in successive blocks would compete for the same cache sets.
    return shape.layers * shape.kv_heads | 1


class CpuKernels:
    max_batch_size, max_batch_tokens = 32, 256
    prefix_cache_mb: int | None = CPU_PREFIX_CACHE_MB
    steps_in_flight = 2

    def __init__(self, threads: int, arithmetic: str, state_dir: Path) -> None:
        self._arithmetic = arithmetic
        self._threads = threads
        self._arena = Arena()
        enable_compile_cache(state_dir)

    def describe(self) -> str:
        vectors = f"{32 * LANES}-bit vectors{' with VNNI' if VNNI else ''}"
        return f"cpu, {self._threads} threads, {vectors}, {self._arithmetic} arithmetic"

    def matrix(
        self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False
    ) -> PackedMatrix:
        return pack_matrix(self._arena, weight, bias, gated, self._arithmetic == "int16")

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Fields:
        scale, shift = (v if v is None else pack_vector(self._arena, v) for v in (weight, bias))
        addresses = {"weight": address(scale), "bias": address(shift)}
        return {**addresses, "epsilon": epsilon, "centred": centred}

    def free_memory(self, trial: Callable[[], object]) -> int:
        return host.available_memory()

    def release_memory(self) -> None:
        """A step allocates nothing, so nothing is spare."""

    def gpu_memory(self) -> None:
        return None

    def block_bytes(self, shape: AttentionShape) -> int:
        return 4 * _pages_per_block(shape) * page_floats(shape.head_size)

    def kv_pool(self, shape: AttentionShape, blocks: int, rope: Tensor | None) -> Pool:
        angles = None if rope is None else pack_vector(self._arena, rope.flatten())
        pages = self._arena.zeros((blocks, _pages_per_block(shape), page_floats(shape.head_size)))
        return Pool(shape, pages, angles)

    def warm_pool(self, pool: Pool, blocks_used: int) -> bool:
        floats, used = pool.blocks.reshape(-1), blocks_used * pool.blocks[0].size
        start = max(pool.touched, used)
        pool.touched = min(start + HUGE_PAGE // 4, used + WARM_BYTES // 4, len(floats))
        floats[start : pool.touched : mmap.PAGESIZE // 4] = 0
        return pool.touched > start

    def embed(self, batch: Batch, tokens: PackedMatrix, positions: PackedMatrix | None) -> Rows:
        x = Rows(tokens.inputs, calls=[]).record(ops.EMBED, **tokens.fields)
        if positions:
            x.record(ops.EMBED, **positions.fields, by_position=True, accumulate=True)
        return x

    def normalize(self, x: Rows, norm: Fields) -> Rows:
        return x.record(ops.NORMALIZE, x.like(x.width), **norm)

    def linear(
        self,
        x: Rows,
        matrix: PackedMatrix,
        activation: Activation | None = None,
        add_to: Rows | None = None,
    ) -> Rows:
        if matrix.fields["format"] == ops.INT16:
            x = x.record(ops.ROUND, x.like(row_words(x.width)))
        return x.record(
            ops.LINEAR,
            add_to or x.like(matrix.outputs),
            accumulate=add_to is not None,
            activation=ACTIVATIONS[activation],
            **matrix.fields,
        )

    def attend(self, batch: Batch, qkv: Rows, pool: Pool, layer: int) -> Rows:
        shape = pool.shape
        fields: Fields = {
            "kv": address(pool.blocks[0, layer * shape.kv_heads]),
            "block_stride": pool.blocks[0].size,
            "rope": address(pool.rope),
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "head_size": shape.head_size,
        }
        qkv.record(ops.STORE_KV, **fields)
        return qkv.record(ops.ATTEND, qkv.like(shape.heads * shape.head_size), **fields)

    def keep(self, batch: Batch, x: Rows) -> Rows:
        return x.record(ops.GATHER, Rows(x.width, x.calls, ops.KEPT))

    def keep_drawn(self, batch: Batch, kept: Rows) -> Rows:
        return kept.record(ops.GATHER, Rows(kept.width, kept.calls, ops.DRAWS))

    def bind(self, forward: Forward, batch: Batch, pool: Pool, allowed: Tensor) -> CpuRunner:
        mask = pack_vector(self._arena, torch.where(allowed, 0, -torch.inf), padding=-np.inf)
        hidden, logits = forward(batch, pool)
        logits.record(ops.SAMPLE, bias=address(mask))
        return CpuRunner(hidden, logits, batch, self._arena, self._threads)
