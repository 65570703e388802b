"""The kernel interface on the CPU. Its operations only record; `CpuRunner` computes."""

import itertools
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu.attention.pages import page_floats
from minivllm.kernels.cpu.matmul import quantized
from minivllm.kernels.cpu.matmul.fixed_point import row_words
from minivllm.kernels.cpu.matmul.packing import pack_matrix, pack_vector
from minivllm.kernels.cpu.runtime.compile_cache import enable_compile_cache
from minivllm.kernels.cpu.runtime.recording import Call, Hidden
from minivllm.kernels.cpu.runtime.runner import CpuRunner, TorchRunner
from minivllm.kernels.cpu.runtime.table import Table
from minivllm.kernels.cpu.runtime.thread_pool import ThreadPool
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import Arena, discard
from minivllm.kernels.cpu.simd.vector import LANES, VNNI
from minivllm.kernels.interface import (
    CPU_PREFIX_CACHE_MB,
    SILENT_STEP_PATIENCE,
    Activation,
    Attention,
    AttentionShape,
    Forward,
    Model,
    Recall,
    TorchLayers,
    read_afresh,
)
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.weight_file import HUGE_PAGE, Fields, open_weights
from minivllm.utils import host

ACTIVATIONS = {None: records.IDENTITY, "gelu_tanh": records.GELU_TANH, "silu": records.SILU}
# In a VM a first touch can cost 2 ms a MB. So beyond the used pool, as much again is kept touched.
LEAST_WARM, MOST_WARM = 32 << 20, 192 << 20  # bytes
NUMERICS_VERSION = 1  # raise it with any change to the bits or the layout of keys and values


@dataclass
class Pool:
    shape: AttentionShape
    blocks: NDArray[np.float32]  # [block, layer and KV head, page]
    ropes: list[NDArray[np.float32]]
    touched: int = 0  # floats, from the start, that are backed by memory


def _pages_per_block(shape: AttentionShape) -> int:
    # Odd, or a head's pages in successive blocks would compete for the same cache sets.
    return shape.layers * shape.kv_heads | 1


def _for_op(matrix: Fields) -> Fields:
    return {
        name: value for name, value in matrix.items() if name not in ("inputs", "outputs", "gains")
    }


