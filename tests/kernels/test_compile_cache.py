import shutil
import subprocess
import sys

from minivllm import LLM
from tests.support.server import ROOT


def compiles(package_parent, model):
    """Whether a fresh process finds that it has to compile. It stops as soon as it knows."""
    command = [sys.executable, "-Bm", "minivllm", "generate", "--prompt=a", "--max-tokens=1"]
    with subprocess.Popen(
        [*command, "--model", model], cwd=package_parent, stderr=subprocess.PIPE, text=True
    ) as process:
        verdict = next(line for line in process.stderr if "compiling" in line or "loaded" in line)
        process.kill()
    return "compiling" in verdict


def test_the_cache_is_outside_the_package_and_keyed_by_every_kernel_source(
    tiny_llama, tmp_path, state_dir
):
    LLM(tiny_llama)
    assert list(state_dir.rglob("*.nbc"))
    assert not list((ROOT / "minivllm").rglob("*.nbc"))
    assert not compiles(ROOT, tiny_llama)

    shutil.copytree(ROOT / "minivllm", tmp_path / "minivllm")
    with (tmp_path / "minivllm/kernels/cpu/tile.py").open("a") as callee:
        callee.write("# edited\n")
    assert compiles(tmp_path, tiny_llama)
