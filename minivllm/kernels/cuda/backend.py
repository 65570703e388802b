"""The kernel interface on a GPU. Activations, keys and values have the weights' width."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from minivllm.errors import SettingsError
from minivllm.kernels import device_memory
from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.cuda import attention, product, quantized_product, rope, rowwise
from minivllm.kernels.cuda.gpu import Device
from minivllm.kernels.cuda.inputs import Inputs
from minivllm.kernels.cuda.matrix import LinearWeight, load_cached
from minivllm.kernels.cuda.quantized_product import QuantizedWeight
from minivllm.kernels.cuda.rowwise import Norm
from minivllm.kernels.cuda.runner import OUTPUT_ALIGNMENT, CudaRunner
from minivllm.kernels.cuda.tiling import Tiling
from minivllm.kernels.interface import (
    MAX_RUNS,
    SILENT_STEP_PATIENCE,
    Activation,
    Attention,
    AttentionShape,
    Forward,
    Model,
    Recall,
    TorchLayers,
    TorchStep,
    read_afresh,
)
from minivllm.kernels.quantized import Quantized

LARGE_GPU = 30 << 30  # bytes


@dataclass(frozen=True)
class Pool:
    shape: AttentionShape
    whole: Tensor
    layers: list[tuple[Tensor, ...]]  # keys and values, each [block, KV head, slot, head_size]
    ropes: list[Tensor]


class CudaBackend:
    prefix_cache_mb: int | None = None
    steps_in_flight, step_patience = MAX_RUNS, SILENT_STEP_PATIENCE
    _dtype: torch.dtype

    def __init__(self, device: Device, deterministic: bool, cache: Path | None = None) -> None:
        """`cache` is the state folder, if the weights are to be quantized."""
        self._device, self._deterministic = device, deterministic
        self._cache, self.place = cache, device.place
        large = device.total_bytes >= LARGE_GPU
        self.max_batch_size, self.max_batch_tokens = (256, 4096) if large else (64, 1024)
        self.cheap_rows = self.max_batch_size // 2

    def describe(self) -> str:
        products = "deterministic" if self._deterministic else "cuBLAS"
        return f"{self._device.name}, {str(self._dtype).removeprefix('torch.')}, {products}"

    def numerics(self) -> str:
        exact = f"deterministic on {self._device.name.rpartition('(')[2].rstrip(')')}"
        return f"cuda 1, {exact if self._deterministic else 'cuBLAS'}"

    def use_threads(self, count: int) -> None:
        """One thread launches everything."""

    def load_weights(self, key: str, build: Callable[[Recall], Model]) -> Model:
        if self._cache is None:
            return build(read_afresh)
        model = load_cached(self._cache, key, build, self.place, self._adopt)
        self.release_memory()
        return model

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> LinearWeight:
        dtype = self._adopt(weight.dtype)
        outputs = len(weight.codes if isinstance(weight, Quantized) else weight)
        extra = -outputs % OUTPUT_ALIGNMENT
        shift = None if bias is None else self._on_device(pad(bias, (0, extra)), dtype)
        if isinstance(weight, Quantized):
            return LinearWeight(
                QuantizedWeight.of(weight, extra, self.place), shift, outputs, gated, dtype
            )
        padded = self._on_device(pad(weight, (0, 0, 0, extra)) if extra else weight, dtype)
        return LinearWeight(padded, shift, outputs, gated, dtype)

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Norm:
        shift = None if bias is None else self._on_device(bias)
        return self._on_device(weight), shift, epsilon, centred

    def free_memory(self, trial: Callable[[], object]) -> int:
        self.release_memory()
        held = trial()  # its graphs, its buffers, and the working memory of its largest step
        free = device_memory.free_bytes(self.place)
        del held
        self.release_memory()
        return free

    def release_memory(self) -> None:
        device_memory.release(self.place)

    def gpu_memory(self) -> dict[str, int] | None:
        return device_memory.gpu_memory(self.place)

    def spare_memory(self) -> None:
        return None

    def block_bytes(self, shape: AttentionShape) -> int:
        return self._dtype.itemsize * shape.token_values * BLOCK_SIZE

    def kv_pool(self, shape: AttentionShape, blocks: int, ropes: list[Tensor]) -> Pool:
        size = (shape.layers, 2, blocks, shape.kv_heads, BLOCK_SIZE, shape.head_size)
        whole = torch.empty(size, dtype=self._dtype, device=self.place)
        return Pool(
            shape, whole, [layer.unbind() for layer in whole], list(map(self._on_device, ropes))
        )

    def pool_block(self, pool: Pool, block: int) -> Tensor:
        return pool.whole[:, :, block]

    def give_back(self, pool: Pool, blocks: list[int]) -> None:
        """The pool is one allocation."""

    def warm_pool(self, pool: Pool, blocks_used: int) -> bool:
        return False

    def embed(
        self, inputs: Inputs, tokens: LinearWeight, positions: LinearWeight | None, scale: float = 1
    ) -> Tensor:
        by_position = positions.weight if positions else None
        return rowwise.embed(inputs, tokens.weight, by_position, scale, self._dtype)

    def normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape) if add_to is None else add_to
        return rowwise.normalize(x, norm, out, x.shape[1], accumulate=add_to is not None)

    def normalize_heads(self, qkv: Tensor, norm: Norm, shape: AttentionShape) -> Tensor:
        return rowwise.normalize(qkv, norm, qkv, shape.head_size)

    def linear(
        self,
        x: Tensor,
        matrix: LinearWeight,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        plain = not (activation or matrix.gated)
        if plain and add_to is not None:  # the product adds the residual itself
            return self._multiply(x, matrix, add_to)
        y = self._multiply(x, matrix, None)[:, : matrix.outputs]
        y = y if plain else rowwise.activate(y, activation, matrix.gated)
        return y if add_to is None else add_to.add_(y)

    def attend(self, inputs: Inputs, qkv: Tensor, pool: Pool, how: Attention) -> Tensor:
        keys, values = pool.layers[how.layer]
        angles = pool.ropes[how.rope] if pool.ropes else None
        rope.rotate_and_store(inputs, qkv, keys, values, angles, pool.shape)
        return attention.attend(inputs, qkv, keys, values, pool.shape, how)

    def select_hidden(self, inputs: Inputs, x: Tensor) -> Tensor:
        return x.index_select(0, inputs.parts["selected"][: inputs.selected])

    def select_logit_rows(self, inputs: Inputs, selected: Tensor) -> Tensor:
        return selected.index_select(0, inputs.parts["drawn"][: inputs.samples])

    def bind(
        self, forward: Forward, batch: Batch, pool: Pool, allowed: Tensor, graphs: bool = True
    ) -> CudaRunner:
        tiling = Tiling(pool.shape, len(batch.spans), self._device.processors, self._deterministic)
        return CudaRunner(
            self._device,
            lambda inputs: forward(inputs, pool),
            batch,
            tiling,
            allowed,
            self._dtype,
            graphs,
        )

    def torch_dtype(self, wanted: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
        return self._adopt(wanted or stored)

    def bind_torch(
        self, layers: TorchLayers, batch: Batch, pool: Pool, allowed: Tensor
    ) -> CudaRunner:
        """Without graphs, since such layers may wait for the device or branch on its results."""

        def forward(inputs: Inputs, _: Pool) -> tuple[Tensor, Tensor]:
            def attend(qkv: Tensor, how: Attention) -> Tensor:
                return self.attend(inputs, qkv.to(self._dtype), pool, how)

            hidden, logits = layers.forward(TorchStep(attend, *inputs.indices()))
            return hidden, logits.to(self._dtype).contiguous()

        return self.bind(forward, batch, pool, allowed, graphs=False)

    def _multiply(self, x: Tensor, matrix: LinearWeight, add_to: Tensor | None) -> Tensor:
        weight, bias = matrix.weight, matrix.bias
        if isinstance(weight, QuantizedWeight):
            return quantized_product.multiply(x, weight, bias, add_to, self._deterministic)
        if add_to is not None:
            weight = weight[: matrix.outputs]
            bias = None if bias is None else bias[: matrix.outputs]
        multiply = product.in_fixed_order if self._deterministic else product.by_cublas
        return multiply(x, weight, bias, add_to)

    def _adopt(self, dtype: torch.dtype) -> torch.dtype:
        """The first that is offered holds for everything."""
        self._dtype = getattr(self, "_dtype", dtype)
        if self._dtype == torch.bfloat16 and not self._device.has_bf16:
            raise SettingsError(f"{self._device.name} has no bf16; set precision to fp16 or fp32")
        return self._dtype

    def _on_device(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return tensor.contiguous().to(self.place, dtype)
