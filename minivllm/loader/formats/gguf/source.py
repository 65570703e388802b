"""The `WeightSource` for a GGUF file. It undoes what llama.cpp's converter did to each tensor."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from minivllm.errors import ModelError, SettingsError
from minivllm.kernels.interface import FLOATS
from minivllm.kernels.quantized import Matrix
from minivllm.kernels.rounding import BITS, quantize
from minivllm.loader.formats.gguf.architectures import ARCHITECTURES, attention_heads
from minivllm.loader.formats.gguf.blocks import WIDENED, Bytes
from minivllm.loader.formats.gguf.checkpoint import Checkpoint, held_bytes
from minivllm.loader.formats.gguf.tensors import is_finite, to_floats, to_matrix
from minivllm.utils.logs import log

PROJECTION = re.compile(r"\.attn_([qkv])\.")


class Rows(NamedTuple):
    name: str
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    data: Bytes


class GGUFSource:
    def __init__(self, files: Sequence[str], precision: str, arithmetic: str) -> None:
        self._checkpoint = checkpoint = Checkpoint(files)
        self._architecture = ARCHITECTURES[checkpoint.architecture]
        self._heads = attention_heads(checkpoint)
        layers = checkpoint.get(".block_count", int)
        self._names = gguf.get_tensor_name_map(self._architecture.id, layers)
        self._precision = checkpoint.precision if precision == "auto" else precision
        self._dtype = FLOATS.get(precision)
        self._bits = BITS.get(precision)
        self.quantized = bool(self._bits) or (checkpoint.quantized and not self._dtype)
        if checkpoint.quantized and not self._dtype:
            _check_settings(checkpoint, precision, arithmetic)
            _warn_of_widened(checkpoint)

    def matrix(
        self, names: Sequence[str], outputs: Sequence[int], inputs: int, transposed: bool
    ) -> list[Matrix]:
        """The converter has already transposed what needs it."""
        parts = self._read(names, (sum(outputs), inputs))
        if self._bits:
            return [quantize(torch.cat(list(map(self._floats, parts))), self._bits, outputs[-1])]
        return list(map(self._matrix, parts))

    def table(self, name: str, rows: int, width: int) -> Matrix:
        [part] = self._read([name], (rows, width))
        return quantize(self._floats(part), 8) if self._bits else self._matrix(part)

    def vector(self, names: Sequence[str], size: int) -> Tensor:
        if names[0].endswith(".bias") and not self._has(self._stored_name(names[0])):
            return torch.zeros(size)  # llama.cpp lets a layer have only some of its biases
        vector = torch.cat([self._floats(part).flatten() for part in self._read(names, (size,))])
        is_norm = names[0].endswith("norm.weight")
        return vector.float() - self._architecture.norm_offset if is_norm else vector

    def precision_of(self, name: str) -> str:
        return self._precision

    def _matrix(self, part: Rows) -> Matrix:
        if not self._dtype:
            dtype = FLOATS[self._architecture.activations]
            return self._checked(part, to_matrix(part.kind, part.data, dtype))
        converted = self._floats(part).to(self._dtype)
        if not is_finite(converted):
            raise ModelError(
                f"{part.name} has values too large for {self._dtype}; use bf16 or fp32"
            )
        return converted

    def _floats(self, part: Rows) -> Tensor:
        floats = to_floats(part.kind, part.data)
        self._checked(part, floats)
        return floats

    def _checked(self, part: Rows, matrix: Matrix) -> Matrix:
        if not is_finite(matrix):
            cause = f"the tensor {part.name} has values that are not finite"
            raise ModelError(f"{self._checkpoint.path} is corrupt: {cause}")
        return matrix

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> list[Rows]:
        parts = [self._rows(self._stored_name(name)) for name in names]
        alike = all(part.shape[1:] == shape[1:] for part in parts)
        if not alike or sum(part.shape[0] for part in parts) != shape[0]:
            found = " + ".join(f"{part.name} {list(part.shape)}" for part in parts)
            raise ModelError(
                f"{self._checkpoint.path} has {found}, but its metadata implies {list(shape)}"
            )
        return parts

    def _stored_name(self, name: str) -> str:
        spellings = (prefix + name for prefix in ("model.", "transformer.", ""))
        found = (self._names.get_name(each, (".weight", ".bias")) for each in spellings)
        return next(filter(None, found))

    def _has(self, name: str) -> bool:
        return not self._checkpoint.tensors.keys().isdisjoint((name, _fused(name)))

    def _rows(self, name: str) -> Rows:
        fused = name not in self._checkpoint.tensors and self._has(name)
        tensor = self._checkpoint.tensor(_fused(name) if fused else name)
        data = tensor.read()
        if projection := PROJECTION.search(name):
            data = self._projection(data, projection[1], fused)
        return Rows(tensor.name, tensor.kind, (len(data), *tensor.shape[1:]), data)

    def _projection(self, data: Bytes, which: str, fused: bool) -> Bytes:
        """Return the rows of Q, K or V, in transformers' order."""
        heads, kv_heads, size = self._heads
        if fused:
            queries = heads * size
            values = queries + kv_heads * size
            data = {"q": data[:queries], "k": data[queries:values], "v": data[values:]}[which]
        if self._architecture.interleaved_rope and which != "v" and len(data) % size == 0:
            pairs = data.reshape(-1, size // 2, 2, data.shape[1])
            return pairs.swapaxes(1, 2).reshape(data.shape)
        return data


def _fused(name: str) -> str:
    return PROJECTION.sub(".attn_qkv.", name)


def _check_settings(checkpoint: Checkpoint, precision: str, arithmetic: str) -> None:
    about = f"{checkpoint.path} is quantized ({checkpoint.precision})"
    if precision != "auto":
        raise SettingsError(
            f"{about}, and precision = {precision} would round it again; leave that at auto"
        )
    if arithmetic != "auto":
        raise SettingsError(
            f"{about}, so it cannot have arithmetic = {arithmetic}; leave that at auto, "
            "or widen the weights with precision = fp16 or fp32"
        )


def _warn_of_widened(checkpoint: Checkpoint) -> None:
    if widened := [tensor for tensor in checkpoint.matrices if tensor.kind in WIDENED]:
        log.warning(
            "no kernel reads these types, so they are rounded to 8 bits: larger, and slower",
            types=sorted({tensor.kind.name for tensor in widened}),
            file_mb=sum(tensor.size for tensor in widened) >> 20,
            memory_mb=sum(map(held_bytes, widened)) >> 20,
        )
