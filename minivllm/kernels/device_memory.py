"""Measure and free the memory of a torch device. Any thread may measure."""

import gc

import torch

from minivllm.utils import host

TORCH_OPS_RESERVE = 1 << 30  # on a GPU, kept from the KV pool for ops that make float32 copies


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host.available_memory()


def release(device: torch.device) -> None:
    """Give back the memory that no tensor uses."""
    gc.collect()
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # the first part of a step that failed may still be running
            torch.cuda.empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    """cuBLAS, Triton and graphs each say so in a RuntimeError of their own."""
    return "out of memory" in str(error) or "ALLOC_FAILED" in str(error)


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
