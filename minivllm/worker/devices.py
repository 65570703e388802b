"""Choose the device and its backend."""

import torch

from minivllm.errors import SettingsError
from minivllm.kernels.interface import Backend, as_backend
from minivllm.kernels.reference.backend import ReferenceBackend
from minivllm.kernels.rounding import BITS
from minivllm.settings import EngineSettings
from minivllm.utils import host
from minivllm.worker.gpus import choose_gpu


def choose_backend(settings: EngineSettings, worker_id: int) -> Backend:
    """Each backend is imported only if it is chosen: Numba and Triton are slow, or absent."""
    interpreted = settings.device == "cuda" and settings.backend == "auto" and _interpreting()
    gpu = None if interpreted else choose_gpu(settings, worker_id)
    if settings.arithmetic == "int16" and (gpu or interpreted or settings.backend == "reference"):
        raise SettingsError("arithmetic = int16 needs device = cpu and backend = auto")

    if settings.backend == "reference":
        if settings.deterministic:
            raise SettingsError("the reference backend cannot be deterministic")
        return as_backend(ReferenceBackend(gpu or torch.device("cpu")))
    if gpu or interpreted:
        from minivllm.kernels.cuda.backend import CudaBackend
        from minivllm.kernels.cuda.gpu import Gpu, Interpreter

        return as_backend(CudaBackend(Gpu(gpu) if gpu else Interpreter(), settings.deterministic))
    from minivllm.kernels.cpu.backend import CpuBackend
    from minivllm.kernels.cpu.simd.vector import FEATURES

    if "+sse2" in FEATURES and "+f16c" not in FEATURES:  # LLVM would abort
        raise SettingsError(
            "this CPU lacks the F16C instructions. In a virtual machine, give it the host's CPU "
            "type; or set backend = reference to run slowly"
        )
    default = "int8" if settings.precision in BITS else "float32"
    arithmetic = settings.arithmetic.replace("auto", default)
    threads = settings.threads or host.usable_cores()
    return as_backend(CpuBackend(threads, arithmetic, settings.state_dir))


def _interpreting() -> bool:
    try:
        import triton
    except ImportError:
        return False
    return bool(triton.knobs.runtime.interpret)
