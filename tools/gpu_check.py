#!/usr/bin/env python3
"""Check and benchmark the CUDA path in under 10 minutes, with no network, and write JSON.

It goes on after a part that fails, and then exits with 1. A missed speed target is not a failure.
"""

import argparse
import importlib.metadata
import importlib.util
import itertools
import math
import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # minivllm need not be installed

from tools.gpu.parts import ROOT, Part, Report
from tools.gpu.shapes import SHAPES

SECONDS = 570  # for all parts together, on a GPU
CHECKS_SECONDS = 250  # of those, the most that one check may take, so that the timings get theirs
TARGETS = ("80", "86", "89", "90", "100", "120")
DTYPES = ("float32", "float16", "bfloat16")
# For `make test-cuda`: each dtype once, on a target with little shared memory and one with WGMMA.
QUICK_TARGETS = [("86", "hot"), ("86", "float32"), ("90", "float16")]
LONG_FILES = ("test_model.py", "test_kernels.py", "test_attention.py")  # run in parts, by dtype
REAL_SHAPES = [name for name in SHAPES if name != "tiny"]
# What the CUDA path and its tests import, besides what torch and transformers bring.
NEEDED = "filelock honcho httptools httpx2 hypothesis llguidance msgpack msgspec psutil pydantic"
NEEDED += (
    " gguf PIL pytest starlette structlog tenacity torch transformers triton uvicorn uvloop zmq"
)


def tests(file: str, only: str = "", limit: float = 400) -> Part:
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-k", only]
    path, alongside_others = f"tests/cuda/{file}", {"OMP_NUM_THREADS": "1"}
    return Part(f"{path} {only}".strip(), ["pytest", *options, path], limit, alongside_others)


def on_shape(program: str, shape: str, folder: str, limit: float, *more: str) -> Part:
    arguments = [f"tools.gpu.{program}", shape, f"{folder}/{shape}", *more]
    return Part(" ".join([program, shape, *more]), arguments, limit)


def compiling(sm: str, work: str) -> Part:
    environment = {"TRITON_INTERPRET": "0"}
    return Part(f"compile sm_{sm} {work}", ["tools.gpu.compile", sm, work], 1800, environment)


def without_gpu(report: Report, folder: str, every_target: bool) -> None:
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    chosen = itertools.product(TARGETS, ("hot", *DTYPES)) if every_target else QUICK_TARGETS
    checks = [tests("", "not test_kernels and not test_self_check", 900)]
    checks += [tests(f"test_{name}.py", limit=900) for name in ("self_check", "kernels")]
    checks += [on_shape("model", "tiny", folder, 200), *itertools.starmap(compiling, chosen)]
    report.run(checks, os.cpu_count() or 1)
    report.run([on_shape(program, "tiny", folder, 200) for program in ("speed", "peer")], 2)


def with_gpu(report: Report, folder: str, shapes: list[str]) -> None:
    """The most important parts come first, since the last may find no time left."""
    os.environ["TRITON_INTERPRET"] = "0"
    kinds = ("bfloat16", "not float", "float16 and not bfloat16", "float32")
    checks = [on_shape("model", shape, folder, CHECKS_SECONDS) for shape in shapes]
    checks += [tests(file, only, CHECKS_SECONDS) for only in kinds[:2] for file in LONG_FILES]
    others = {path.name for path in (ROOT / "tests/cuda").glob("test_*.py")} - {*LONG_FILES}
    checks += [tests(file, limit=CHECKS_SECONDS) for file in sorted(others)]
    checks += [tests(file, only, CHECKS_SECONDS) for only in kinds[2:] for file in LONG_FILES]
    report.run(checks, os.cpu_count() or 1)
    timed = [on_shape("speed", shape, folder, 120) for shape in shapes]
    timed[1:1] = [on_shape("speed", shapes[0], folder, 150, "int4")]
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

    for model, rate in (("llama-3-8b", 170), ("llama-3-8b int4", 300)):
        if solo := figures.get(f"speed {model}", {}).get("solo_tokens_per_s"):
            note(f"{model}: {rate} tokens/s for one stream", solo, solo >= rate)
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
    parser.add_argument("--every-target", action="store_true", help="compile for all six")
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), help="the report")
    parser.add_argument("--shapes", nargs="+", choices=REAL_SHAPES, help="only these, on a GPU")
    options = parser.parse_args()
    if options.no_gpu and options.shapes:
        parser.error("--shapes needs a GPU")
    if options.every_target and not options.no_gpu:
        parser.error("--every-target needs --no-gpu")
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(f"these modules are missing: {', '.join(missing)}; see docs/gpu.md")

    about = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")}
    about |= {"python": platform.python_version(), "gpu": "" if options.no_gpu else gpu_name()}
    report = Report(options.json, math.inf if options.no_gpu else SECONDS, about)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_HUB_OFFLINE": "1", "MINIVLLM_STATE_DIR": f"{folder}/state"}
        if options.no_gpu:
            without_gpu(report, folder, options.every_target)
        else:
            with_gpu(report, folder, options.shapes or REAL_SHAPES)
    failed = [name for name, part in report.parts.items() if not part["ok"]]
    print(f"failed: {', '.join(failed)}" if failed else "every part passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
