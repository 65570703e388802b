"""Tensors from safetensors files, read one at a time and checked against the config's sizes."""

import functools
from collections.abc import Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minivllm.errors import ModelError
from minivllm.kernels.quantized import BITS, Quantized, quantize
from minivllm.models.architectures import ARCHITECTURES

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def tensor_files(files: Sequence[str]) -> dict[str, str]:
    """The file that holds each tensor."""
    places: dict[str, str] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                places |= dict.fromkeys(file.keys(), path)
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{path} is not a readable safetensors file: {error}") from None
    return places


class Checkpoint:
    def __init__(self, files: Sequence[str], architecture: str, precision: str) -> None:
        self._names = names = ARCHITECTURES[architecture]
        self._dtype, self._bits = FLOATS.get(precision), BITS.get(precision)
        self._places = {  # our name: (file, its name there)
            functools.reduce(str.removeprefix, names.prefixes, key): (path, key)
            for key, path in tensor_files(files).items()
        }
        if precision == "auto":
            dtype = self._read(f"{names.embedding}.weight").dtype
            precision = next(name for name, each in FLOATS.items() if each == dtype)
        self.precision = precision

    def matrix(
        self, names: Sequence[str], outputs: int, inputs: int, transposed: bool, values: int
    ) -> Tensor | Quantized:
        """The named weights, stacked as [outputs, inputs], at the chosen precision.

        Its last `values` rows make values, as against queries, keys and gates.
        """
        weight = self._floats(names, outputs, inputs, transposed)
        return quantize(weight, self._bits, values) if self._bits else weight

    def table(self, name: str, rows: int, width: int) -> Tensor | Quantized:
        """An embedding or a head. These suffer most from rounding, so they keep 8 bits."""
        weight = self._floats([name], rows, width, False)
        return quantize(weight, 8) if self._bits else weight

    def vector(self, names: Sequence[str], kind: str, size: int) -> Tensor:
        return _stack(names, [self._read(f"{name}.{kind}") for name in names], (size,))

    def _floats(self, names: Sequence[str], outputs: int, inputs: int, transposed: bool) -> Tensor:
        parts = [self._read(f"{name}.weight") for name in names]
        stacked = _stack(names, [p.t() if transposed else p for p in parts], (outputs, inputs))
        if self._dtype is None or self._dtype == stacked.dtype:
            return stacked
        converted = stacked.to(self._dtype)
        if converted.isinf().any():
            raise ModelError(f"{names[0]} has values too large for {self._dtype}; use bf16 or fp32")
        return converted

    def _read(self, name: str) -> Tensor:
        if name not in self._places:
            raise ModelError(f"the checkpoint has no tensor {name}")
        path, key = self._places[name]
        with safe_open(path, "pt") as file:  # opened each time, so that its pages do not pile up
            tensor: Tensor = file.get_tensor(key)
        if tensor.dtype not in FLOATS.values():
            raise ModelError(f"{key} is {tensor.dtype}; only fp32, bf16 and fp16 are supported")
        return tensor


def _stack(names: Sequence[str], parts: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    alike = all(part.ndim == len(shape) and part.shape[1:] == shape[1:] for part in parts)
    if not alike or sum(len(part) for part in parts) != shape[0]:
        found = " + ".join(str(list(part.shape)) for part in parts)
        raise ModelError(f"{' + '.join(names)} is {found}, but config.json implies {list(shape)}")
    return torch.cat(parts) if len(parts) > 1 else parts[0]
