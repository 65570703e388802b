"""What attention and the recurrent layers have in common: they carry values between tokens."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from minivllm.kernels.cache_spec import CacheSpec
from minivllm.kernels.ops import ForwardBatch, Hidden, Ops
from minivllm.layers.linear import Linear


class Mixer(ABC):
    is_last = False  # after the model's last mixer, only the selected rows are computed

    def __init__(self, ops: Ops, specs: Sequence[CacheSpec], out: Linear) -> None:
        self.specs = specs
        self._ops = ops
        self._out = out

    def __call__(self, batch: ForwardBatch, x: Hidden, residual: Hidden | None = None) -> Hidden:
        mixed = self.output_rows(batch, self._mix(batch, x))
        if residual is not None:
            residual = self.output_rows(batch, residual)
        return self._out(mixed, residual=residual)

    def output_rows(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        """The rows of `x` that this layer's output has."""
        return self._ops.select_hidden(batch, x) if self.is_last else x

    @abstractmethod
    def _mix(self, batch: ForwardBatch, x: Hidden) -> Hidden:
        """Everything before the output projection."""

    def _split(self, x: Hidden, widths: Sequence[int]) -> list[Hidden]:
        """Views of the parts that lie side by side in `x`."""
        ends = zip(itertools.accumulate(widths), widths, strict=True)
        return [self._ops.columns(x, end - width, width) for end, width in ends]
