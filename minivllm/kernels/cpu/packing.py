"""Weights in the layout that the kernels read. They keep their width, and are padded with zeros."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.cpu import ops
from minivllm.kernels.cpu.fixed_point import round_weights
from minivllm.kernels.cpu.memory import Arena
from minivllm.kernels.cpu.tile import PANEL
from minivllm.kernels.cpu.vector import LANES

FORMATS = {
    torch.float32: ops.F32,
    torch.bfloat16: ops.BF16,
    torch.float16: ops.F16,
}


# Of the operations that read the weights. A matrix also has its "inputs" and "outputs".
Fields = dict[str, Any]


def pack_matrix(
    arena: Arena, weight: Tensor, bias: Tensor | None, gated: bool, fixed_point: bool
) -> Fields:
    outputs, inputs = weight.shape
    fields: Fields = {"format": ops.INT16 if fixed_point else FORMATS[weight.dtype], "gated": gated}
    scales = None
    if fixed_point:
        rounded, scales = round_weights(weight)
        weight = rounded.view(torch.int32)  # a pair is one element of a panel
    for name, vector in (("bias", bias), ("scales", scales)):
        if vector is not None:
            fields[name] = pack_vector(arena, _in_halves(vector[:, None], gated).flatten())

    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    source = _in_halves(weight, gated).permute(order)
    panels = arena.zeros((len(source), weight.shape[1], PANEL), f"i{weight.itemsize}")
    torch.from_numpy(panels).view(weight.dtype).view(source.shape).copy_(source)
    fields |= {"weight": panels, "panels": len(panels), "depth": weight.shape[1]}
    return fields | {"inputs": inputs, "outputs": outputs // 2 if gated else outputs}


def pack_vector(arena: Arena, vector: Tensor, padding: float = 0) -> NDArray[np.float32]:
    packed = arena.zeros((len(vector) + -len(vector) % PANEL,))
    packed[: len(vector)], packed[len(vector) :] = vector.float().numpy(), padding
    return packed


def _in_halves(weight: Tensor, gated: bool) -> Tensor:
    """As [panel, half, lane, depth]. A gated panel has gates first, then their values."""
    depth = weight.shape[1]
    if gated:
        return torch.stack(
            [_pad(part, LANES).view(-1, LANES, depth) for part in weight.chunk(2)], 1
        )
    return _pad(weight, PANEL).view(-1, 2, LANES, depth)


def _pad(weight: Tensor, multiple: int) -> Tensor:
    missing = -len(weight) % multiple
    return torch.nn.functional.pad(weight, (0, 0, 0, missing)) if missing else weight
