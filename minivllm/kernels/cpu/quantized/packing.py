"""Repack quantized weights into the panels that `layout` describes. No value changes."""

import json
import math

import torch
from torch import Tensor

from minivllm.kernels.cpu.matmul.packing import as_panels, pack_vector
from minivllm.kernels.cpu.quantized.layout import QUADS, Layout
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import Arena
from minivllm.kernels.quantized import GROUP, Quantized
from minivllm.kernels.weight_file import Fields

MAX_BLOCK = 256  # a longer one is cut, and its scale repeated, so that few kernels serve all sizes


def pack_quantized(weight: Quantized, bias: Tensor | None, gated: bool, experts: int = 1) -> Fields:
    """Return the OP fields of this matrix, its sizes, its layout, and what its inputs need."""
    arena = Arena(0)
    layout = _layout(weight)
    blocks = weight.codes.shape[1] // layout.block
    codes = as_panels(weight.codes.view(torch.uint8), gated, experts)
    panels = arena.zeros((len(codes), blocks, layout.block_bytes), "u1")
    header, body = torch.from_numpy(panels).tensor_split([layout.header_bytes], dim=2)
    _write_header(header, weight, gated, experts)
    if layout.fp8:
        body.unflatten(2, (layout.block, 2, -1)).copy_(_by_block(codes, blocks))
    else:
        _write_codes(body.view(torch.int32).unflatten(2, (layout.groups, -1)), codes, layout.bits)
    fields: Fields = {"format": records.QUANTIZED, "layout": json.dumps(layout), "gated": gated}
    fields |= {"weight": panels, "panels": len(panels) // experts, "depth": blocks}
    if bias is not None:
        fields["bias"] = pack_vector(arena, as_panels(bias[:, None], gated, experts).flatten())
    if weight.gains is not None:
        fields["gains"] = pack_vector(arena, weight.gains)
    if weight.order is not None:
        fields["order"] = weight.order.numpy()
    return fields | {"inputs": weight.inputs, "outputs": len(weight) // experts // (1 + gated)}


def _layout(weight: Quantized) -> Layout:
    block = math.gcd(weight.block, MAX_BLOCK)
    groups = weight.codes.shape[1] // GROUP
    zero = weight.zero
    if weight.table:  # the kernels multiply unsigned values
        zero = -min(weight.table) if max(weight.table) - min(weight.table) <= 128 else 128
    sub_mins = 0 if weight.sub_mins is None else weight.sub_mins.shape[1]
    return Layout(
        bits=weight.bits,
        zero=zero,
        table=tuple(value + zero for value in weight.table),
        block=block,
        scale_type=str(weight.scales.dtype).removeprefix("torch."),
        sub_scales=0 if weight.sub_scales is None else weight.sub_scales.shape[1] // groups,
        mins=weight.mins is not None,
        sub_mins=block // GROUP if sub_mins == groups else min(sub_mins, 1),
        fp8=weight.codes.is_floating_point(),
    )


def _by_block(panels: Tensor, blocks: int) -> Tensor:
    """[panel, half, lane, column] as [panel, block, column within it, half, lane]."""
    return panels.unflatten(3, (blocks, -1)).permute(0, 3, 4, 1, 2)


def _write_header(header: Tensor, weight: Quantized, gated: bool, experts: int) -> None:
    blocks = header.shape[1]
    at = 0
    for factor in (weight.scales, weight.mins, weight.sub_mins, weight.sub_scales):
        if factor is not None:
            factor = factor.repeat_interleave(max(1, blocks // factor.shape[1]), dim=1)
            part = _by_block(as_panels(factor, gated, experts), blocks).flatten(2).contiguous()
            part = part.view(torch.uint8)
            header[:, :, at : at + part.shape[2]] = part
            at += part.shape[2]


def _write_codes(body: Tensor, codes: Tensor, bits: int) -> None:
    """`body` is [panel, block, group, words], and `codes` is [panel, half, lane, depth]."""
    shape = (*body.shape[1:3], QUADS)
    words = codes.view(torch.int32).unflatten(3, shape).permute(0, 3, 4, 5, 1, 2)
    vectors = body.unflatten(3, (-1, words.shape[-1]))
    if bits == 8:
        vectors.unflatten(3, (QUADS, 2)).copy_(words)
        return
    high_bits = bits - 4
    low = words & 0x0F0F0F0F if high_bits else words
    vectors[..., -QUADS:, :] = low[..., 0, :] | low[..., 1, :] << 4
    for index in range(2 * QUADS if high_bits else 0):
        vector, place = divmod(index * high_bits, 8)
        high = words[..., index // 2, index % 2, :] >> 4 & 0x03030303
        vectors[..., vector, :] |= high << place
