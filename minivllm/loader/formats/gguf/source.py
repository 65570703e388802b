"""The `WeightSource` for a GGUF file. Its architecture names each tensor, and reads it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from minivllm.errors import ModelError, SettingsError
from minivllm.kernels.interface import FLOATS
from minivllm.kernels.quantized import Matrix
from minivllm.kernels.rounding import BITS, quantize
from minivllm.layers.weights import Projection
from minivllm.loader.formats.gguf.architectures import architecture_of
from minivllm.loader.formats.gguf.blocks import WIDENED
from minivllm.loader.formats.gguf.checkpoint import FLOAT_PRECISIONS, Checkpoint, held_bytes
from minivllm.loader.formats.gguf.header import StoredTensor
from minivllm.loader.formats.gguf.rows import Rows
from minivllm.loader.formats.gguf.tensors import is_finite, join, to_codes, to_floats
from minivllm.utils.logs import log


class GGUFSource:
    def __init__(self, files: Sequence[str], precision: str, arithmetic: str) -> None:
        self._checkpoint = checkpoint = Checkpoint(files)
        self._architecture = architecture_of(checkpoint)
        self._activations = FLOATS[self._architecture.activations]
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

    def experts(
        self, prefix: str, projection: Projection, count: int, outputs: int, inputs: int
    ) -> tuple[Matrix, Tensor | None]:
        """One expert is read at a time, so that only the result is ever whole in memory."""
        stacks = self._stacks(prefix, projection)
        rows = outputs // len(stacks)
        for stack in stacks:
            self._check_shape([stack], stack.shape == (count, rows, inputs), (count, rows, inputs))
        convert: Callable[[Rows], Matrix] = self._floats if self._bits else self._matrix
        if not self._dtype and len({stack.kind for stack in stacks}) > 1:
            convert = self._of_one_kind(stacks)
        parts = (Rows.read(stack.part(expert)) for expert in range(count) for stack in stacks)
        weight = join(map(convert, parts), count * outputs)
        if self._bits and isinstance(weight, Tensor):
            weight = quantize(weight, self._bits)
        return weight, self._expert_biases(stacks)

    def table(self, name: str, rows: int, width: int) -> Matrix:
        [part] = self._read([name], (rows, width))
        return quantize(self._floats(part), 8) if self._bits else self._matrix(part)

    def vector(self, names: Sequence[str], size: int) -> Tensor:
        if names[0].endswith(".bias") and not self._architecture.has(names[0]):
            return torch.zeros(size)  # llama.cpp lets a layer have only some of its biases
        return torch.cat([self._floats(part).flatten() for part in self._read(names, (size,))])

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._shaped(self._architecture.read(name), shape)

    def precision_of(self, name: str) -> str:
        return self._precision

    def _stacks(self, prefix: str, projection: Projection) -> list[StoredTensor]:
        """Return a layer's experts: one tensor, or two if the file keeps gate and up apart."""
        layer = re.findall(r"\d+", prefix)[0]
        whole = f"blk.{layer}.ffn_{projection}_exps.weight"
        if whole in self._checkpoint.tensors:
            return [self._checkpoint.tensors[whole]]
        names = (f"blk.{layer}.ffn_{part}_exps.weight" for part in projection.split("_"))
        return list(map(self._checkpoint.tensor, names))

    def _expert_biases(self, stacks: list[StoredTensor]) -> Tensor | None:
        names = [stack.name.removesuffix("weight") + "bias" for stack in stacks]
        if self._checkpoint.tensors.keys().isdisjoint(names):
            return None
        parts = map(self._architecture.stored, names)
        return torch.cat([self._shaped(part, stacks[0].shape[:2]) for part in parts], 1).flatten()

    def _of_one_kind(self, stacks: list[StoredTensor]) -> Callable[[Rows], Matrix]:
        """The kernels fuse a gate with its values, so the two must be stored alike."""
        if self._bits:
            return lambda part: self._floats(part).float()
        names = [stack.name for stack in stacks]
        log.warning("two tensors differ in type, so both are held at 8 bits", tensors=names)
        return lambda part: replace(quantize(self._floats(part), 8), dtype=self._activations)

    def _matrix(self, part: Rows) -> Matrix:
        if self._dtype or part.kind in FLOAT_PRECISIONS:
            return self._converted(part)
        codes = to_codes(part.kind, part.data, self._activations)
        self._check_finite(part, codes)
        return codes if part.order is None else replace(codes, order=torch.from_numpy(part.order))

    def _converted(self, part: Rows) -> Tensor:
        floats = self._floats(part)
        converted = floats.to(self._dtype or floats.dtype)
        if converted is not floats and not is_finite(converted):
            raise ModelError(
                f"{part.name} has values too large for {self._dtype}; use bf16 or fp32"
            )
        return converted

    def _floats(self, part: Rows) -> Tensor:
        floats = to_floats(part.kind, part.data)
        self._check_finite(part, floats)
        return floats if part.order is None else floats[:, torch.from_numpy(part.order).argsort()]

    def _shaped(self, part: Rows, shape: tuple[int, ...]) -> Tensor:
        found, wanted = ([size for size in each if size != 1] for each in (part.shape, shape))
        self._check_shape([part], found == wanted, shape)
        return self._floats(part).reshape(shape)

    def _read(self, names: Sequence[str], shape: tuple[int, ...]) -> list[Rows]:
        file = self._architecture
        parts = [file.read(part) for name in names for part in file.parts(name)]
        alike = all(part.shape[1:] == shape[1:] for part in parts)
        self._check_shape(parts, alike and sum(part.shape[0] for part in parts) == shape[0], shape)
        return parts

    def _check_shape(
        self, parts: Sequence[Rows | StoredTensor], matches: bool, shape: tuple[int, ...]
    ) -> None:
        if not matches:
            found = " + ".join(f"{part.name} {list(part.shape)}" for part in parts)
            raise ModelError(
                f"{self._checkpoint.path} has {found}, but its metadata implies {list(shape)}"
            )

    def _check_finite(self, part: Rows, matrix: Matrix) -> None:
        if not is_finite(matrix):
            cause = f"the tensor {part.name} has values that are not finite"
            raise ModelError(f"{self._checkpoint.path} is corrupt: {cause}")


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
