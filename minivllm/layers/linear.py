"""Linear layers and embedding tables."""

from collections.abc import Sequence

from minivllm.kernels.interface import Activation, Hidden
from minivllm.kernels.weight_file import Fields
from minivllm.layers.weights import Parameter, Weights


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

        def pack() -> Fields:
            matrix = weights.source.matrix(names, outputs, inputs, weights.transposed)
            biases = weights.names(modules, "bias")
            shift = weights.source.vector(biases, sum(outputs)) if bias else None
            return weights.ops.pack_linear(matrix, shift, gated)

        self._ops = weights.ops
        self._weight = weights.parameters[names[0]] = Parameter(pack)

    def __call__(
        self, x: Hidden, activation: Activation | None = None, residual: Hidden | None = None
    ) -> Hidden:
        return self._ops.linear(x, self._weight.data, activation, residual)


def embedding(weights: Weights, module: str, rows: int, width: int, bias: str = "") -> Parameter:
    """An embedding table or an LM head, with the tensor named `bias`. Tied ones share one copy."""

    def pack() -> Fields:
        table = weights.source.table(f"{module}.weight", rows, width)
        shift = weights.source.vector([bias], rows) if bias else None
        return weights.ops.pack_linear(table, shift, False)

    return weights.parameters.setdefault(bias or module, Parameter(pack))
