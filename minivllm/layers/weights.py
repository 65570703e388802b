"""Where a layer's weights come from, and the ops that will compute with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from torch import Tensor

from minivllm.kernels.ops import LinearWeight, Ops
from minivllm.kernels.quantized import Matrix
from minivllm.kernels.weight_file import Fields

Projection = Literal["gate_up", "down"]  # of a mixture's experts


class WeightSource(Protocol):
    """A checkpoint in some format. Names are transformers', with no prefix such as "model.".

    Several names are stacked into one tensor. A missing tensor, or a wrong shape, is a ModelError.
    """

    def matrix(
        self, names: Sequence[str], outputs: Sequence[int], inputs: int, transposed: bool
    ) -> Sequence[Matrix]:
        """A projection of [sum(outputs), inputs], whole or as parts that lie one under another."""

    def experts(
        self, prefix: str, projection: Projection, count: int, outputs: int, inputs: int
    ) -> tuple[Matrix, Tensor | None]:
        """Each expert's [outputs, inputs] in turn, with its gate's rows first, and any biases."""

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """An embedding, or an LM head."""

    def vector(self, names: Sequence[str], size: int) -> Tensor: ...

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Floats that no `precision` rounds. Dimensions of size 1 are dropped."""

    def precision_of(self, name: str) -> str:
        """The `precision` at which a tensor is read: never "auto"."""


@dataclass
class Parameter:
    """A matrix that a layer has asked for. The loader sets `data` once the model is built."""

    pack: Callable[[], list[Fields]]  # several, if its parts are quantized in different ways
    data: list[LinearWeight] = field(init=False)


@dataclass(eq=False)
class LinearModules:
    """The checkpoint's modules that one linear layer is made of, which LoRA may adapt."""

    weight: Parameter
    inputs: int
    outputs: list[tuple[str, int]]  # each module's whole name, and its size
    order: Tensor | None  # output i is transformers' output order[i], of the same module
    input_order: Tensor | None = None  # likewise


@dataclass(frozen=True)
class Weights:
    """The part of a checkpoint under one prefix: `weights["layers.0"]["mlp"]`."""

    source: WeightSource
    ops: Ops
    parameters: dict[str, Parameter]  # of the whole model, by name
    prefix: str = ""
    transposed: bool = False  # whether projections are stored as [inputs, outputs]
    linears: list[LinearModules] = field(default_factory=list)  # of the whole model

    def __getitem__(self, module: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def add_parameter(self, name: str, pack: Callable[[], list[Fields]]) -> Parameter:
        return self.parameters.setdefault(self.prefix + name, Parameter(pack))

    def names(self, modules: Sequence[str], kind: str) -> list[str]:
        return [f"{self.prefix}{module}.{kind}" for module in modules]
