"""The `WeightSource` for floats in safetensors files. It rounds them to the chosen precision."""

import functools
from collections.abc import Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from minivllm.errors import ModelError
from minivllm.kernels.interface import FLOATS
from minivllm.kernels.quantized import Quantized
from minivllm.kernels.rounding import BITS, quantize
from minivllm.layers.weights import Projection
from minivllm.loader.formats.safetensors_files import list_tensors

PREFIXES = ("transformer.", "model.", "language_model.", "model.")  # each may or may not be there


class SafetensorsSource:
    def __init__(self, files: Sequence[str], precision: str) -> None:
        self._precision = precision
        self._dtype = FLOATS.get(precision)
        self._bits = BITS.get(precision)
        self.quantized = self._bits is not None  # whether any matrix comes as codes
        self._tensors = {
            functools.reduce(str.removeprefix, PREFIXES, each.name): each
            for each in list_tensors(files)
        }

    def matrix(
        self, names: Sequence[str], outputs: Sequence[int], inputs: int, transposed: bool
    ) -> list[Tensor | Quantized]:
        weight = self._floats(names, (sum(outputs), inputs), transposed)
        # The last part is the values or the up projection, where rounding errors matter most.
        return [quantize(weight, self._bits, outputs[-1]) if self._bits else weight]

    def experts(
        self, prefix: str, projection: Projection, count: int, outputs: int, inputs: int
    ) -> tuple[Tensor | Quantized, Tensor | None]:
        name = f"{prefix}{'input' if projection == 'gate_up' else 'output'}_linear.weight"
        weight = self._converted(name, self.tensor(name, count, outputs, inputs).flatten(0, 1))
        return quantize(weight, self._bits) if self._bits else weight, None

    def table(self, name: str, rows: int, width: int) -> Tensor | Quantized:
        """Tables suffer most from rounding, so they keep 8 bits."""
        weight = self._floats([name], (rows, width), False)
        return quantize(weight, 8) if self._bits else weight

    def vector(self, names: Sequence[str], size: int) -> Tensor:
        return _stack(names, list(map(self._read, names)), (size,))

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._read(name)
        if list(tensor.squeeze().shape) != [size for size in shape if size != 1]:
            found = list(tensor.shape)
            raise ModelError(f"{name} is {found}, but config.json implies {list(shape)}")
        return tensor.reshape(shape)

    def precision_of(self, name: str) -> str:
        if self._dtype or self._bits:
            return self._precision
        dtype = self._read(name).dtype
        return next(precision for precision, each in FLOATS.items() if each == dtype)

    def _floats(self, names: Sequence[str], shape: tuple[int, int], transposed: bool) -> Tensor:
        parts = [part.t() if transposed else part for part in map(self._read, names)]
        return self._converted(names[0], _stack(names, parts, shape))

    def _converted(self, name: str, weight: Tensor) -> Tensor:
        if self._dtype is None or self._dtype == weight.dtype:
            return weight
        converted = weight.to(self._dtype)
        if converted.isinf().any():
            raise ModelError(
                f"{_modules([name])} has values too large for {self._dtype}; use bf16 or fp32"
            )
        return converted

    def _read(self, name: str) -> Tensor:
        tensor = self._load(name)
        if tensor.dtype not in FLOATS.values():
            raise ModelError(f"{name} is {tensor.dtype}; only fp32, bf16 and fp16 are supported")
        return tensor

    def _load(self, name: str) -> Tensor:
        if not (stored := self._tensors.get(name)):
            raise ModelError(f"the checkpoint has no tensor {name}")
        with safe_open(stored.file, "pt") as file:  # anew, so that its pages do not pile up
            tensor: Tensor = file.get_tensor(stored.name)
        return tensor


def _stack(names: Sequence[str], parts: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    alike = all(part.ndim == len(shape) and part.shape[1:] == shape[1:] for part in parts)
    if not alike or sum(len(part) for part in parts) != shape[0]:
        found = " + ".join(str(list(part.shape)) for part in parts)
        raise ModelError(f"{_modules(names)} is {found}, but config.json implies {list(shape)}")
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _modules(names: Sequence[str]) -> str:
    return " + ".join(name.rpartition(".")[0] for name in names)
