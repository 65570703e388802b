"""The KV pool of the backends that allocate through torch: one tensor, held from the start."""

import torch
from torch import Tensor

from minivllm.kernels.cache_spec import CacheGroup


class TorchKVPool:
    def __init__(self, group: CacheGroup, whole: Tensor, max_length: int) -> None:
        """For attention, `whole` is [layer, key or value, block, ...], as the kernels want it."""
        self.group = group
        self.ropes = {k: v.to(whole.device) for k, v in group.rope_tables(max_length).items()}
        if group.states:
            self.states = whole.split([spec.floats for spec in group.states], dim=1)
        else:
            self.layers = [layer.unbind() for layer in whole]  # each layer's keys, and its values
        self._whole = whole

    @staticmethod
    def of_states(group: CacheGroup, blocks: int, place: torch.device) -> "TorchKVPool":
        floats = sum(spec.floats for spec in group.states)
        return TorchKVPool(group, torch.empty(blocks, floats, device=place), 0)

    def block(self, block: int) -> Tensor:
        return self._whole[block] if self.group.states else self._whole[:, :, block]

    def read(self, place: int, blocks: Tensor, slots: Tensor) -> list[Tensor]:
        """Return some tokens' keys and values in one layer: float32, [token, KV head, size]."""
        return [part[blocks, slots] for part in self.layers[place]]

    def write(self, place: int, blocks: Tensor, slots: Tensor, *new: Tensor) -> None:
        for part, x in zip(self.layers[place], new, strict=True):
            part[blocks, slots] = x

    def give_back(self, blocks: list[int]) -> None:
        """No part of a tensor can be given back."""

    def prefault(self, blocks_used: int) -> bool:
        return False
