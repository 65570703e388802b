"""Cache the compiled CPU kernels in the state folder, so that only the first start compiles."""

import os
import pickletools
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock

from minivllm.kernels.cpu.matmul.fixed_point import gemv_fixed_point, multiply_fixed_point
from minivllm.kernels.cpu.matmul.tile import gemv, multiply_weights
from minivllm.kernels.cpu.runtime.program import work
from minivllm.kernels.cpu.simd.vector import LANES
from minivllm.utils.logs import log

KERNELS_VERSION = 11  # raise it with any change to the code of a kernel
LINKED: list[Any] = [multiply_weights, gemv, multiply_fixed_point, gemv_fixed_point]


@contextmanager
def caching_in(state_dir: Path) -> Iterator[Path]:
    """Numba keys its cache by CPU and by one source file; KERNELS_VERSION covers the others."""
    folder = state_dir / "kernels" / f"{KERNELS_VERSION}-numba{numba.__version__}-{LANES}"
    before = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = os.fspath(folder)
    try:
        yield folder
    finally:
        numba.config.CACHE_DIR = before  # the program that imports us may use Numba too


def remove_cut_short(folder: Path) -> None:
    """Numba does not sync its files, so a crash can cut one short. Loading it would fail."""
    for path in folder.rglob("*.nb[ci]"):
        try:
            with path.open("rb") as file:
                for _ in range(1 + (path.suffix == ".nbi")):  # an index follows Numba's version
                    deque(pickletools.genops(file), maxlen=0)  # parses, and runs nothing
        except ValueError:
            log.warning("a compiled kernel is cut short, and will be made again", file=str(path))
            path.unlink(missing_ok=True)
        except FileNotFoundError:  # another worker has removed it
            continue


def enable_compile_cache(state_dir: Path) -> AbstractContextManager[Any]:
    """Return a lock to compile under, so that of several workers only the first does the work."""
    if work.signatures:
        return nullcontext()
    with caching_in(state_dir) as folder:
        remove_cut_short(folder)
        if first := not any(folder.rglob("*.work-*.nbc")):
            log.info("compiling the CPU kernels; later starts reuse them")
        lock = FileLock(folder / "lock") if first else nullcontext()
        work.enable_caching()
        with lock:
            for each in LINKED:
                each.link()
    return lock
