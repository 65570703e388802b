"""What this process may use: cores, memory, ports, and its Python with the optional packages."""

import contextlib
import ctypes
import errno
import gc
import importlib.util
import math
import os
import resource
import shlex
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from minivllm.errors import SettingsError

ROOT = Path("/")
BACKLOG = 4096  # connections that wait to be accepted
MAX_THREADS = 64  # of a worker, by default
MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # past `high` it crawls
SWITCH_INTERVAL = 0.0001  # seconds that a thread keeps the GIL while another wants it
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
EXTRAS = {
    "grpc": ("grpc", "grpc_health", "grpc_reflection", "grpc_tools"),
    "otel": ("opentelemetry", "opentelemetry.sdk"),  # a parent first, or the search raises
    "plot": ("matplotlib",),
    "ray": ("ray",),
}


def usable_cores(root: Path = ROOT) -> int:
    """Count physical cores, since hyper-threads share the arithmetic units that kernels fill."""
    cores = _cores(root)
    limits = [len(cores), psutil.cpu_count(logical=False) or len(cores)]
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            limits.append(math.floor(quota[0] / quota[1]))
    return max(1, min(limits))


def default_threads(workers: int = 1, root: Path = ROOT) -> int:
    """Return a worker's share of the cores. Threads on two sockets would wait for remote memory."""
    one_socket = max(Counter(package for package, _ in _cores(root)).values())
    return max(1, min(usable_cores(root) // workers, one_socket, MAX_THREADS))


def available_memory(root: Path = ROOT) -> int:
    limits = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        for limit in _memory_limits(group):
            # The kernel gives up the pages of files on demand, unless they are on a tmpfs.
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            taken = ("anon", "shmem") if "anon" in stats else ("total_rss", "total_shmem")
            limits.append(limit - sum(int(stats.get(name, 0)) for name in taken))
    return max(0, int(min(limits)))


def total_memory(root: Path = ROOT) -> int:
    limits = [psutil.virtual_memory().total]
    for group in _cgroups(root, "memory"):
        limits += _memory_limits(group)
    return int(min(limits))


def has_gpu(root: Path = ROOT) -> bool:
    """Whether NVIDIA's driver is there and not hidden, which is known without importing torch."""
    drivers = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*")
    return not gpus_are_hidden() and any(any(root.glob(pattern)) for pattern in drivers)


def gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def gpu_memory() -> int | None:
    """Return the memory of the largest GPU, if nvidia-smi gives that of each."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        megabytes = subprocess.run(query, capture_output=True, check=True, timeout=10).stdout
        return max(map(int, megabytes.split())) << 20
    return None


def collect_less_often() -> None:
    """Run the GC rarely: steps and imports make thousands of objects, and almost no cycles."""
    gc.set_threshold(50_000)


def keep_pauses_short() -> None:
    """For an event loop: get the GIL back from threads soon, and give the GC little at a time."""
    sys.setswitchinterval(SWITCH_INTERVAL)
    gc.freeze()
    gc.set_threshold(10_000, 2, 200)


def return_large_blocks() -> None:
    """Have glibc map large blocks apart, so that uploads leave no holes in the heap."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 16 << 20)


def trim_heap() -> None:
    """Give the system what loading and compiling have freed. Only glibc has this call."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def never_preempt() -> None:
    """Keep a fair share of the cores, but wait for a turn instead of interrupting the worker."""
    with contextlib.suppress(OSError, AttributeError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def allow_many_files() -> None:
    """Raise the limit on open files: each connection is one, and the usual limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def python_command(module: str) -> list[str]:
    """Return the command to run a module. The working folder is on its path only in a checkout."""
    in_checkout = Path(__file__).resolve().parents[2] == Path.cwd()
    return [sys.executable, *([] if in_checkout else ["-P"]), "-m", module]


def require_extra(extra: str, setting: str) -> None:
    if not all(map(importlib.util.find_spec, EXTRAS[extra])):
        # Only this environment's pip has minivllm already; another would look for it on an index.
        command = f"{shlex.quote(sys.executable)} -m pip install 'minivllm[{extra}]'"
        raise SettingsError(f"{setting} needs more packages: {command}")


def listen(host: str, port: int, setting: str = "port") -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SettingsError(
                f"port {port} on {host} is already in use; stop what has it, "
                f"or choose another with --{setting.replace('_', '-')} "
                f"or MINIVLLM_{setting.upper()}"
            ) from None
        cause = getattr(error, "strerror", error)
        raise SettingsError(f"cannot listen on host {host!r}, port {port}: {cause}") from None


def url(host: str, port: int, tls: bool = False) -> str:
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _cores(root: Path) -> set[tuple[str, str]]:
    """Return the socket and the sibling CPUs of each core in the affinity mask."""
    every = range(os.cpu_count() or 1)
    found = set()
    for cpu in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else every:
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        siblings = _read(topology / "thread_siblings_list") or str(cpu)
        found.add((_read(topology / "physical_package_id"), siblings))
    return found


def _memory_limits(group: Path) -> list[int]:
    return [limit for name in MEMORY_LIMITS for limit in _numbers(group / name)]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's group and its ancestors, under cgroup v2 or v1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for part in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / part


def _numbers(path: Path) -> list[int]:
    """Read a file's numbers, leaving out "max" and -1, which stand for no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
