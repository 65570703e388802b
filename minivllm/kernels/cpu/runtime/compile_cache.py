"""Keep the compiled kernels on disk."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock

from minivllm.kernels.cpu.matmul.lone_row import multiply_lone
from minivllm.kernels.cpu.matmul.pair_tile import multiply_pairs
from minivllm.kernels.cpu.matmul.quantized_tile import multiply_quantized
from minivllm.kernels.cpu.matmul.tile import multiply, multiply_weights
from minivllm.kernels.cpu.runtime.program import work
from minivllm.kernels.cpu.simd.vector import LANES
from minivllm.utils.logs import log

KERNELS_VERSION = 1  # raise it with any change to the code of a kernel
APART: list[Any] = [multiply, multiply_weights, multiply_lone, multiply_pairs, multiply_quantized]


def enable_compile_cache(state_dir: Path) -> AbstractContextManager[Any]:
    """Numba keys its cache by CPU and by one source file; the folder's name covers the others.

    Returns a lock to compile under, so that of several workers only the first does the work.
    """
    if work.signatures:
        return nullcontext()
    folder = state_dir / "kernels" / f"{KERNELS_VERSION}-numba{numba.__version__}-{LANES}"
    if first := not any(folder.rglob("*.work-*.nbc")):
        log.info("compiling the CPU kernels; later starts reuse them")
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, os.fspath(folder)
    lock = FileLock(folder / "lock") if first else nullcontext()
    try:
        work.enable_caching()
        with lock:
            for each in APART:
                each.link()
    finally:
        numba.config.CACHE_DIR = before  # the program that imports us may use Numba too
    return lock
