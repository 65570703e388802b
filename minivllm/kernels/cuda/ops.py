"""The ops on a GPU, each a few launches. Activations, keys and values have the weights' width."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from minivllm.errors import SettingsError
from minivllm.kernels.cache_spec import AttentionSpec, ConvSpec, EncoderAttentionSpec, RecurrentSpec
from minivllm.kernels.cuda import (
    attention,
    convolution,
    elementwise,
    encoder_attention,
    linear_attention,
    product,
    quantized_product,
    rowwise,
)
from minivllm.kernels.cuda.gpu import Device
from minivllm.kernels.cuda.inputs import AdaptedRows, CudaBatch
from minivllm.kernels.cuda.lora import AdapterTable
from minivllm.kernels.cuda.quantized_weight import QuantizedWeight, tensor_fields, tensor_from
from minivllm.kernels.cuda.rope import rotate, rotate_and_store
from minivllm.kernels.cuda.routing import RowGroups, route
from minivllm.kernels.cuda.rowwise import Norm
from minivllm.kernels.cuda.runner import OUTPUT_ALIGNMENT
from minivllm.kernels.ops import Activation, ExpertsSpec, LowRank
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.weight_file import Fields


@dataclass
class Linear:
    weight: Tensor | QuantizedWeight  # if dense, padded with zeros to OUTPUT_ALIGNMENT, like `bias`
    bias: Tensor | None
    outputs: int  # of each expert
    gated: bool
    adapters: AdapterTable | None = None


@dataclass
class CudaOps:
    device: Device
    deterministic: bool
    has_adapters: bool = False  # whether any weight has ever had one
    adapted: AdaptedRows | None = None  # of the rows that the pass now has

    def adopt(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of all activations: the first that was offered."""
        self.dtype: torch.dtype = getattr(self, "dtype", dtype)
        if self.dtype == torch.bfloat16 and not self.device.has_bf16:
            raise SettingsError(f"{self.device.name} has no bf16; set precision to fp16 or fp32")
        return self.dtype

    def pack_linear(
        self, weight: Tensor | Quantized, bias: Tensor | None, gated: bool, experts: int = 1
    ) -> Fields:
        outputs = len(weight) // experts
        extra = -outputs % OUTPUT_ALIGNMENT if experts == 1 else 0
        if isinstance(weight, Quantized):
            packed = QuantizedWeight.pack(weight, extra)
        else:
            packed = tensor_fields("floats", pad(weight, (0, 0, 0, extra)) if extra else weight)
            packed["rows"] = len(weight) + extra
        packed["bias"] = None if bias is None else pad(bias, (0, extra)).float().numpy()
        dtype = str(weight.dtype).removeprefix("torch.")
        return packed | {"outputs": outputs, "gated": gated, "dtype": dtype}

    def load_linear(self, packed: Fields) -> Linear:
        """Floats of another width, such as a GGUF file's routers, take the activations'."""
        dtype = self.adopt(getattr(torch, packed["dtype"]))
        place = self.device.place
        weight: Tensor | QuantizedWeight
        if "floats" in packed:
            weight = tensor_from(packed, "floats").view(packed["rows"], -1).to(place, dtype)
        else:
            weight = QuantizedWeight.from_fields(packed, place)
        bias = None if packed["bias"] is None else torch.tensor(packed["bias"]).to(place, dtype)
        return Linear(weight, bias, packed["outputs"], packed["gated"])

    def count_outputs(self, weight: Linear) -> int:
        return weight.outputs

    def set_adapter(self, weight: Linear, slot: int, updates: Sequence[LowRank]) -> None:
        weight.adapters = weight.adapters or AdapterTable(updates, self.device.place)
        weight.adapters.set(slot, updates, self.dtype)
        self.has_adapters = True

    def load_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Norm:
        shift = None if bias is None else bias.to(self.device.place, torch.float32)
        return weight.to(self.device.place, torch.float32), shift, eps, centred

    def load_vector(self, values: Tensor) -> Tensor:
        return values.to(self.device.place, torch.float32).contiguous().flatten()

    def embed(
        self,
        batch: CudaBatch,
        tokens: Linear,
        positions: Linear | None = None,
        scale: float = 1,
        types: Linear | None = None,
    ) -> Tensor:
        by_position, by_type = (table.weight if table else None for table in (positions, types))
        return rowwise.embed(batch.inputs, tokens.weight, by_position, by_type, scale, self.dtype)

    def merge_embeddings(self, batch: CudaBatch, x: Tensor) -> Tensor:
        for row, vectors in batch.inputs.embeddings:
            x[row : row + len(vectors)] = torch.tensor(vectors, device=x.device)
        return x

    def norm(self, x: Tensor, weight: Norm, residual: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape) if residual is None else residual
        return rowwise.normalize(x, weight, out, x.shape[1], accumulate=residual is not None)

    def norm_heads(self, x: Tensor, weight: Norm, head_size: int) -> Tensor:
        return rowwise.normalize(x, weight, x, head_size)

    def linear(
        self,
        x: Tensor,
        weight: Linear,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self._project(x, weight, RowGroups(len(x)), activation, residual)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def columns(self, x: Tensor, start: int, width: int) -> Tensor:
        return x[:, start : start + width]

    def scale(self, x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return elementwise.activate(x, None, residual=residual, factor=factor)

    def gate(
        self,
        x: Tensor,
        gate: Tensor,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return elementwise.activate(gate, activation, x, residual)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return elementwise.soft_cap(x, cap)

    def attention(
        self, batch: CudaBatch, qkv: Tensor, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        cache = batch.cache(spec)
        rotate_and_store(cache, qkv, spec)
        return attention.attend(cache, qkv, spec, sinks)

    def encoder_attention(
        self,
        batch: CudaBatch,
        qkv: Tensor,
        spec: EncoderAttentionSpec,
        rope: Tensor | None = None,
        distance_bias: Tensor | None = None,
    ) -> Tensor:
        if rope is not None:
            rotate(batch.inputs.parts, qkv, spec, rope)
        return encoder_attention.attend(batch.inputs, qkv, spec, distance_bias)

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
        groups, shares = route(logits, spec, scales)
        inner = self._project(x, up, groups, spec.activation)
        return elementwise.weighted_sum(self._project(inner, down, groups), shares, residual)

    def causal_conv(
        self,
        batch: CudaBatch,
        x: Tensor,
        weight: Tensor,
        spec: ConvSpec,
        activation: Activation | None = None,
    ) -> Tensor:
        return convolution.convolve(batch, x, weight, spec, activation)

    def linear_attention(
        self, batch: CudaBatch, qkv: Tensor, gates: Tensor, weight: Tensor, spec: RecurrentSpec
    ) -> Tensor:
        return linear_attention.attend(batch, qkv, gates, weight, spec)

    def select_hidden(self, batch: CudaBatch, x: Tensor) -> Tensor:
        self.adapted = batch.inputs.adapted_rows("selected")
        return x.index_select(0, batch.inputs.parts["selected"][: batch.inputs.selected])

    def select_logit_rows(self, batch: CudaBatch, selected: Tensor) -> Tensor:
        return selected.index_select(0, batch.inputs.parts["logit_rows"][: batch.inputs.samples])

    def _project(
        self,
        x: Tensor,
        linear: Linear,
        groups: RowGroups,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        plain = not (activation or linear.gated)  # so the product adds the residual itself
        y = self._multiply(x, linear, groups, residual if plain else None)[:, : linear.outputs]
        if linear.adapters and self.adapted:
            linear.adapters.add_to(y, x, self.adapted)
        if plain:
            return y
        half = linear.outputs // 2
        y, values = (y[:, :half], y[:, half:]) if linear.gated else (y, None)
        return elementwise.activate(y, activation, values, residual)

    def _multiply(
        self, x: Tensor, linear: Linear, groups: RowGroups, residual: Tensor | None
    ) -> Tensor:
        weight, bias = linear.weight, linear.bias
        if isinstance(weight, QuantizedWeight):
            return quantized_product.multiply(
                x, weight, bias, residual, groups, self.deterministic, self.device.architecture
            )
        if residual is not None:
            weight = weight[: linear.outputs]
            bias = None if bias is None else bias[: linear.outputs]
        if self.deterministic or groups.members is not None:
            return product.in_fixed_order(x, weight, bias, residual, groups, self.deterministic)
        return product.by_cublas(x, weight, bias, residual)
