"""Measure and free the memory of a torch device. Any thread may measure."""

import gc

import torch

from minivllm.utils import host


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.available_memory()


def release(device: torch.device) -> None:
    """Give back the memory that no tensor uses."""
    gc.collect()
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # the first part of a step that failed may still be running
            torch.cuda.empty_cache()


def gpu_memory(device: torch.device) -> dict[str, int] | None:
    """`used_bytes` counts every process on the GPU; `tensor_bytes` is what torch holds for us."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return {
        "gpu": device.index,
        "used_bytes": total - free,
        "tensor_bytes": torch.cuda.memory_reserved(device),
        "total_bytes": total,
    }
