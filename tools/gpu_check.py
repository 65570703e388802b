#!/usr/bin/env python3
"""Check and benchmark the CUDA path in under 8 minutes, with no network, and write JSON.

It goes on after a part that fails, and then exits with 1. A missed speed target is not a failure.
"""

import argparse
import importlib.metadata
import importlib.util
import math
import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # minivllm need not be installed

from tools.gpu.parts import Part, Report
from tools.gpu.shapes import SHAPES

SECONDS = 465  # for all parts together, on a GPU
DTYPES = ("float32", "float16", "bfloat16")
REAL_SHAPES = [name for name in SHAPES if name != "tiny"]
# What the CUDA path and its tests import, besides what torch and transformers bring.
NEEDED = "filelock honcho httptools httpx2 hypothesis llguidance msgpack msgspec psutil pydantic"
NEEDED += " gguf pytest starlette structlog tenacity torch transformers triton uvicorn uvloop zmq"


def tests(file: str, only: str = "", limit: float = 400) -> Part:
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-k", only]
    path, alongside_others = f"tests/cuda/{file}", {"OMP_NUM_THREADS": "1"}
    return Part(f"{path} {only}".strip(), ["pytest", *options, path], limit, alongside_others)


def on_shape(program: str, shape: str, folder: str, limit: float) -> Part:
    return Part(f"{program} {shape}", [f"tools.gpu.{program}", shape, f"{folder}/{shape}"], limit)


def without_gpu(report: Report, folder: str) -> None:
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    compiling = [
        Part(
            f"compile sm_{sm} {dtype}",
            ["tools.gpu.compile", sm, dtype],
            200,
            {"TRITON_INTERPRET": "0"},
        )
        for sm in ("80", "90")
        for dtype in DTYPES
    ]
    checks = [tests("", "not test_kernels", 900), on_shape("model", "tiny", folder, 200)]
    report.run([*checks, tests("test_kernels.py", limit=900), *compiling], os.cpu_count() or 1)
    report.run([on_shape(program, "tiny", folder, 200) for program in ("speed", "peer")], 2)


def with_gpu(report: Report, folder: str, shapes: list[str]) -> None:
    os.environ["TRITON_INTERPRET"] = "0"
    kinds = ("float32", "float16 and not bfloat16", "bfloat16", "not float")
    checks = [
        tests(file, only, 150) for file in ("test_kernels.py", "test_model.py") for only in kinds
    ]
    checks += [
        tests(f"test_{name}.py", limit=150) for name in ("attention", "experts", "recurrent")
    ]
    models = [on_shape("model", shape, folder, 150) for shape in shapes]
    report.run([*models, *checks, tests("test_out_of_memory.py", limit=150)], os.cpu_count() or 1)
    timed = [on_shape("speed", shape, folder, 120) for shape in shapes]
    timed += [on_shape("peer", shape, folder, 130) for shape in shapes if shape != "gpt2"]
    report.run(timed, at_once=1)
    report.content["h100_targets"] = found = targets(report.parts)
    report.save()
    for name, target in found.items():
        print(f"{'met' if target['met'] else 'MISSED'} {name}: {target['measured']:.3f}")


def targets(parts: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Those for which there are figures."""
    figures = {name: part.get("figures", {}) for name, part in parts.items()}
    found: dict[str, dict[str, Any]] = {}

    def note(name: str, measured: float, met: bool) -> None:
        found[name] = {"measured": measured, "met": met}

    if solo := figures.get("speed llama-3-8b", {}).get("solo_tokens_per_s"):
        note("llama-3-8b: 150 tokens/s for one stream", solo, solo >= 150)
    if memory := figures.get("speed gpt2", {}).get("memory_bytes"):
        note("gpt2: under 2 GB", memory / 1e9, memory < 2e9)
    for shape in ("llama-3-8b", "qwen3-0.6b"):
        ours, peer = (figures.get(f"{side} {shape}", {}) for side in ("speed", "peer"))
        if ours and peer:
            ratio = ours["crowd_tokens_per_s"] / peer["crowd_tokens_per_s"]
            note(f"{shape}: 1.5 times transformers in a crowd", ratio, ratio >= 1.5)
        if (busy := ours.get("busy_by_nvidia_smi")) is not None:
            note(f"{shape}: the device busy over 0.9 of the time", busy, busy > 0.9)
    return found


def gpu_name() -> str:
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU; --no-gpu does the checks that need none")
    return torch.cuda.get_device_name(0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-gpu", action="store_true", help="interpret and compile the kernels")
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), help="the report")
    parser.add_argument("--shapes", nargs="+", choices=REAL_SHAPES, help="only these, on a GPU")
    options = parser.parse_args()
    if options.no_gpu and options.shapes:
        parser.error("--shapes needs a GPU")
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(f"these modules are missing: {', '.join(missing)}; see docs/gpu.md")

    about = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")}
    about |= {"python": platform.python_version(), "gpu": "" if options.no_gpu else gpu_name()}
    report = Report(options.json, math.inf if options.no_gpu else SECONDS, about)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_HUB_OFFLINE": "1", "MINIVLLM_STATE_DIR": f"{folder}/state"}
        if options.no_gpu:
            without_gpu(report, folder)
        else:
            with_gpu(report, folder, options.shapes or REAL_SHAPES)
    failed = [name for name, part in report.parts.items() if not part["ok"]]
    print(f"failed: {', '.join(failed)}" if failed else "every part passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
