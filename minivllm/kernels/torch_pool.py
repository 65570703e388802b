"""The KV pool of the backends that allocate through torch: one tensor, held from the start."""

from collections.abc import Sequence

from torch import Tensor

from minivllm.kernels.cache_spec import AttentionSpec, rope_tables


class TorchKVPool:
    def __init__(self, specs: Sequence[AttentionSpec], whole: Tensor, max_length: int) -> None:
        """`whole` is [layer, key or value, block, ...], with the rest as the kernels want it."""
        self.specs = specs
        self.layers = [layer.unbind() for layer in whole]  # each layer's keys, and its values
        self.ropes = {k: v.to(whole.device) for k, v in rope_tables(specs, max_length).items()}
        self._whole = whole

    def block(self, block: int) -> Tensor:
        return self._whole[:, :, block]

    def give_back(self, blocks: list[int]) -> None:
        """No part of a tensor can be given back."""

    def prefault(self, blocks_used: int) -> bool:
        return False
