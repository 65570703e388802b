"""Linear layers and embedding tables."""

from collections.abc import Sequence

import torch
from torch import Tensor

from minivllm.kernels.ops import Activation, Hidden
from minivllm.kernels.quantized import Matrix, Quantized, stack_alike
from minivllm.kernels.rounding import quantize
from minivllm.kernels.weight_file import Fields
from minivllm.layers.weights import Parameter, Weights
from minivllm.utils.logs import log


class Linear:
    """One product for all of `modules`, whose outputs lie side by side.

    A gated one returns activation(first half) * second half.
    """

    def __init__(
        self,
        weights: Weights,
        modules: Sequence[str],
        inputs: int,
        outputs: Sequence[int],
        bias: bool,
        gated: bool = False,
    ) -> None:
        names = weights.names(modules, "weight")

        def pack() -> list[Fields]:
            parts = stack_alike(weights.source.matrix(names, outputs, inputs, weights.transposed))
            if gated and len(parts) > 1:
                parts = [_of_one_kind(names, parts)]
            biases: Sequence[Tensor | None] = [None] * len(parts)
            if bias:
                whole = weights.source.vector(weights.names(modules, "bias"), sum(outputs))
                biases = whole.split(list(map(len, parts)))
            pairs = zip(parts, biases, strict=True)
            return [weights.ops.pack_linear(part, shift, gated) for part, shift in pairs]

        self._ops = weights.ops
        self._weight = weights.parameters[names[0]] = Parameter(pack)

    def __call__(
        self, x: Hidden, activation: Activation | None = None, residual: Hidden | None = None
    ) -> Hidden:
        """Only a layer of one module may be given a residual."""
        parts = [self._ops.linear(x, part, activation, residual) for part in self._weight.data]
        return self._ops.concat(parts) if len(parts) > 1 else parts[0]


def _of_one_kind(names: Sequence[str], parts: Sequence[Matrix]) -> Matrix:
    """The kernels fuse a gate with its values, so the two must be stored alike."""
    log.warning("two tensors differ in type, so both are held at 8 bits", tensors=names)
    floats = [part.floats() if isinstance(part, Quantized) else part.float() for part in parts]
    return quantize(torch.cat(floats), 8)


def embedding(weights: Weights, module: str, rows: int, width: int, bias: str = "") -> Parameter:
    """An embedding table or an LM head, with the tensor named `bias`. Tied ones share one copy."""

    def pack() -> list[Fields]:
        table = weights.source.table(f"{module}.weight", rows, width)
        shift = weights.source.vector([bias], rows) if bias else None
        return [weights.ops.pack_linear(table, shift, False)]

    return weights.parameters.setdefault(bias or module, Parameter(pack))
