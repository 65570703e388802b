"""The LoRA adapters of one linear layer on the CPU, in a table that may change between steps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.cpu.matmul import lora
from minivllm.kernels.cpu.simd.vector import LANES
from minivllm.kernels.ops import MAX_ADAPTERS, LowRank


class AdapterTable:
    def __init__(self, first: Sequence[LowRank]) -> None:
        self.dtype = str(first[0].down.dtype).removeprefix("torch.")
        self.entries = np.zeros((1 + MAX_ADAPTERS, len(first), lora.WORDS), np.int64)
        self.entries[:, :, lora.OUTPUTS] = [len(update.up) for update in first]
        self._packed: dict[int, Tensor] = {}  # by slot; the entries hold only addresses

    def set(self, slot: int, updates: Sequence[LowRank]) -> None:
        matrices = [_as_strips(matrix) for update in updates for matrix in update]
        self._packed[slot] = packed = torch.cat(matrices)
        offsets = np.cumsum([0, *(matrix.nbytes for matrix in matrices[:-1])])
        self.entries[slot][:, [lora.DOWN, lora.UP]] = packed.data_ptr() + offsets.reshape(-1, 2)
        self.entries[slot][:, lora.RANK] = [len(update.down) for update in updates]


def _as_strips(matrix: Tensor) -> Tensor:
    outputs, depth = matrix.shape
    strips = -(-outputs // LANES)
    padded = matrix.new_zeros(strips * LANES, depth)
    padded[:outputs] = matrix
    return padded.view(strips, LANES, depth).transpose(1, 2).flatten()
