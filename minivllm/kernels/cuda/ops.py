"""The ops on a GPU, each a launch or two. Activations, keys and values have the weights' width."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from minivllm.errors import SettingsError
from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.cuda import attention, product, quantized_product, rope, rowwise
from minivllm.kernels.cuda.gpu import Device
from minivllm.kernels.cuda.inputs import CudaBatch
from minivllm.kernels.cuda.quantized_weight import QuantizedWeight, tensor_fields, tensor_from
from minivllm.kernels.cuda.rowwise import Norm
from minivllm.kernels.cuda.runner import OUTPUT_ALIGNMENT
from minivllm.kernels.ops import Activation
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.weight_file import Fields


@dataclass(frozen=True)
class Linear:
    weight: Tensor | QuantizedWeight  # padded with rows of zeros to OUTPUT_ALIGNMENT, as `bias` is
    bias: Tensor | None
    outputs: int
    gated: bool


@dataclass
class CudaOps:
    device: Device
    deterministic: bool

    def adopt(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of all activations: the first that was offered."""
        self.dtype: torch.dtype = getattr(self, "dtype", dtype)
        if self.dtype == torch.bfloat16 and not self.device.has_bf16:
            raise SettingsError(f"{self.device.name} has no bf16; set precision to fp16 or fp32")
        return self.dtype

    def pack_linear(self, weight: Tensor | Quantized, bias: Tensor | None, gated: bool) -> Fields:
        outputs = len(weight)
        extra = -outputs % OUTPUT_ALIGNMENT
        if isinstance(weight, Quantized):
            packed = QuantizedWeight.pack(weight, extra)
        else:
            packed = tensor_fields("floats", pad(weight, (0, 0, 0, extra)) if extra else weight)
            packed["rows"] = outputs + extra
        packed["bias"] = None if bias is None else pad(bias, (0, extra)).float().numpy()
        dtype = str(weight.dtype).removeprefix("torch.")
        return packed | {"outputs": outputs, "gated": gated, "dtype": dtype}

    def load_linear(self, packed: Fields) -> Linear:
        dtype = self.adopt(getattr(torch, packed["dtype"]))
        place = self.device.place
        weight: Tensor | QuantizedWeight
        if "floats" in packed:
            weight = tensor_from(packed, "floats").view(packed["rows"], -1).to(place, dtype)
        else:
            weight = QuantizedWeight.from_fields(packed, place)
        bias = None if packed["bias"] is None else torch.tensor(packed["bias"]).to(place, dtype)
        return Linear(weight, bias, packed["outputs"], packed["gated"])

    def load_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Norm:
        shift = None if bias is None else bias.to(self.device.place, torch.float32)
        return weight.to(self.device.place, torch.float32), shift, eps, centred

    def embed(
        self, batch: CudaBatch, tokens: Linear, positions: Linear | None = None, scale: float = 1
    ) -> Tensor:
        by_position = positions.weight if positions else None
        return rowwise.embed(batch.inputs, tokens.weight, by_position, scale, self.dtype)

    def norm(self, x: Tensor, weight: Norm, residual: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape) if residual is None else residual
        return rowwise.normalize(x, weight, out, x.shape[1], accumulate=residual is not None)

    def qk_norm(self, qkv: Tensor, weight: Norm, spec: AttentionSpec) -> Tensor:
        return rowwise.normalize(qkv, weight, qkv, spec.head_size)

    def linear(
        self,
        x: Tensor,
        weight: Linear,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        plain = not (activation or weight.gated)
        if plain and residual is not None:  # the product adds the residual itself
            return self._multiply(x, weight, residual)
        y = self._multiply(x, weight, None)[:, : weight.outputs]
        y = y if plain else rowwise.activate(y, activation, weight.gated)
        return y if residual is None else residual.add_(y)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def attention(self, batch: CudaBatch, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        rope.rotate_and_store(batch, qkv, spec)
        return attention.attend(batch, qkv, spec)

    def select_hidden(self, batch: CudaBatch, x: Tensor) -> Tensor:
        return x.index_select(0, batch.inputs.parts["selected"][: batch.inputs.selected])

    def select_logit_rows(self, batch: CudaBatch, selected: Tensor) -> Tensor:
        return selected.index_select(0, batch.inputs.parts["logit_rows"][: batch.inputs.samples])

    def _multiply(self, x: Tensor, linear: Linear, residual: Tensor | None) -> Tensor:
        weight, bias = linear.weight, linear.bias
        if isinstance(weight, QuantizedWeight):
            return quantized_product.multiply(
                x, weight, bias, residual, self.deterministic, self.device.architecture
            )
        if residual is not None:
            weight = weight[: linear.outputs]
            bias = None if bias is None else bias[: linear.outputs]
        multiply = product.in_fixed_order if self.deterministic else product.by_cublas
        return multiply(x, weight, bias, residual)
