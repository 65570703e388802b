"""Matmul with 8-bit and 4-bit weights, dequantized in registers. Activations stay floats."""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from minivllm.kernels import quantized
from minivllm.kernels.cuda.product import write_sums
from minivllm.kernels.weight_file import Fields

GROUP = tl.constexpr(quantized.GROUP)
ROTATED_GROUPS = tl.constexpr(16)  # for each program
# By the most rows that each suits: a tile's rows, outputs and bytes of depth, and its warps.
TILES = {16: (16, 32, 512, 4), 128: (64, 64, 256, 4), float("inf"): (128, 128, 128, 8)}


@dataclass(frozen=True)
class QuantizedWeight:
    codes: Tensor  # [outputs, bytes]; at 4 bits a byte's low nibble is the earlier input
    scales: Tensor  # [outputs, groups]: the bits of bfloat16, as int16
    gains: Tensor | None
    bits: int
    inputs: int

    @staticmethod
    def pack(weight: quantized.Quantized, extra_rows: int) -> Fields:
        """Return the arrays that `from_fields` takes, with `extra_rows` rows of zeros added."""
        codes = weight.codes
        if weight.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        padding = (0, 0, 0, extra_rows)
        return {
            "codes": pad(codes, padding).numpy(),
            "scales": pad(weight.scales.view(torch.int16), padding).numpy(),
            "gains": None if weight.gains is None else weight.gains.numpy(),
            "bits": weight.bits,
            "inputs": weight.inputs,
            "rows": len(codes) + extra_rows,
        }

    @staticmethod
    def from_fields(fields: Fields, device: torch.device) -> "QuantizedWeight":
        def moved(array: object) -> Tensor:
            return torch.from_numpy(np.array(array)).to(device)

        codes, scales = (moved(fields[k]).view(fields["rows"], -1) for k in ("codes", "scales"))
        gains = None if fields["gains"] is None else moved(fields["gains"])
        return QuantizedWeight(codes, scales, gains, fields["bits"], fields["inputs"])


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    add_to: Tensor | None,
    deterministic: bool,
) -> Tensor:
    """Sums run in order of depth. If `deterministic`, one compiled kernel serves every batch."""
    groups = weight.scales.shape[1]
    if weight.gains is not None:
        rotated = x.new_empty(len(x), len(weight.gains))
        _smooth_and_rotate[len(x), triton.cdiv(groups, ROTATED_GROUPS.value)](
            x, x.stride(0), weight.gains, rotated, x.shape[1], groups
        )
        x = rotated
    out = x.new_empty(len(x), len(weight.codes)) if add_to is None else add_to
    most = 128 if deterministic else next(rows for rows in TILES if len(x) <= rows)
    rows, columns, depth_bytes, warps = TILES[most]
    _quantized_product[triton.cdiv(len(x), rows), triton.cdiv(out.shape[1], columns)](
        *(x, x.stride(0), weight.codes, weight.scales, bias, out, out.stride(0), len(x)),
        OUTPUTS=out.shape[1],
        INPUTS=x.shape[1],
        GROUPS=groups,
        BITS=weight.bits,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth_bytes // x.itemsize,
        ACCUMULATE=add_to is not None,
        num_warps=warps,
    )
    return out


@triton.jit
def widen_scales(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _smooth_and_rotate(
    rows: tl.tensor,
    stride: tl.constexpr,
    gains: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, GROUP)
    group = tl.program_id(1) * ROTATED_GROUPS + tl.arange(0, ROTATED_GROUPS)
    at = group[:, None] * GROUP + lane[None, :]
    x = tl.load(rows + row * stride + at, at < INPUTS, other=0).to(tl.float32)
    x *= tl.load(gains + at, at < INPUTS, other=0)
    shared = lane[:, None] & lane[None, :]  # a Hadamard entry is -1 if this has an odd bit count
    odd = (shared ^ shared >> 1 ^ shared >> 2 ^ shared >> 3 ^ shared >> 4) & 1
    mixed = tl.dot(x, (1 - 2 * odd).to(tl.float32), input_precision="ieee")
    tl.store(out + row * (GROUPS * GROUP) + at, mixed, at < GROUPS * GROUP)


@triton.jit(do_not_specialize=["rows"])
def _quantized_product(
    x: tl.tensor,
    x_stride: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.constexpr,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Compute the transpose, as a tensor core takes only its first operand from registers."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    BYTES: tl.constexpr = GROUPS * GROUP * BITS // 8
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    real = column < OUTPUTS
    for chunk in range((INPUTS + DEPTH - 1) // DEPTH):
        byte = (chunk * (DEPTH * BITS // 8) + tl.arange(0, DEPTH * BITS // 8))[None, :]
        code = tl.load(codes + column * BYTES + byte, real & (byte < BYTES), other=0)
        if BITS == 4:
            code = tl.interleave(code & 15, code >> 4)
        group = (tl.arange(0, DEPTH // GROUP) + chunk * (DEPTH // GROUP))[None, :]
        scale = tl.load(scales + column * GROUPS + group, real & (group < GROUPS), other=0)
        levels = tl.reshape(code.to(tl.float32) - (1 << BITS - 1), [COLUMNS, DEPTH // GROUP, GROUP])
        weight = tl.reshape(levels * widen_scales(scale)[:, :, None], [COLUMNS, DEPTH])
        down = (chunk * DEPTH + tl.arange(0, DEPTH))[:, None]
        inputs = tl.load(x + row * x_stride + down, (row < rows) & (down < INPUTS), other=0)
        sums = tl.dot(weight.to(inputs.dtype), inputs, sums, input_precision="ieee")
    write_sums(sums, bias, column, real, out + row * out_stride + column, row < rows, ACCUMULATE)
