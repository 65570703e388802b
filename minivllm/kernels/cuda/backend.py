"""A GPU as a device: its limits, its memory, and steps that replay as CUDA graphs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from minivllm.errors import SettingsError
from minivllm.kernels import device_memory
from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import AttentionSpec, CacheGroup
from minivllm.kernels.cuda.gpu import Device
from minivllm.kernels.cuda.inputs import CudaBatch, Inputs
from minivllm.kernels.cuda.kernels import GRAPHS
from minivllm.kernels.cuda.kv_pool import DTYPES, CudaKVPool, page_size
from minivllm.kernels.cuda.ops import CudaOps
from minivllm.kernels.cuda.runner import CudaRunner
from minivllm.kernels.cuda.self_check import check
from minivllm.kernels.cuda.tiling import Tiling
from minivllm.kernels.interface import (
    FLOATS,
    SILENT_STEP_PATIENCE,
    CheckedModel,
    TorchLayers,
    TorchStep,
)
from minivllm.kernels.torch_pool import TorchKVPool

LARGE_GPU = 30 << 30  # bytes

Forward = Callable[[CudaBatch], tuple[Tensor, Tensor | None]]


class CudaBackend:
    step_patience = SILENT_STEP_PATIENCE
    pool_on_host = False

    def __init__(self, device: Device, deterministic: bool) -> None:
        self.ops = CudaOps(device, deterministic)
        self.place = device.place
        self.device_count = torch.cuda.device_count() if self.place.type == "cuda" else 1
        large = device.total_bytes >= LARGE_GPU
        self.max_batch_size, self.max_batch_tokens = (256, 4096) if large else (64, 1024)
        self.cheap_rows = self.max_batch_size // 2
        self.failed: dict[str, str] = {}  # what the self-check has replaced, and why
        self.checking = False

    @property
    def uses_graphs(self) -> bool:
        return GRAPHS not in self.failed and not self._waits_for_device

    @property
    def _waits_for_device(self) -> bool:
        """Whether a pass has a fallback, which needs its step to be unpadded and on the host."""
        unused = {GRAPHS} if self.ops.has_adapters else {GRAPHS, "add_adapters"}
        return self.checking or bool(self.failed.keys() - unused)

    def describe(self) -> str:
        products = "deterministic" if self.ops.deterministic else "cuBLAS"
        return f"{self.ops.device.name}, {str(self.ops.dtype).removeprefix('torch.')}, {products}"

    def kv_dtype(self, wanted: str, precision: str) -> str:
        own = next(name for name, dtype in FLOATS.items() if dtype == self.ops.dtype)
        offered = [*(FLOATS if own == "fp32" else [own]), "int8"]
        if wanted not in ("auto", *offered):
            raise SettingsError(f"on a GPU, with {own} activations, kv_dtype is {own} or int8")
        return wanted.replace("auto", own)

    def numerics(self, precision: str, kv_dtype: str) -> str:
        exact = f"deterministic on {self.ops.device.name.rpartition('(')[2].rstrip(')')}"
        parts = ["cuda 1", exact if self.ops.deterministic else "cuBLAS"]
        parts += [f"{kv_dtype} KV"] * (DTYPES[kv_dtype] != self.ops.dtype)
        parts += ["states by torch"] * ("linear_attention" in self.failed)  # laid out otherwise
        return ", ".join(parts)

    def packing(self, quantized: bool) -> str | None:
        return "cuda" if quantized else None

    def self_check(self, model: CheckedModel) -> dict[str, str] | None:
        if not self.ops.device.identity:
            return None
        check(self, model)
        return self.failed

    def use_threads(self, count: int) -> None:
        """One thread launches everything."""

    def free_memory(self, trial: Callable[[], object]) -> int:
        device_memory.release(self.place)
        held = trial()  # its graphs, its buffers, and the working memory of its largest step
        free = device_memory.free_bytes(self.place)
        del held
        device_memory.release(self.place)
        return max(0, free - device_memory.TORCH_OPS_RESERVE * self._waits_for_device)

    def spare_memory(self) -> None:
        return None

    def block_bytes(self, group: CacheGroup) -> int:
        states = torch.float32.itemsize * sum(spec.floats for spec in group.states)
        pages = (2 * s.kv_heads * page_size(s) * DTYPES[s.dtype].itemsize for s in group.attention)
        return sum(pages) + states

    def kv_pool(self, group: CacheGroup, blocks: int, max_length: int) -> TorchKVPool:
        if group.attention:
            return CudaKVPool.of_attention(group, blocks, max_length, self.place)
        return TorchKVPool.of_states(group, blocks, self.place)

    def bind(
        self,
        forward: Forward,
        batch: Batch,
        pools: Sequence[TorchKVPool],
        allowed: Tensor,
        graphs: bool = True,
    ) -> CudaRunner:
        def run(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
            ops.adapted = inputs.adapted_rows("all")
            return forward(CudaBatch(inputs, pools))

        ops = self.ops
        gpu = ops.device.sm_count, ops.device.architecture
        limits = ops.dtype.itemsize, len(batch.spans), *gpu, ops.deterministic
        tilings = [Tiling(p.group.attention[0], *limits) for p in pools if p.group.attention]
        runner = CudaRunner(ops.device, run, ops.kernels.sample, batch, tilings, allowed, ops.dtype)
        if graphs and pools and self.uses_graphs:  # an encoder's steps all pool, and replay none
            runner.capture(ops.has_adapters)
        if not self._waits_for_device:
            runner.claim_memory(ops.has_adapters)
        return runner

    def torch_dtype(self, wanted: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
        return self.ops.adopt(wanted or stored)

    def bind_torch(
        self, layers: TorchLayers, batch: Batch, pools: Sequence[TorchKVPool], allowed: Tensor
    ) -> CudaRunner:
        """Bind without graphs: torch layers may wait for the device or branch on its results."""

        def forward(step: CudaBatch) -> tuple[Tensor, Tensor]:
            def attend(qkv: Tensor, spec: AttentionSpec) -> Tensor:
                return self.ops.attention(step, qkv.to(self.ops.dtype), spec)

            hidden, logits = layers.forward(TorchStep(attend, *step.inputs.indices()))
            return hidden, logits.to(self.ops.dtype).contiguous()

        return self.bind(forward, batch, pools, allowed, graphs=False)
