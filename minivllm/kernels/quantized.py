"""A matrix as codes with scales. Every quantized format becomes one of these, without loss."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

GROUP = 32  # the inputs that share a scale for activations; a block is a whole number of groups
BY_OUTPUT = ("codes", "scales", "sub_scales", "mins", "sub_mins")  # the fields with a row for each


@dataclass(frozen=True)
class Quantized:
    """weight = (value - zero) * scale * sub_scale - min * sub_min, where value = table[code].

    Each factor's columns divide the padded inputs evenly among them. One that is absent is 1,
    except that with neither `mins` nor `sub_mins` nothing is subtracted, and `sub_mins` alone are
    zero points: they multiply the scales.
    """

    bits: int  # 4, 5, 6 or 8
    inputs: int
    dtype: torch.dtype  # for a GPU to compute in
    codes: Tensor  # [outputs, inputs padded to whole blocks]: uint8, or float8_e4m3fn
    scales: Tensor  # [outputs, blocks]: float16, bfloat16 or float32
    zero: int = 0  # 128 for integer codes of 8 bits
    table: tuple[int, ...] = ()  # int8 values for 4-bit codes; empty if a code is its value
    sub_scales: Tensor | None = None  # int8, for each 16 or 32 inputs
    mins: Tensor | None = None  # shaped and typed as `scales`
    sub_mins: Tensor | None = None  # int8 or uint8 to 127, for each 32 inputs or for each block
    order: Tensor | None = None  # int32; if given, the codes multiply x[order], and not x
    gains: Tensor | None = None  # if given, the codes multiply hadamard(x * gains), and not x

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def block(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def to(self, device: torch.device) -> "Quantized":
        return self._map(lambda part: part.to(device), (*BY_OUTPUT, "order", "gains"))

    def rows(self, rows: Tensor | slice) -> "Quantized":
        return self._map(lambda part: part[rows], BY_OUTPUT)

    def floats(self) -> Tensor:
        """The [outputs, inputs] float32 weights that the codes stand for."""
        values = self.codes.float()
        if self.table:
            values = values.new_tensor(self.table)[self.codes.long()]
        weight = (values - self.zero) * (self._each(self.scales) * self._each(self.sub_scales))
        if self.mins is not None or self.sub_mins is not None:
            mins = self.scales if self.mins is None else self.mins
            weight -= self._each(mins) * self._each(self.sub_mins)
        if self.gains is not None:
            mixed = weight.unflatten(1, (-1, GROUP)) @ _hadamard_matrix().to(weight.device)
            weight = mixed.flatten(1) * self.gains
        weight = weight[:, : self.inputs]
        return weight if self.order is None else weight[:, self.order.argsort()]

    def _each(self, factor: Tensor | None) -> Tensor | int:
        if factor is None:
            return 1
        return factor.float().repeat_interleave(self.codes.shape[1] // factor.shape[1], dim=1)

    def _map(self, change: Callable[[Tensor], Tensor], names: Sequence[str]) -> "Quantized":
        present = {name: part for name in names if (part := getattr(self, name)) is not None}
        return replace(self, **{name: change(part) for name, part in present.items()})  # type: ignore[arg-type]


Matrix = Tensor | Quantized


def stack_alike(parts: Sequence[Matrix]) -> list[Matrix]:
    """Put each run of matrices of one kind one under another, so that one product does them all."""
    return [_stack(list(run)) for _, run in itertools.groupby(parts, _kind)]


def _kind(matrix: Matrix) -> Hashable:
    if isinstance(matrix, Tensor):
        return matrix.dtype
    parts = (getattr(matrix, name) for name in BY_OUTPUT)
    shapes = [None if part is None else (part.dtype, part.shape[1]) for part in parts]
    by_input = [None if v is None else v.numpy().tobytes() for v in (matrix.order, matrix.gains)]
    return matrix.bits, matrix.zero, matrix.table, *shapes, *by_input


def _stack(run: list[Matrix]) -> Matrix:
    first = run[0]
    if len(run) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(run)  # type: ignore[arg-type]
    names = [name for name in BY_OUTPUT if getattr(first, name) is not None]
    return replace(first, **{n: torch.cat([getattr(each, n) for each in run]) for n in names})  # type: ignore[arg-type]


def _hadamard_matrix() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix
