"""Quantized weights as they lie in GPU memory, and the Triton code that dequantizes them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from minivllm.kernels.quantized import GROUP, Quantized
from minivllm.kernels.weight_file import Fields

FP8_FACTOR = tl.constexpr(256.0)  # between the exponent biases of FP8 and of float16
TWO_TO_23, TWO_TO_23_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)


class Planes(NamedTuple):
    """The tensors that have a row for each output. In a byte, low bits are the earlier input's."""

    codes: Tensor  # 8-bit codes, or the low 4 bits of narrower ones
    high_bits: Tensor | None  # the 1 or 2 remaining bits of 5- and 6-bit codes
    scales: Tensor
    sub_scales: Tensor | None
    mins: Tensor | None
    sub_mins: Tensor | None


class Layout(NamedTuple):
    """A kind and depth of weight. Each has its own compiled kernels."""

    bits: int
    zero: int
    fp8: bool
    table: int  # the 16 values as bytes, lowest first; 0 if a code is its value
    depth: int  # the inputs, padded to whole blocks
    run: int  # the inputs that share all their factors, up to a group
    blocks: int  # in a row; so are the next two
    sub_scales: int
    sub_mins: int


@dataclass(frozen=True)
class QuantizedWeight:
    planes: Planes
    layout: Layout
    inputs: int
    order: Tensor | None
    gains: Tensor | None

    def __len__(self) -> int:
        return len(self.planes.codes)

    def rows(self, rows: Tensor | slice) -> Quantized:
        """Unpack some rows, for torch to dequantize."""
        codes, high_bits, scales, *factors = (p if p is None else p[rows] for p in self.planes)
        assert codes is not None and scales is not None
        layout = self.layout
        if layout.bits < 8:
            codes = _unpack_bits(codes, 4)
        if high_bits is not None:
            codes |= _unpack_bits(high_bits, layout.bits - 4) << 4
        codes = codes.view(torch.float8_e4m3fn) if layout.fp8 else codes
        table = np.frombuffer(layout.table.to_bytes(16 * bool(layout.table), "little"), np.int8)
        head = (layout.bits, self.inputs, torch.float32, codes, scales, layout.zero)
        sub_scales, mins, sub_mins = factors
        tail = (sub_scales, mins, sub_mins, self.order, self.gains)
        return Quantized(*head, tuple(table.tolist()), *tail)

    @staticmethod
    def pack(weight: Quantized, extra_rows: int) -> Fields:
        """Return the fields that `from_fields` takes, with `extra_rows` rows of zeros added."""
        fields: Fields = {"rows": len(weight) + extra_rows, "inputs": weight.inputs}
        for name, plane in _planes(weight)._asdict().items():
            fields |= tensor_fields(
                name, plane if plane is None else pad(plane, (0, 0, 0, extra_rows))
            )
        fields |= tensor_fields("order", weight.order) | tensor_fields("gains", weight.gains)
        return fields | {"layout": _layout(weight)._asdict()}

    @staticmethod
    def from_fields(fields: Fields, device: torch.device) -> "QuantizedWeight":
        def moved(name: str, *shape: int) -> Tensor | None:
            return tensor_from(fields, name).view(shape).to(device) if name in fields else None

        planes = Planes._make(moved(name, fields["rows"], -1) for name in Planes._fields)
        layout = Layout(**fields["layout"])
        return QuantizedWeight(
            planes, layout, fields["inputs"], moved("order", -1), moved("gains", -1)
        )


def tensor_fields(name: str, tensor: Tensor | None) -> Fields:
    """A tensor as bytes and a type's name, since a weight file holds numpy's types only."""
    if tensor is None:
        return {}
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {name: tensor.flatten().view(torch.uint8).numpy(), f"{name} dtype": dtype}


def tensor_from(fields: Fields, name: str) -> Tensor:
    writable = np.require(fields[name], requirements="W")  # torch cannot wrap a mapped file
    return torch.from_numpy(writable).view(getattr(torch, fields[f"{name} dtype"]))


def _planes(weight: Quantized) -> Planes:
    codes, high_bits = weight.codes.view(torch.uint8), None
    if weight.bits in (5, 6):
        high_bits = _pack_bits(codes >> 4, weight.bits - 4)
    if weight.bits < 8:
        codes = _pack_bits(codes & 15, 4)
    return Planes(codes, high_bits, weight.scales, weight.sub_scales, weight.mins, weight.sub_mins)


def _pack_bits(values: Tensor, width: int) -> Tensor:
    while width < 8:
        values = values[:, ::2] | values[:, 1::2] << width
        width *= 2
    return values


def _unpack_bits(values: Tensor, width: int) -> Tensor:
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=values.device)
    return (values[:, :, None] >> shifts & (1 << width) - 1).flatten(1)


def _layout(weight: Quantized) -> Layout:
    def columns(factor: Tensor | None) -> int:
        return 0 if factor is None else factor.shape[1]

    depth = weight.codes.shape[1]
    return Layout(
        bits=weight.bits,
        zero=weight.zero,
        fp8=weight.codes.is_floating_point(),
        table=int.from_bytes(np.array(weight.table, np.int8), "little"),
        depth=depth,
        run=min(GROUP, depth // max(1, columns(weight.sub_scales))),
        blocks=columns(weight.scales),
        sub_scales=columns(weight.sub_scales),
        sub_mins=columns(weight.sub_mins),
    )


@triton.jit
def dequantize(
    planes: Planes,
    LAYOUT: tl.constexpr,
    output: tl.tensor,
    real: tl.tensor,
    chunk: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return chunk number `chunk` of DEPTH weights, in float32, for each of a column of outputs.

    They are 0 where an output is not `real`, and past the last block.
    """
    RUNS: tl.constexpr = DEPTH // LAYOUT.run
    depth = ((chunk * RUNS + tl.arange(0, RUNS)) * LAYOUT.run)[None, :]
    inside = real & (depth < LAYOUT.depth)
    block_scale = _factor(planes.scales, LAYOUT.blocks, LAYOUT.depth, output, depth, inside)
    scale = block_scale * FP8_FACTOR if LAYOUT.fp8 else block_scale
    if planes.sub_scales is not None:
        scale *= _factor(planes.sub_scales, LAYOUT.sub_scales, LAYOUT.depth, output, depth, inside)
    levels = _levels(planes, LAYOUT, output, real, chunk, DEPTH)
    weight = tl.reshape(levels, [output.shape[0], RUNS, LAYOUT.run]) * scale[:, :, None]
    if planes.mins is not None or planes.sub_mins is not None:
        offset = block_scale
        if planes.mins is not None:
            offset = _factor(planes.mins, LAYOUT.blocks, LAYOUT.depth, output, depth, inside)
        if planes.sub_mins is not None:
            offset *= _factor(planes.sub_mins, LAYOUT.sub_mins, LAYOUT.depth, output, depth, inside)
        weight -= offset[:, :, None]
    return tl.reshape(weight, [output.shape[0], DEPTH])


@triton.jit
def _factor(
    plane: tl.tensor,
    COUNT: tl.constexpr,
    ROW_DEPTH: tl.constexpr,
    output: tl.tensor,
    depth: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Read a plane that has COUNT factors in a row."""
    at = output * COUNT + depth // (ROW_DEPTH // COUNT)
    factor = tl.load(plane + at, inside, other=0)
    if factor.dtype == tl.bfloat16:  # by its bits, which the interpreter can do too
        factor = (factor.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return factor.to(tl.float32)


@triton.jit
def _levels(
    planes: Planes,
    LAYOUT: tl.constexpr,
    output: tl.tensor,
    real: tl.tensor,
    chunk: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Each code's value less the zero. FP8 values come divided by FP8_FACTOR."""
    LOW: tl.constexpr = 8 if LAYOUT.bits == 8 else 4
    code = _read_bits(planes.codes, LOW, LAYOUT.depth, output, real, chunk, DEPTH)
    if planes.high_bits is not None:
        HIGH: tl.constexpr = LAYOUT.bits - 4
        code |= _read_bits(planes.high_bits, HIGH, LAYOUT.depth, output, real, chunk, DEPTH) << 4
    if LAYOUT.fp8:  # sm_80 lacks the type, but its fields fit those of a float16
        half = code.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        levels = half.to(tl.float16, bitcast=True).to(tl.float32)
    elif LAYOUT.table != 0:
        levels = _look_up(code.to(tl.int32), LAYOUT.table).to(tl.float32) - LAYOUT.zero
    else:  # as the low bits of 2**23, a code needs no conversion, which is slow
        shifted = (code.to(tl.int32) | TWO_TO_23_BITS).to(tl.float32, bitcast=True)
        levels = shifted - (TWO_TO_23 + LAYOUT.zero)
    return levels


@triton.jit
def _read_bits(
    plane: tl.tensor,
    WIDTH: tl.constexpr,
    ROW_DEPTH: tl.constexpr,
    output: tl.tensor,
    real: tl.tensor,
    chunk: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Read a plane that has WIDTH bits for each weight, and undo `_pack_bits`."""
    ROW_BYTES: tl.constexpr = ROW_DEPTH * WIDTH // 8
    byte = (chunk * (DEPTH * WIDTH // 8) + tl.arange(0, DEPTH * WIDTH // 8))[None, :]
    bits = tl.load(plane + output * ROW_BYTES + byte, real & (byte < ROW_BYTES), other=0)
    if WIDTH <= 4:
        bits = tl.interleave(bits & 15, bits >> 4)
    if WIDTH <= 2:
        bits = tl.interleave(bits & 3, bits >> 2)
    if WIDTH == 1:
        bits = tl.interleave(bits & 1, bits >> 1)
    return bits


@triton.jit
def _look_up(code: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """The table is four constant words, so this reads no memory."""
    word = tl.full(code.shape, TABLE % 2**32, tl.uint32)
    for index in tl.static_range(1, 4):
        word = tl.where(
            code >= 4 * index, tl.full([], (TABLE >> 32 * index) % 2**32, tl.uint32), word
        )
    return (word.to(tl.int32, bitcast=True) << (24 - 8 * (code & 3))) >> 24
