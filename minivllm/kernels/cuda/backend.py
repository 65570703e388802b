"""A GPU as a device: its limits, its memory, and steps that replay as CUDA graphs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from minivllm.errors import SettingsError
from minivllm.kernels import device_memory
from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.cache_spec import AttentionSpec, CacheGroup
from minivllm.kernels.cuda.gpu import Device
from minivllm.kernels.cuda.inputs import CudaBatch, Inputs
from minivllm.kernels.cuda.ops import CudaOps
from minivllm.kernels.cuda.runner import CudaRunner
from minivllm.kernels.cuda.tiling import Tiling
from minivllm.kernels.interface import FLOATS, SILENT_STEP_PATIENCE, TorchLayers, TorchStep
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

    def describe(self) -> str:
        products = "deterministic" if self.ops.deterministic else "cuBLAS"
        return f"{self.ops.device.name}, {str(self.ops.dtype).removeprefix('torch.')}, {products}"

    def kv_dtype(self, wanted: str, precision: str) -> str:
        own = next(name for name, dtype in FLOATS.items() if dtype == self.ops.dtype)
        if wanted not in ("auto", own):
            raise SettingsError(f"on a GPU, kv_dtype must be the activations' dtype, {own}")
        return own

    def numerics(self, precision: str, kv_dtype: str) -> str:
        exact = f"deterministic on {self.ops.device.name.rpartition('(')[2].rstrip(')')}"
        return f"cuda 1, {exact if self.ops.deterministic else 'cuBLAS'}"

    def packing(self, quantized: bool) -> str | None:
        return "cuda" if quantized else None

    def use_threads(self, count: int) -> None:
        """One thread launches everything."""

    def free_memory(self, trial: Callable[[], object]) -> int:
        device_memory.release(self.place)
        held = trial()  # its graphs, its buffers, and the working memory of its largest step
        free = device_memory.free_bytes(self.place)
        del held
        device_memory.release(self.place)
        return free

    def spare_memory(self) -> None:
        return None

    def block_bytes(self, group: CacheGroup) -> int:
        states = torch.float32.itemsize * sum(spec.floats for spec in group.states)
        return self.ops.dtype.itemsize * group.values_per_token * BLOCK_SIZE + states

    def kv_pool(self, group: CacheGroup, blocks: int, max_length: int) -> TorchKVPool:
        if not (specs := group.attention):
            return TorchKVPool.of_states(group, blocks, self.place)
        size = (len(specs), 2, blocks, specs[0].kv_heads, BLOCK_SIZE, specs[0].head_size)
        whole = torch.empty(size, dtype=self.ops.dtype, device=self.place)
        return TorchKVPool(group, whole, max_length)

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
        limits = len(batch.spans), ops.device.sm_count, ops.deterministic
        tilings = [Tiling(p.group.attention[0], *limits) for p in pools if p.group.attention]
        graphs = graphs and bool(pools)  # an encoder's steps all pool, and so none would replay one
        return CudaRunner(
            ops.device, run, batch, tilings, allowed, ops.dtype, graphs, ops.has_adapters
        )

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
