"""The weights of products and norms, as the reference ops hold and apply them."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.ops import Activation, LowRank
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.reference.formulas import activate, pieces, plus


class Codes(Protocol):
    """A quantized matrix, in any layout."""

    def __len__(self) -> int: ...

    def rows(self, rows: Tensor | slice) -> Quantized: ...


class Linear(NamedTuple):
    weight: Tensor | Codes
    bias: Tensor | None
    gated: bool
    experts: int
    adapters: dict[int, list[LowRank]]  # by slot

    def apply(
        self, x: Tensor, activation: Activation | None, expert: int = 0, delta: Tensor | None = None
    ) -> Tensor:
        y = plus(self.product(x, expert), delta)
        y, values = y.chunk(2, dim=1) if self.gated else (y, None)
        return activate(y, activation, values)

    def product(self, x: Tensor, expert: int) -> Tensor:
        size = len(self.weight) // self.experts
        parts = []
        for rows in pieces(expert * size, (expert + 1) * size, x.shape[1]):
            bias = None if self.bias is None else self.bias[rows].float()
            parts.append(functional.linear(x, self.floats(rows), bias))
        return torch.cat(parts, dim=1)

    def delta(self, x: Tensor, slots: NDArray[np.int32]) -> Tensor:
        """What each row's adapter adds."""
        delta = x.new_zeros(len(x), len(self.weight))
        for slot in self.adapters.keys() & slots.tolist():
            rows = torch.from_numpy(slots == slot).to(x.device)
            delta[rows] = torch.cat([x[rows] @ a.T @ b.T for a, b in self.adapters[slot]], dim=1)
        return delta

    def floats(self, rows: Tensor | slice) -> Tensor:
        weight = self.weight
        return weight[rows].float() if isinstance(weight, Tensor) else weight.rows(rows).floats()


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool

    def apply(self, x: Tensor, size: int) -> Tensor:
        """Normalize each run of `size` columns by itself."""
        standard = functional.layer_norm if self.centred else functional.rms_norm
        y = standard(x.unflatten(1, (-1, size)), [size], eps=self.eps).flatten(1) * self.weight
        return y if self.bias is None else y + self.bias
