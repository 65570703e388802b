"""RMSNorm and LayerNorm."""

import torch
from torch import Tensor

from minivllm.kernels.ops import Hidden
from minivllm.layers.weights import Weights


class RMSNorm:
    centred = False
    offset = 0  # added to the stored weights

    def __init__(
        self, weights: Weights, module: str | dict[str, int], size: int, eps: float
    ) -> None:
        """For a QK norm, `module` has the queries' and the keys', each with its count of heads."""
        repeats = {module: 1} if isinstance(module, str) else module

        def read(kind: str) -> Tensor:
            parts = zip(weights.names(list(repeats), kind), repeats.values(), strict=True)
            return torch.cat([weights.source.vector([name], size).repeat(n) for name, n in parts])

        scale = read("weight").float() + self.offset
        bias = read("bias") if self.centred else None
        self.weight = weights.ops.load_norm(scale, bias, eps, self.centred)
        self._ops = weights.ops

    def __call__(self, x: Hidden, residual: Hidden | None = None) -> Hidden:
        return self._ops.norm(x, self.weight, residual)


class LayerNorm(RMSNorm):
    """RMSNorm of the input less its mean, plus a bias."""

    centred = True
