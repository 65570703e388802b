"""The ops on a GPU, each a few launches. Activations have the weights' width."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from minivllm.errors import SettingsError
from minivllm.kernels.cache_spec import AttentionSpec, ConvSpec, EncoderAttentionSpec, RecurrentSpec
from minivllm.kernels.cuda.gpu import Device
from minivllm.kernels.cuda.inputs import AdaptedRows, CudaBatch
from minivllm.kernels.cuda.kernels import Kernels
from minivllm.kernels.cuda.linear import Linear
from minivllm.kernels.cuda.lora import AdapterTable
from minivllm.kernels.cuda.quantized_weight import QuantizedWeight, tensor_fields, tensor_from
from minivllm.kernels.cuda.routing import RowGroups
from minivllm.kernels.cuda.rowwise import Norm
from minivllm.kernels.cuda.runner import OUTPUT_ALIGNMENT
from minivllm.kernels.ops import Activation, ExpertsSpec, LowRank
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.weight_file import Fields


@dataclass
class CudaOps:
    device: Device
    deterministic: bool
    has_adapters: bool = False  # whether any weight has ever had one
    adapted: AdaptedRows | None = None  # of the rows that the pass now has
    kernels: Kernels = field(default_factory=Kernels)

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
        return self.kernels.embed(batch.inputs, tokens, positions, types, scale, self.dtype)

    def merge_embeddings(self, batch: CudaBatch, x: Tensor) -> Tensor:
        for row, vectors in batch.inputs.embeddings:
            x[row : row + len(vectors)] = torch.tensor(vectors, device=x.device)
        return x

    def norm(self, x: Tensor, weight: Norm, residual: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape) if residual is None else residual
        return self.kernels.normalize(x, weight, out, x.shape[1], residual is not None)

    def norm_heads(self, x: Tensor, weight: Norm, head_size: int) -> Tensor:
        return self.kernels.normalize(x, weight, x, head_size)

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
        return self.kernels.activate(x, None, None, residual, factor)

    def gate(
        self,
        x: Tensor,
        gate: Tensor,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self.kernels.activate(gate, activation, x, residual)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self.kernels.soft_cap(x, cap)

    def attention(
        self, batch: CudaBatch, qkv: Tensor, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        return self.kernels.attention(batch, qkv, spec, sinks)

    def encoder_attention(
        self,
        batch: CudaBatch,
        qkv: Tensor,
        spec: EncoderAttentionSpec,
        rope: Tensor | None = None,
        distance_bias: Tensor | None = None,
    ) -> Tensor:
        return self.kernels.encoder_attention(batch, qkv, spec, rope, distance_bias)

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
        groups, shares = self.kernels.route(logits, spec, scales)
        inner = self._project(x, up, groups, spec.activation)
        return self.kernels.weighted_sum(self._project(inner, down, groups), shares, residual)

    def causal_conv(
        self,
        batch: CudaBatch,
        x: Tensor,
        weight: Tensor,
        spec: ConvSpec,
        activation: Activation | None = None,
    ) -> Tensor:
        return self.kernels.causal_conv(batch, x, weight, spec, activation)

    def linear_attention(
        self, batch: CudaBatch, qkv: Tensor, gates: Tensor, weight: Tensor, spec: RecurrentSpec
    ) -> Tensor:
        return self.kernels.linear_attention(batch, qkv, gates, weight, spec)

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
        how = (residual if plain else None, self.deterministic, self.device.architecture)
        y = self.kernels.multiply(x, linear, groups, *how)[:, : linear.outputs]
        if linear.adapters and self.adapted:
            self.kernels.add_adapters(y, x, linear.adapters, self.adapted)
        if plain:
            return y
        half = linear.outputs // 2
        y, values = (y[:, :half], y[:, half:]) if linear.gated else (y, None)
        return self.kernels.activate(y, activation, values, residual)
