"""One module of a quantized checkpoint, and the steps that all the formats' readers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from minivllm.errors import ModelError
from minivllm.kernels.interface import FLOATS
from minivllm.kernels.quantized import GROUP, Quantized
from minivllm.wire.messages import Quantization

SCALE_TYPES = (*FLOATS.values(), torch.float8_e8m0fnu)


@dataclass(frozen=True)
class StoredModule:
    name: str
    tensors: Mapping[str, Tensor]  # by the last part of their names, such as "qweight"
    outputs: int
    inputs: int
    scheme: Quantization

    def tensor(self, part: str, dtypes: Sequence[torch.dtype], *shape: int) -> Tensor:
        """Return a tensor that must have one of `dtypes`, and `shape` if that is given."""
        name = f"{self.name}.{part}"
        if (tensor := self.tensors.get(part)) is None:
            raise ModelError(f"the checkpoint has no tensor {name}")
        if tensor.dtype not in dtypes:
            raise ModelError(f"{name} is {tensor.dtype}, but {self.scheme.method} has {dtypes[0]}")
        if shape and tensor.shape != shape:
            found = list(tensor.shape)
            raise ModelError(f"{name} is {found}, but config.json implies {list(shape)}")
        return tensor

    def bits(self, part: str, dim: int) -> int:
        """The width of the codes that a tensor packs along the inputs. Modules may differ in it."""
        words = self.tensor(part, [torch.int32]).shape[dim : dim + 1]
        return next((b for b in (4, 8) if words == (words_for(self.inputs, b),)), self.scheme.bits)

    def integers(
        self,
        bits: int,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        groups: Tensor | None = None,
    ) -> Quantized:
        """weight = (code - zero) * scale. Codes and zero points are uint8, a row for each output.

        With no `zeros`, the zero is the middle code. `groups` has the group of each input.
        """
        middle = 2 ** (bits - 1)
        height, width = self._block(scales)
        order = None if groups is None else self._order(groups, width)
        codes = _padded(codes if order is None else codes[:, order], width)
        zero, offsets = middle, None
        if zeros is not None and (zeros != middle).any():
            zero = middle if bits == 8 else 0
            offsets = self._by_output((zeros - zero).view(torch.int8), height)
        scales = self._by_output(scales, height)
        return Quantized(
            bits, self.inputs, scales.dtype, codes, scales, zero, sub_mins=offsets, order=order
        )

    def fp8(self, codes: Tensor, scales: Tensor) -> Quantized:
        height, width = self._block(scales)
        codes = _padded(codes.view(torch.uint8), width).view(codes.dtype)
        return Quantized(8, self.inputs, scales.dtype, codes, self._by_output(scales, height))

    def scales(self, part: str) -> Tensor:
        """Return them as a matrix, in a type that the kernels read."""
        scales = self.tensor(part, SCALE_TYPES)
        scales = scales if scales.dtype in FLOATS.values() else scales.float()
        return scales if scales.ndim == 2 else scales.reshape(-1, 1)

    def _block(self, scales: Tensor) -> tuple[int, int]:
        """The outputs and inputs that share a scale: of the config's sizes, the one that fits."""
        whole = self.inputs + -self.inputs % GROUP
        for height, width in (*self.scheme.blocks, (1, -1), (self.outputs, -1)):
            width = whole if width == -1 else min(width, whole)
            if scales.shape == (-(-self.outputs // height), -(-self.inputs // width)):
                return height, width
        raise ModelError(
            f"{self.name} has {list(scales.shape)} scales, which no group size in config.json "
            f"gives for {[self.outputs, self.inputs]} weights"
        )

    def _by_output(self, factor: Tensor, height: int) -> Tensor:
        return factor.repeat_interleave(height, dim=0)[: self.outputs].contiguous()

    def _order(self, groups: Tensor, width: int) -> Tensor | None:
        """The order of inputs that brings each group together, if they are not so already."""
        together = torch.arange(self.inputs) // width
        if (groups == together).all():
            return None
        ranked, order = groups.sort(stable=True)
        if (ranked != together).any():
            raise ModelError(f"the g_idx of {self.name} does not give each group {width} inputs")
        return order.int()


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` codes of each row of int32, whose lowest bits come first."""
    codes = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    return codes[:, :count]


def _padded(codes: Tensor, width: int) -> Tensor:
    return pad(codes, (0, -codes.shape[1] % width)).contiguous()
