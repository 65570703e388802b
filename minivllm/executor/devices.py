"""Choose the backend."""

import torch

from minivllm import host
from minivllm.errors import SettingsError
from minivllm.kernels.interface import Kernels
from minivllm.kernels.reference.backend import ReferenceKernels
from minivllm.settings import EngineSettings


def choose_device(settings: EngineSettings) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if settings.device == "cuda":
        cause = "finds no GPU" if torch.version.cuda else "is a CPU-only build"
        raise SettingsError(f"device is cuda, but torch {torch.__version__} {cause}")
    return torch.device("cpu")


def choose_kernels(settings: EngineSettings, device: torch.device) -> Kernels:
    threads = settings.threads or host.usable_cores()
    if settings.backend == "reference" or device.type != "cpu":
        if settings.arithmetic == "int16":
            raise SettingsError("arithmetic = int16 needs the CPU and backend = auto")
        torch.set_num_threads(threads)
        return ReferenceKernels(device)
    from minivllm.kernels.cpu.backend import CpuKernels  # importing Numba takes a while

    return CpuKernels(threads, settings.arithmetic, settings.state_dir)
