"""Where a layer's weights come from, and the ops that will compute with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from minivllm.kernels.interface import LinearWeight, Ops
from minivllm.kernels.quantized import Matrix
from minivllm.kernels.weight_file import Fields


class WeightSource(Protocol):
    """A checkpoint in some format. Names are transformers', with no prefix such as "model.".

    Several names are stacked into one tensor. A missing tensor, or a wrong shape, is a ModelError.
    """

    def matrix(
        self, names: Sequence[str], outputs: Sequence[int], inputs: int, transposed: bool
    ) -> Sequence[Matrix]:
        """A projection of [sum(outputs), inputs], whole or as parts that lie one under another."""

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """An embedding, or an LM head."""

    def vector(self, names: Sequence[str], size: int) -> Tensor: ...

    def precision_of(self, name: str) -> str:
        """The `precision` at which a tensor is read: never "auto"."""


@dataclass
class Parameter:
    """A matrix that a layer has asked for. The loader sets `data` once the model is built."""

    pack: Callable[[], list[Fields]]  # several, if its parts are quantized in different ways
    data: list[LinearWeight] = field(init=False)


@dataclass(frozen=True)
class Weights:
    """The part of a checkpoint under one prefix: `weights["layers.0"]["mlp"]`."""

    source: WeightSource
    ops: Ops
    parameters: dict[str, Parameter]  # of the whole model, by name
    prefix: str = ""
    transposed: bool = False  # whether projections are stored as [inputs, outputs]

    def __getitem__(self, module: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def names(self, modules: Sequence[str], kind: str) -> list[str]:
        return [f"{self.prefix}{module}.{kind}" for module in modules]
