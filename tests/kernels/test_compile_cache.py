import os
import shutil
import subprocess
import sys

from minivllm import LLM
from minivllm.kernels.cpu.runtime.compile_cache import caching_in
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


def test_the_cache_is_outside_the_package_and_keyed_by_a_version(tiny_llama, tmp_path, state_dir):
    LLM(tiny_llama)
    assert list(state_dir.rglob("*.nbc"))
    assert not list((ROOT / "minivllm").rglob("*.nbc"))
    assert not compiles(ROOT, tiny_llama)

    shutil.copytree(ROOT / "minivllm", tmp_path / "minivllm")
    [source] = tmp_path.rglob("compile_cache.py")
    source.write_text(source.read_text().replace("KERNELS_VERSION = ", "KERNELS_VERSION = 1 + "))
    assert compiles(tmp_path, tiny_llama)


def test_kernels_that_are_cut_short_are_made_again(tiny_llama, tmp_path, state_dir):
    LLM(tiny_llama)
    with caching_in(state_dir) as shared, caching_in(tmp_path) as own:
        shutil.copytree(shared, own, ignore=shutil.ignore_patterns("*.tmp.*"))
    shutil.copytree(state_dir / "prepared", tmp_path / "prepared")
    cut = [*own.rglob("*.gemv-*.nbi"), *own.rglob("*.gemv_fixed_point-*.nbc")]
    for path in cut:
        os.truncate(path, path.stat().st_size // 2)
    command = [sys.executable, "-Bm", "minivllm", "generate", "--prompt=a", "--max-tokens=1"]
    command += ["--model", tiny_llama, "--state-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("is cut short") == len(cut) >= 2
