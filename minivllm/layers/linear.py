"""Linear layers and embedding tables."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from minivllm.kernels.ops import Activation, Hidden
from minivllm.kernels.quantized import Matrix, Quantized, stack_alike
from minivllm.kernels.rounding import quantize
from minivllm.kernels.weight_file import Fields
from minivllm.layers.weights import LinearModules, Parameter, Weights
from minivllm.utils.logs import log


class Linear:
    """One product for all of `modules`, whose outputs lie side by side.

    A gated one returns activation(first half) * second half. With an `order`, output i is the
    stored output order[i], which must be of the same module.
    """

    def __init__(
        self,
        weights: Weights,
        modules: Sequence[str],
        inputs: int,
        outputs: Sequence[int],
        bias: bool,
        gated: bool = False,
        order: Tensor | None = None,
    ) -> None:
        names = weights.names(modules, "weight")

        def pack() -> list[Fields]:
            parts = stack_alike(weights.source.matrix(names, outputs, inputs, weights.transposed))
            if order is not None:
                parts = _reordered(parts, order)
            if gated and len(parts) > 1:
                parts = [_of_one_kind(names, parts)]
            biases: Sequence[Tensor | None] = [None] * len(parts)
            if bias:
                whole = weights.source.vector(weights.names(modules, "bias"), sum(outputs))
                biases = (whole if order is None else whole[order]).split(list(map(len, parts)))
            pairs = zip(parts, biases, strict=True)
            return [weights.ops.pack_linear(part, shift, gated) for part, shift in pairs]

        self._ops = weights.ops
        self._weight = weights.parameters[names[0]] = Parameter(pack)
        whole_names = (weights.prefix + module for module in modules)
        sizes = list(zip(whole_names, outputs if modules[1:] else [sum(outputs)], strict=True))
        self.modules = LinearModules(self._weight, inputs, sizes, order)
        weights.linears.append(self.modules)

    @classmethod
    def of(
        cls,
        weights: Weights,
        name: str,
        read: Callable[[], tuple[Matrix, Tensor | None]],
        gated: bool = False,
    ) -> Self:
        """A layer of the matrix and the bias that `read` composes. LoRA cannot adapt it."""
        layer = cls.__new__(cls)
        layer._ops = ops = weights.ops
        layer._weight = weights.add_parameter(name, lambda: [ops.pack_linear(*read(), gated)])
        return layer

    def __call__(
        self, x: Hidden, activation: Activation | None = None, residual: Hidden | None = None
    ) -> Hidden:
        """Only a layer of one module may be given a residual."""
        parts = [self._ops.linear(x, part, activation, residual) for part in self._weight.data]
        return self._ops.concat(parts) if len(parts) > 1 else parts[0]


def interleaved(groups: int, sizes: Sequence[int]) -> list[Tensor]:
    """Each part's outputs, where a module stores one group's share of every part, then the next."""
    outputs = torch.arange(sum(sizes)).view(groups, -1)
    return [part.flatten() for part in outputs.split([size // groups for size in sizes], dim=1)]


def _reordered(parts: Sequence[Matrix], order: Tensor) -> list[Matrix]:
    orders = (rows - rows.min() for rows in order.split(list(map(len, parts))))
    pairs = zip(parts, orders, strict=True)
    return [part.rows(rows) if isinstance(part, Quantized) else part[rows] for part, rows in pairs]


def _of_one_kind(names: Sequence[str], parts: Sequence[Matrix]) -> Matrix:
    """The kernels fuse a gate with its values, so the two must be stored alike."""
    log.warning("two tensors differ in type, so both are held at 8 bits", tensors=names)
    floats = [part.floats() if isinstance(part, Quantized) else part.float() for part in parts]
    return quantize(torch.cat(floats), 8)


def embedding(
    weights: Weights, module: str, rows: int, width: int, bias: str = "", first_row: int = 0
) -> Parameter:
    """An embedding table or an LM head, with the tensor named `bias`. Tied ones share one copy."""

    def pack() -> list[Fields]:
        table = weights.source.table(f"{module}.weight", rows, width)
        kept = slice(first_row, None)
        table = table.rows(kept) if isinstance(table, Quantized) else table[kept]
        shift = weights.source.vector([bias], rows) if bias else None
        return [weights.ops.pack_linear(table, shift, False)]

    return weights.parameters.setdefault(bias or module, Parameter(pack))
