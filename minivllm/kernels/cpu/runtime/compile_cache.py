"""Cache the compiled CPU kernels in the state folder, so that only the first start compiles."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock

from minivllm.kernels.cpu.matmul.fixed_point import multiply_fixed_point
from minivllm.kernels.cpu.matmul.quantized import multiply_quantized
from minivllm.kernels.cpu.matmul.tile import gemv, multiply, multiply_weights
from minivllm.kernels.cpu.runtime.program import work
from minivllm.kernels.cpu.simd.vector import LANES
from minivllm.utils.logs import log

KERNELS_VERSION = 1  # raise it with any change to the code of a kernel
LINKED: list[Any] = [multiply, multiply_weights, gemv, multiply_fixed_point, multiply_quantized]


def enable_compile_cache(state_dir: Path) -> AbstractContextManager[Any]:
    """Return a lock to compile under, so that of several workers only the first does the work.

    Numba keys its cache by CPU and by one source file; KERNELS_VERSION covers the other files.
    """
    if work.signatures:
        return nullcontext()
    folder = state_dir / "kernels" / f"{KERNELS_VERSION}-numba{numba.__version__}-{LANES}"
    if first := not any(folder.rglob("*.work-*.nbc")):
        log.info("compiling the CPU kernels; later starts reuse them")
    before = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = os.fspath(folder)
    lock = FileLock(folder / "lock") if first else nullcontext()
    try:
        work.enable_caching()
        with lock:
            for each in LINKED:
                each.link()
    finally:
        numba.config.CACHE_DIR = before  # the program that imports us may use Numba too
    return lock
