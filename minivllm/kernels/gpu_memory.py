"""A GPU's memory, as the statistics show it."""

import torch


def gpu_memory(place: torch.device) -> dict[str, int] | None:
    """`used_bytes` counts every process on the GPU; `tensor_bytes` is what torch holds for us."""
    if place.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(place)
    ours = torch.cuda.memory_reserved(place)
    return {
        "gpu": place.index,
        "used_bytes": total - free,
        "tensor_bytes": ours,
        "total_bytes": total,
    }
