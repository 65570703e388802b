"""`minivllm doctor`: describe the machine, and try all that a server's start needs."""

import contextlib
import importlib.metadata
import itertools
import json
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minivllm import __version__
from minivllm.cli.serve import check_startable
from minivllm.errors import MinivllmError
from minivllm.settings import EngineSettings, Settings, configure_process
from minivllm.utils import host
from minivllm.utils.logs import printable
from minivllm.utils.nvidia import driver_version
from minivllm.utils.terminal import size_text

VERSION = 1  # of the JSON
LIBRARIES = ("torch", "triton", "numba", "transformers")
INSTRUCTIONS = ("avx2", "fma", "f16c", "avx512f", "avx_vnni", "avx512_vnni", "asimd", "asimddp")

Facts = Iterator[tuple[str, Any]]


def run(options: dict[str, Any]) -> int:
    """Each fact is printed as it is found, so that a crash in loading leaves those before it."""
    as_json = options.pop("json")
    report: dict[str, Any] = {"version": VERSION}
    problems: list[str] = []
    for name, value in itertools.chain(_machine(), _start(options, problems)):
        report[name] = _show(name, value, as_json)
    if as_json:
        print(json.dumps(report | {"problems": problems}, indent=1))
    else:
        print("\n".join(f"problem: {printable(p)}" for p in problems) or "the server can start")
    return int(bool(problems))


def _show(name: str, value: Any, quiet: bool) -> Any:
    if not quiet:
        text = size_text(value) if name.endswith("_bytes") else value
        text = ", ".join(text) if isinstance(text, list) else text
        label = name.removesuffix("_bytes").replace("_", " ")
        print(f"{label:18}{printable(str(text or 'none'))}", flush=True)
    return value


def _machine() -> Facts:
    yield "minivllm", __version__
    yield "python", platform.python_version()
    yield "system", platform.platform()
    cpu = dict(re.findall(r"(?m)^(\w.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    yield "cpu", cpu.get("model name", platform.machine())
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    yield "instructions", [name for name in INSTRUCTIONS if name in flags]
    yield "usable_cores", host.usable_cores()
    yield "memory_limit_bytes", host.total_memory()
    yield "memory_free_bytes", host.available_memory()
    for name in LIBRARIES:
        yield (
            name,
            next((each.version for each in importlib.metadata.distributions(name=name)), None),
        )
    yield "nvidia_driver", driver_version()


def _start(options: dict[str, Any], problems: list[str]) -> Facts:
    settings = None
    with _noting(problems):
        yield "gpus", _gpus()
    with _noting(problems):
        settings = configure_process(Settings, options)
    if settings is None:
        return
    yield "settings_given", sorted(settings.model_fields_set)  # not their values: some are keys
    with _noting(problems):
        check_startable(settings)
    with _noting(problems):
        yield from _model(settings)


@contextlib.contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except MinivllmError as error:
        problems.append(str(error))
    except Exception as error:
        problems.append(f"{type(error).__name__}: {error}. Please report it, with --json")


def _gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    each = map(torch.cuda.get_device_properties, range(count))
    return [f"{p.name} (sm_{p.major}{p.minor}, {size_text(p.total_memory)})" for p in each]


def _model(settings: Settings) -> Facts:
    """Load the model here, as a worker would. On a GPU that includes the self-check."""
    from minivllm.local_ring import LocalRing

    own = {name: getattr(settings, name) for name in EngineSettings.model_fields}
    worker = LocalRing(EngineSettings.model_construct(**own)).worker
    model, failed = worker.loaded.main, worker.loaded.failed_checks
    yield "model", worker.manifest.name
    yield "backend", worker.backend.describe()
    yield "backend_reason", _why_this_backend(settings, worker.backend.pool_on_host)
    yield "precision", model.precision
    yield "arithmetic", model.numerics
    yield "arithmetic_reason", _why_this_arithmetic(settings, model.numerics)
    yield "kv_dtype", model.kv_dtype
    yield "max_model_len", worker.ready.max_model_len
    if failed is None:
        yield (
            "self_check",
            "not run: " + ("only a GPU has one" if settings.self_check else "it is off"),
        )
    else:
        yield "self_check", [f"{name} replaced ({why})" for name, why in failed.items()] or "passed"


def _why_this_backend(settings: Settings, on_cpu: bool) -> str:
    if chosen := [name for name in ("device", "backend") if getattr(settings, name) != "auto"]:
        return ", ".join(f"{name} = {getattr(settings, name)} is set" for name in chosen)
    return "no NVIDIA GPU with a driver is visible" if on_cpu else "an NVIDIA GPU is there"


def _why_this_arithmetic(settings: Settings, numerics: str) -> str:
    if not numerics.startswith("cpu"):
        return "sums are float32 on this backend"
    if settings.arithmetic != "auto":
        return f"arithmetic = {settings.arithmetic} is set"
    if "int8 arithmetic" in numerics:
        return "quantized weights multiply 8-bit activations"
    if "int16 arithmetic" in numerics:
        return "on this CPU it is faster than float32 for 16-bit weights"
    return "the weights are float32, or int16 is no faster on this CPU"
