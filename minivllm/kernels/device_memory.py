"""The memory of a torch device, for the backends that allocate through torch."""

import gc

import torch

from minivllm.utils import host


def free_bytes(place: torch.device) -> int:
    return torch.cuda.mem_get_info(place)[0] if place.type == "cuda" else host.available_memory()


def release(place: torch.device) -> None:
    """Give back the memory that no tensor uses."""
    gc.collect()
    if place.type == "cuda":
        with torch.cuda.device(place):
            torch.cuda.synchronize()  # the first part of a step that failed may still be running
            torch.cuda.empty_cache()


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
