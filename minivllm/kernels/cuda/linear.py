"""A linear layer's weights on a GPU, and the choice of a kernel to multiply by them."""

from dataclasses import dataclass

from torch import Tensor

from minivllm.kernels.cuda import product, quantized_product
from minivllm.kernels.cuda.lora import AdapterTable
from minivllm.kernels.cuda.quantized_weight import QuantizedWeight
from minivllm.kernels.cuda.routing import RowGroups


@dataclass
class Linear:
    weight: Tensor | QuantizedWeight  # if dense, padded with zeros to OUTPUT_ALIGNMENT, like `bias`
    bias: Tensor | None
    outputs: int  # of each expert
    gated: bool
    adapters: AdapterTable | None = None


def multiply(
    x: Tensor,
    linear: Linear,
    groups: RowGroups,
    residual: Tensor | None,
    deterministic: bool,
    architecture: int,
) -> Tensor:
    """Return a row for each pair, perhaps with the padding's columns."""
    weight, bias = linear.weight, linear.bias
    if isinstance(weight, QuantizedWeight):
        return quantized_product.multiply(
            x, weight, bias, residual, groups, deterministic, architecture
        )
    if residual is not None:
        weight = weight[: linear.outputs]
        bias = None if bias is None else bias[: linear.outputs]
    if deterministic or groups.members is not None:
        return product.in_fixed_order(x, weight, bias, residual, groups, deterministic)
    return product.by_cublas(x, weight, bias, residual)