class CpuBackend:
    max_batch_size, max_batch_tokens, cheap_rows = 32, 128, 8
    place = torch.device("cpu")
    prefix_cache_mb: int | None = CPU_PREFIX_CACHE_MB
    steps_in_flight, step_patience = 2, 0.0

    def __init__(self, threads: int, arithmetic: str, state_dir: Path) -> None:
        self._arithmetic, self._state_dir = arithmetic, state_dir
        self._thread_pool = ThreadPool(threads, enable_compile_cache(state_dir))
        self._arena = Arena()
        self._mapped_bytes = 0

    def describe(self) -> str:
        vectors = f"{32 * LANES}-bit vectors{' with VNNI' if VNNI else ''}"
        return f"cpu, {self._thread_pool.in_use} threads, {vectors}, {self._arithmetic} arithmetic"

    def numerics(self) -> str:
        return f"cpu {NUMERICS_VERSION}, {32 * LANES}-bit vectors, {self._arithmetic} arithmetic"

    def use_threads(self, count: int) -> None:
        self._thread_pool.in_use = min(count, self._thread_pool.size)

    def load_weights(self, key: str, build: Callable[[Recall], Model]) -> Model:
        if not (file := open_weights(self._state_dir, f"{key} {self.numerics()}", build)):
            return build(read_afresh)
        self._mapped_bytes += file.size
        return build(file.recall)

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> Fields:
        return pack_matrix(Arena(0), weight, bias, gated, self._arithmetic == "int16")

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Fields:
        scale, shift = (0 if v is None else pack_vector(self._arena, v) for v in (weight, bias))
        return {"weight": scale, "bias": shift, "epsilon": epsilon, "centred": centred}

    def free_memory(self, trial: Callable[[], object]) -> int:
        return self.spare_memory()

    def spare_memory(self) -> int:
        """The system counts the mapped weights as available, but every step needs them."""
        return max(0, host.available_memory() - self._mapped_bytes)

    def release_memory(self) -> None:
        """A step allocates nothing, so nothing is spare."""

    def gpu_memory(self) -> None:
        return None

    def block_bytes(self, shape: AttentionShape) -> int:
        return 4 * _pages_per_block(shape) * page_floats(shape.head_size)

    def kv_pool(self, shape: AttentionShape, blocks: int, ropes: list[Tensor]) -> Pool:
        pages = self._arena.zeros((blocks, _pages_per_block(shape), page_floats(shape.head_size)))
        return Pool(shape, pages, [rope.contiguous().numpy() for rope in ropes])

    def pool_block(self, pool: Pool, block: int) -> Tensor:
        return torch.from_numpy(pool.blocks[block])

    def give_back(self, pool: Pool, blocks: list[int]) -> None:
        for _, pairs in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
            run = [block for _, block in pairs]
            discard(pool.blocks[run[0] : run[-1] + 1])

    def warm_pool(self, pool: Pool, blocks_used: int) -> bool:
        floats, used = pool.blocks.reshape(-1), blocks_used * pool.blocks[0].size
        start = max(pool.touched, used)
        ahead = min(max(used, LEAST_WARM // 4), MOST_WARM // 4)
        pool.touched = min(start + HUGE_PAGE // 4, used + ahead, len(floats))
        floats[start : pool.touched : mmap.PAGESIZE // 4] = 0
        return pool.touched > start

    def embed(
        self, batch: Batch, tokens: Fields, positions: Fields | None, scale: float = 1
    ) -> Hidden:
        x = Hidden(tokens["inputs"], calls=[]).record(records.EMBED, **_for_op(tokens), scale=scale)
        if positions:
            x.record(
                records.EMBED, **_for_op(positions), scale=1, by_position=True, accumulate=True
            )
        return x

    def normalize(self, x: Hidden, norm: Fields, add_to: Hidden | None = None) -> Hidden:
        out = add_to or x.like(x.width)
        return x.record(records.NORMALIZE, out, accumulate=add_to is not None, **norm)

    def normalize_heads(self, qkv: Hidden, norm: Fields, shape: AttentionShape) -> Hidden:
        heads = shape.heads + shape.kv_heads
        return qkv.record(records.NORMALIZE, heads=heads, head_size=shape.head_size, **norm)

    def linear(
        self,
        x: Hidden,
        matrix: Fields,
        activation: Activation | None = None,
        add_to: Hidden | None = None,
    ) -> Hidden:
        if matrix["format"] == records.INT16:
            x = x.record(records.ROUND, x.like(row_words(x.width)), format=records.INT16)
        elif matrix["format"] in (records.INT8, records.INT4):
            rounded, gains = x.like(quantized.row_words(x.width)), matrix.get("gains", 0)
            x = x.record(records.ROUND, rounded, format=matrix["format"], scales=gains)
        return x.record(
            records.LINEAR,
            add_to or x.like(matrix["outputs"]),
            accumulate=add_to is not None,
            activation=ACTIVATIONS[activation],
            **_for_op(matrix),
        )

    def attend(self, batch: Batch, qkv: Hidden, pool: Pool, how: Attention) -> Hidden:
        shape = pool.shape
        fields: Fields = {
            "kv": pool.blocks[0, how.layer * shape.kv_heads],
            "block_stride": pool.blocks[0].size,
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "head_size": shape.head_size,
            "scale": how.scale,
            "window": how.window,
            "softcap": how.softcap,
        }
        if pool.ropes:
            fields |= {"rope": pool.ropes[how.rope], "rope_size": pool.ropes[how.rope].shape[1]}
        qkv.record(records.STORE_KV, **fields)
        return qkv.record(records.ATTEND, qkv.like(shape.heads * shape.head_size), **fields)

    def select_hidden(self, batch: Batch, x: Hidden) -> Hidden:
        return x.record(records.GATHER, Hidden(x.width, x.calls, records.SELECTED))

    def select_logit_rows(self, batch: Batch, selected: Hidden) -> Hidden:
        return selected.record(
            records.GATHER, Hidden(selected.width, selected.calls, records.SAMPLES)
        )

    def bind(self, forward: Forward, batch: Batch, pool: Pool, allowed: Tensor) -> CpuRunner:
        hidden, logits = forward(batch, pool)
        return CpuRunner(Table(hidden, logits, batch, allowed, self._thread_pool), batch)

    def torch_dtype(self, wanted: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
        self.step_patience = SILENT_STEP_PATIENCE  # torch's products count no progress
        return wanted or torch.float32

    def bind_torch(
        self, layers: TorchLayers, batch: Batch, pool: Pool, allowed: Tensor
    ) -> CpuRunner:
        shape, calls = pool.shape, list[Call]()
        for how in layers.attention:
            qkv = Hidden((shape.heads + 2 * shape.kv_heads) * shape.head_size, calls)
            self.attend(batch, qkv.record(records.GIVEN), pool, how)
        hidden = Hidden(layers.hidden_size, calls, records.SELECTED).record(records.GIVEN)
        logits = Hidden(len(allowed), calls, records.SAMPLES).record(records.GIVEN)
        return TorchRunner(Table(hidden, logits, batch, allowed, self._thread_pool), batch, layers)
