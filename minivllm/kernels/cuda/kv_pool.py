"""The KV pool on a GPU. A *page* is one block's keys, or its values, for one head of one layer."""

import torch
from torch import Tensor

from minivllm.kernels.batch import BLOCK_SIZE
from minivllm.kernels.cache_spec import AttentionSpec, CacheGroup
from minivllm.kernels.interface import FLOATS
from minivllm.kernels.torch_pool import TorchKVPool

DTYPES = FLOATS | {"int8": torch.int8}
MAX_CODE = 127


def page_size(spec: AttentionSpec) -> int:
    """In elements. A page of int8 ends with a float32 scale for each token."""
    return BLOCK_SIZE * (spec.head_size + 4 * (spec.dtype == "int8"))


class CudaKVPool(TorchKVPool):
    """Each of `layers` is [block, KV head, page_size]."""

    @staticmethod
    def of_attention(
        group: CacheGroup, blocks: int, max_length: int, place: torch.device
    ) -> "CudaKVPool":
        spec = group.attention[0]
        size = (len(group.attention), 2, blocks, spec.kv_heads, page_size(spec))
        whole = torch.empty(size, dtype=DTYPES[spec.dtype], device=place)
        return CudaKVPool(group, whole, max_length)

    def read(self, place: int, blocks: Tensor, slots: Tensor) -> list[Tensor]:
        return [
            vectors[blocks, :, slots].float() * (1 if scales is None else scales[blocks, :, slots])
            for vectors, scales in map(self._parts, self.layers[place])
        ]

    def write(self, place: int, blocks: Tensor, slots: Tensor, *new: Tensor) -> None:
        for (vectors, scales), x in zip(map(self._parts, self.layers[place]), new, strict=True):
            if scales is not None:
                scales[blocks, :, slots] = scale = x.abs().amax(2, keepdim=True) / MAX_CODE
                x = (x / scale.clamp(min=1e-30) + 0.5).floor()
            vectors[blocks, :, slots] = x.to(vectors.dtype)

    def _parts(self, pages: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return views of the vectors and the scales, each [block, KV head, slot, ...]."""
        vectors, scales = pages.tensor_split([BLOCK_SIZE * self.group.attention[0].head_size], 2)
        floats = scales.view(torch.float32)[..., None] if scales.numel() else None
        return vectors.unflatten(2, (BLOCK_SIZE, -1)), floats


def pointers(pages: Tensor) -> tuple[Tensor, Tensor | None]:
    """For a kernel: the pages, and the same memory as floats if it has scales."""
    return pages, pages.view(torch.float32) if pages.dtype == torch.int8 else None
