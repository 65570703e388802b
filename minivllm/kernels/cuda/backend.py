"""The kernel interface on a GPU. Activations, keys and values have the weights' width."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from minivllm.errors import SettingsError
from minivllm.kernels import device_memory
from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.cuda import attention, product, rope, rowwise
from minivllm.kernels.cuda.gpu import Device
from minivllm.kernels.cuda.inputs import Inputs
from minivllm.kernels.cuda.runner import OUTPUT_ALIGNMENT, CudaRunner
from minivllm.kernels.cuda.tiling import Tiling
from minivllm.kernels.interface import (
    GPU_STEP_PATIENCE,
    MAX_RUNS,
    Activation,
    AttentionShape,
    Forward,
    Model,
    Recall,
    read_afresh,
)

LARGE_GPU = 30 << 30  # bytes


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # with rows of zeros added, up to OUTPUT_ALIGNMENT; the bias likewise
    bias: Tensor | None
    outputs: int
    gated: bool


@dataclass(frozen=True)
class Pool:
    shape: AttentionShape
    whole: Tensor
    layers: list[tuple[Tensor, ...]]  # keys and values, each [block, KV head, slot, head_size]
    rope: Tensor | None


Norm = tuple[Tensor, Tensor | None, float, bool]


class CudaKernels:
    prefix_cache_mb: int | None = None
    steps_in_flight, step_patience = MAX_RUNS, GPU_STEP_PATIENCE
    _dtype: torch.dtype  # the first matrix's

    def __init__(self, device: Device, deterministic: bool) -> None:
        self._device, self._deterministic = device, deterministic
        self._multiply = product.in_fixed_order if deterministic else product.by_cublas
        large = device.total_bytes >= LARGE_GPU
        self.max_batch_size, self.max_batch_tokens = (256, 4096) if large else (64, 1024)

    def describe(self) -> str:
        products = "deterministic" if self._deterministic else "cuBLAS"
        return f"{self._device.name}, {str(self._dtype).removeprefix('torch.')}, {products}"

    def numerics(self) -> str:
        exact = f"deterministic on {self._device.name.rpartition('(')[2].rstrip(')')}"
        return f"cuda 1, {exact if self._deterministic else 'cuBLAS'}"

    def use_threads(self, count: int) -> None:
        """One thread launches everything."""

    def load_weights(self, key: str, build: Callable[[Recall], Model]) -> Model:
        return build(read_afresh)

    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        self._dtype = getattr(self, "_dtype", weight.dtype)
        if self._dtype == torch.bfloat16 and not self._device.has_bf16:
            raise SettingsError(f"{self._device.name} has no bf16; set precision to fp16 or fp32")
        extra = -len(weight) % OUTPUT_ALIGNMENT
        padded = self._on_device(pad(weight, (0, 0, 0, extra)) if extra else weight, self._dtype)
        shift = None if bias is None else self._on_device(pad(bias, (0, extra)), self._dtype)
        return Matrix(padded, shift, len(weight), gated)

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Norm:
        shift = None if bias is None else self._on_device(bias)
        return self._on_device(weight), shift, epsilon, centred

    def free_memory(self, trial: Callable[[], object]) -> int:
        self.release_memory()
        held = trial()  # its graphs, its buffers, and the working memory of its largest step
        free = device_memory.free_bytes(self._device.place)
        del held
        self.release_memory()
        return free

    def release_memory(self) -> None:
        device_memory.release(self._device.place)

    def gpu_memory(self) -> dict[str, int] | None:
        return device_memory.gpu_memory(self._device.place)

    def spare_memory(self) -> None:
        return None

    def block_bytes(self, shape: AttentionShape) -> int:
        return self._dtype.itemsize * shape.token_values * BLOCK_SIZE

    def kv_pool(self, shape: AttentionShape, blocks: int, rope: Tensor | None) -> Pool:
        size = (shape.layers, 2, blocks, shape.kv_heads, BLOCK_SIZE, shape.head_size)
        whole = torch.empty(size, dtype=self._dtype, device=self._device.place)
        angles = None if rope is None else self._on_device(rope)
        return Pool(shape, whole, [layer.unbind() for layer in whole], angles)

    def pool_block(self, pool: Pool, block: int) -> Tensor:
        return pool.whole[:, :, block]

    def give_back(self, pool: Pool, blocks: list[int]) -> None:
        """The pool is one allocation."""

    def warm_pool(self, pool: Pool, blocks_used: int) -> bool:
        return False

    def embed(self, inputs: Inputs, tokens: Matrix, positions: Matrix | None) -> Tensor:
        return rowwise.embed(inputs, tokens.weight, positions.weight if positions else None)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalize(x, *norm)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        size, bias = matrix.outputs, matrix.bias
        plain = not (activation or matrix.gated)
        if plain and add_to is not None:  # the product adds the residual itself
            return self._multiply(
                x, matrix.weight[:size], bias if bias is None else bias[:size], add_to
            )
        y = self._multiply(x, matrix.weight, bias, None)[:, :size]
        y = y if plain else rowwise.activate(y, activation, matrix.gated)
        return y if add_to is None else add_to.add_(y)

    def attend(self, inputs: Inputs, qkv: Tensor, pool: Pool, layer: int) -> Tensor:
        keys, values = pool.layers[layer]
        rope.rotate_and_store(inputs, qkv, keys, values, pool.rope, pool.shape)
        return attention.attend(inputs, qkv, keys, values, pool.shape)

    def keep(self, inputs: Inputs, x: Tensor) -> Tensor:
        return x.index_select(0, inputs.parts["kept"][: inputs.kept])

    def keep_drawn(self, inputs: Inputs, kept: Tensor) -> Tensor:
        return kept.index_select(0, inputs.parts["drawn"][: inputs.draws])

    def bind(self, forward: Forward, batch: Batch, pool: Pool, allowed: Tensor) -> CudaRunner:
        tiling = Tiling(pool.shape, len(batch.spans), self._device.processors, self._deterministic)
        return CudaRunner(
            self._device, lambda inputs: forward(inputs, pool), batch, tiling, allowed, self._dtype
        )

    def _on_device(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return tensor.contiguous().to(self._device.place, dtype)
