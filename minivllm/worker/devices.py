"""Choose the device and its backend, or say what keeps a GPU from use and how to mend that."""

import os
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch

from minivllm.errors import SettingsError
from minivllm.kernels.interface import Backend, as_backend
from minivllm.kernels.reference.backend import ReferenceBackend
from minivllm.settings import EngineSettings
from minivllm.utils import host
from minivllm.utils.logs import log

MIN_CAPABILITY = (8, 0)  # Ampere: the first with bf16, and the oldest that Triton supports
NVIDIA = "0x10de"  # its PCI vendor id
TO_CPU = "set device = cpu to use the CPU"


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

    # Without F16C, LLVM would abort; without FMA, it would call the C library for each product.
    lacking = [name for name in ("F16C", "FMA") if f"+{name.lower()}" not in FEATURES]
    if "+sse2" in FEATURES and lacking:
        raise SettingsError(
            f"this CPU lacks the {' and '.join(lacking)} instructions. In a virtual machine, give "
            "it the host's CPU type; or set backend = reference to run slowly"
        )
    threads = settings.threads or host.default_threads()
    return as_backend(CpuBackend(threads, settings.arithmetic, settings.state_dir))


def _interpreting() -> bool:
    try:
        import triton
    except ImportError:
        return False
    return bool(triton.knobs.runtime.interpret)


def choose_gpu(
    settings: EngineSettings, worker_id: int, root: Path = host.ROOT
) -> torch.device | None:
    """Return a GPU, or None for the CPU. `auto` fails rather than skip a GPU that has a driver."""
    if settings.device == "cpu":
        return None
    if problem := _torch_problem():
        if settings.device == "cuda" or host.has_gpu(root):
            raise SettingsError(f"cannot use a GPU: {problem}; or {TO_CPU}")
        if _has_nvidia_card(root) and not host.gpus_are_hidden():
            log.warning(
                "using the CPU: there is an NVIDIA GPU, but no driver for it. Install the driver; "
                "in a container, pass the GPU in (--gpus all)"
            )
        return None
    gpu = torch.device("cuda", worker_id % torch.cuda.device_count())
    if settings.backend == "auto" and (problem := _triton_problem(gpu)):
        raise SettingsError(
            f"cannot use {torch.cuda.get_device_name(gpu)}: {problem}; "
            f"or set backend = reference to use it slowly; or {TO_CPU}"
        )
    return gpu


def _has_nvidia_card(root: Path) -> bool:
    return any(
        (card / "vendor").read_text().startswith(NVIDIA)
        and (card / "class").read_text().startswith("0x03")
        for card in root.glob("sys/bus/pci/devices/*")
    )


def _torch_problem() -> str | None:
    version = torch.__version__
    cuda = torch.version.cuda
    if not (cuda or torch.version.hip):
        return f"torch {version} is a CPU-only build. Install one with CUDA"
    try:
        with warnings.catch_warnings(action="ignore"):  # the error says the same
            torch.cuda.init()
    except Exception as error:
        if "too old" in str(error) or "insufficient" in str(error):
            return (
                f"the NVIDIA driver is too old for torch {version}, which needs CUDA {cuda}. "
                "Update the driver, or install a torch built for the CUDA that nvidia-smi shows"
            )
        return f"torch says {_first_line(error)!r}. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None


def _triton_problem(gpu: torch.device) -> str | None:
    if torch.version.hip:
        return "the Triton kernels are for NVIDIA's GPUs. Use one of those"
    if (capability := torch.cuda.get_device_capability(gpu)) < MIN_CAPABILITY:
        return "its compute capability is {}.{}. Use an Ampere (8.0) or later".format(*capability)
    try:
        from minivllm.kernels.cuda.probe import probe

        probe(gpu)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed. Run `pip install triton`"
    except Exception as error:
        failure = f"a test kernel failed with {_first_line(error)!r}. Mend that"
        return _toolchain_problem() or failure
    return None


def _toolchain_problem() -> str | None:
    """Say what Triton lacks to build its launcher, a Python extension, when it first runs."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return (
            f"Triton needs a C compiler, and there is no {' or '.join(compilers)}. "
            "Install one (apt install gcc), or name it in CC"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h. Install Python's headers (apt install python3-dev)"
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
