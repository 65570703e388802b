"""RMSNorm and LayerNorm."""

import torch
from torch import Tensor

from minivllm.kernels.ops import Hidden
from minivllm.layers.weights import Weights


class RMSNorm:
    UNWEIGHTED = ""  # in place of a module's name, for heads whose norm has no weights
    centred = False
    has_bias = False
    offset = 0  # added to the stored weights

    def __init__(
        self,
        weights: Weights,
        module: str | dict[str, int],
        size: int,
        eps: float,
        tensor: str = "weight",
        factor: float = 1,
    ) -> None:
        """For a QK norm, `module` has the queries' and the keys', each with its count of heads.

        The weights are the module's `tensor`, times `factor`.
        """
        repeats = {module: 1} if isinstance(module, str) else module

        def read_one(name: str, kind: str) -> Tensor:
            if name == self.UNWEIGHTED:
                return torch.ones(size)
            return weights.source.vector(weights.names([name], kind), size).float()

        def read(kind: str) -> Tensor:
            return torch.cat([read_one(name, kind).repeat(n) for name, n in repeats.items()])

        scale = (read(tensor) + self.offset) * factor
        bias = read("bias") if self.has_bias else None
        self.weight = weights.ops.load_norm(scale, bias, eps, self.centred)
        self._ops = weights.ops

    def __call__(self, x: Hidden, residual: Hidden | None = None) -> Hidden:
        return self._ops.norm(x, self.weight, residual)


class LayerNorm(RMSNorm):
    """RMSNorm of the input less its mean, plus a bias."""

    centred = True
    has_bias = True


class UnbiasedLayerNorm(RMSNorm):
    centred = True
