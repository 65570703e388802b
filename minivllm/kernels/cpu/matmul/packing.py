"""Repack weights at load time into the panels that the microkernels read, as llama.cpp does.

A weight keeps its dtype, unless the arithmetic is fixed-point. Panels are padded with zeros.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.cpu.matmul.fixed_point import round_weights
from minivllm.kernels.cpu.matmul.tile import PANEL
from minivllm.kernels.cpu.simd import records
from minivllm.kernels.cpu.simd.memory import Arena
from minivllm.kernels.cpu.simd.vector import LANES
from minivllm.kernels.weight_file import Fields

FORMATS = {torch.float32: records.F32, torch.bfloat16: records.BF16, torch.float16: records.F16}


def pack_matrix(
    weight: Tensor, bias: Tensor | None, gated: bool, fixed_point: bool, experts: int = 1
) -> Fields:
    """Return the OP fields that describe this matrix, and its "inputs" and "outputs"."""
    arena = Arena(0)
    outputs, inputs = weight.shape
    kind = records.INT16 if fixed_point else FORMATS[weight.dtype]
    fields: Fields = {"format": kind, "gated": gated}
    scales = None
    if fixed_point:
        rounded, scales = round_weights(weight)
        weight = rounded.view(torch.int32)  # a pair is one element of a panel
    for name, vector in (("bias", bias), ("scales", scales)):
        if vector is not None:
            fields[name] = pack_vector(arena, as_panels(vector[:, None], gated, experts).flatten())

    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    source = as_panels(weight, gated, experts).permute(order)
    panels = arena.zeros((len(source), weight.shape[1], PANEL), f"i{weight.itemsize}")
    torch.from_numpy(panels).view(weight.dtype).view(source.shape).copy_(source)
    fields |= {"weight": panels, "panels": len(panels) // experts, "depth": weight.shape[1]}
    return fields | {"inputs": inputs, "outputs": outputs // experts // (1 + gated)}


def pack_vector(arena: Arena, vector: Tensor, padding: float = 0) -> NDArray[np.float32]:
    """Copy to float32, padded so that a SIMD load may start at any element."""
    packed = arena.zeros((len(vector) + -len(vector) % PANEL + LANES,))
    packed[: len(vector)] = vector.float().numpy()
    packed[len(vector) :] = padding
    return packed


def as_panels(weight: Tensor, gated: bool, experts: int) -> Tensor:
    """Reshape to [panel, half, lane, depth]. A gated panel has gates first, then their values."""
    depth = weight.shape[1]
    parts = weight.unflatten(0, (experts * (1 + gated), -1))
    if missing := -parts.shape[1] % (LANES if gated else PANEL):
        parts = torch.nn.functional.pad(parts, (0, 0, 0, missing))
    if gated:
        parts = parts.reshape(experts, 2, -1, LANES, depth).transpose(1, 2)
    return parts.reshape(-1, 2, LANES, depth)
