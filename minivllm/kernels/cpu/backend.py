"""The CPU as a device: a thread pool that runs recorded passes, in the host's memory."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import CacheGroup
from minivllm.kernels.cpu.kv_pool import CpuKVPool, block_bytes
from minivllm.kernels.cpu.recorder import CpuOps, RecordedBatch
from minivllm.kernels.cpu.runtime.compile_cache import enable_compile_cache
from minivllm.kernels.cpu.runtime.recording import Call, Hidden
from minivllm.kernels.cpu.runtime.runner import CpuRunner, Outputs, TorchRunner
from minivllm.kernels.cpu.runtime.thread_pool import ThreadPool
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.vector import LANES, VNNI
from minivllm.kernels.interface import FLOATS, SILENT_STEP_PATIENCE, CheckedModel, TorchLayers
from minivllm.utils import host

NUMERICS_VERSION = 1  # raise it with any change to the bits or the layout of keys and values

Forward = Callable[[RecordedBatch], Outputs]


class CpuBackend:
    max_batch_size, max_batch_tokens = 32, 128
    step_patience = 0.0
    cheap_rows = 8
    place = torch.device("cpu")
    device_count = 1
    pool_on_host = True
    kv_pool = CpuKVPool

    def __init__(self, threads: int, arithmetic: str, state_dir: Path) -> None:
        self.ops = CpuOps(arithmetic, state_dir)
        self._thread_pool = ThreadPool(threads, enable_compile_cache(state_dir))

    def describe(self) -> str:
        vectors = f"{32 * LANES}-bit vectors{' with VNNI' if VNNI else ''}"
        return f"cpu, {self._thread_pool.in_use} threads, {vectors}"

    def kv_dtype(self, wanted: str, precision: str) -> str:
        return wanted.replace("auto", "fp32" if precision == "fp32" else "fp16")

    def numerics(self, precision: str, kv_dtype: str) -> str:
        arithmetic = self.ops.arithmetic(FLOATS[precision]) if precision in FLOATS else "int8"
        key = f"cpu {NUMERICS_VERSION}, {32 * LANES}-bit vectors, {arithmetic} arithmetic"
        return key if kv_dtype == "fp32" else f"{key}, {kv_dtype} KV"

    def packing(self, quantized: bool) -> str:
        return " ".join(["cpu", str(LANES), *map(self.ops.arithmetic, FLOATS.values())])

    def self_check(self, model: CheckedModel) -> None:
        return None

    def use_threads(self, count: int) -> None:
        self._thread_pool.in_use = min(count, self._thread_pool.size)

    def free_memory(self, trial: Callable[[], object]) -> int:
        return self.spare_memory()

    def spare_memory(self) -> int:
        """The system counts the mapped weights as available, but every step needs them."""
        return max(0, host.available_memory() - self.ops.mapped_bytes)

    def block_bytes(self, group: CacheGroup) -> int:
        return block_bytes(group)

    def bind(
        self, forward: Forward, batch: Batch, pools: Sequence[CpuKVPool], allowed: Tensor
    ) -> CpuRunner:
        return CpuRunner(forward(RecordedBatch(pools, [])), batch, allowed, self._thread_pool)

    def torch_dtype(self, wanted: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
        self.step_patience = SILENT_STEP_PATIENCE  # torch's products count no progress
        return wanted or torch.float32

    def bind_torch(
        self, layers: TorchLayers, batch: Batch, pools: Sequence[CpuKVPool], allowed: Tensor
    ) -> CpuRunner:
        calls: list[Call] = []
        for spec in layers.attention:
            qkv = Hidden((spec.heads + 2 * spec.kv_heads) * spec.head_size, calls)
            self.ops.attention(RecordedBatch(pools, calls), qkv.record(records.GIVEN), spec)
        hidden = Hidden(layers.hidden_size, calls, records.SELECTED).record(records.GIVEN)
        logits = Hidden(len(allowed), calls, records.SAMPLES).record(records.GIVEN)
        return TorchRunner(layers, (hidden, logits), batch, allowed, self._thread_pool)
