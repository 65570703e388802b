"""Compile every kernel for a GPU that is not here: `python -m tools.gpu.compile 80 bfloat16`.

The backend runs as usual, but each launch stops after `triton.compile`. So the kernels get the very
arguments, and with them the specializations, that they would get on a GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from minivllm.kernels.cuda.probe import increment
from tools.gpu import launches

SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # for sm_80's code, the limit of an RTX 3060
KERNELS = {"increment", "_embed", "_normalize", "_activate", "_product", "_sample"}
KERNELS |= {"_rotate_and_store", "_attend", "_merge", "_smooth_and_rotate", "_quantized_product"}
KERNELS |= {"_route", "_sort", "_weighted_sum", "_convolve", "_prepare", "_recur"}
KERNELS |= {"_attend_both_ways", "_shrink", "_expand"}


def launch_all(architecture: int, dtype: torch.dtype) -> None:
    """Models are shared out, so that each is compiled for both targets and in both 16-bit types."""
    increment[(1,)](torch.zeros(1))
    launches.launch_quantized(dtype)
    turn = (architecture == 80) == (dtype == torch.float16)
    launches.launch_dense(dtype, like_gpt2=turn)
    launches.launch_lora(dtype)
    for launch, models in (
        (launches.launch_encoder, launches.ENCODERS),
        (launches.launch_attention, launches.ATTENTION),
        (launches.launch_mixture, launches.MIXTURES),
        (launches.launch_recurrent, launches.RECURRENT),
    ):
        for model in list(models)[turn::2]:
            launch(dtype, model)


def pipelines_wgmma_from_registers(kernel: Any) -> bool:
    """Whether it has the pattern that ptxas before 13.3 can miscompile."""
    code = kernel.asm["ttgir"]
    from_registers = re.search(r"warp_group_dot .* : tensor<", code)
    return bool(from_registers and re.search(r"warp_group_dot_wait .*pendings = [1-9]", code))


def spilled_bytes(kernel: Any) -> int:
    """A thread's stack, which holds only what did not fit in its registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return int(re.findall(r"STACK:(\d+)", usage)[0])


def compile_all(architecture: int, dtype: torch.dtype) -> list[Any]:
    launches.Compiler.architecture = architecture
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        kernel = run(function, *args, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launch_all(architecture, dtype)
    return list(compiled.values())


def main(architecture: int, dtype: str) -> None:
    kernels = compile_all(architecture, getattr(torch, dtype))
    if missing := KERNELS - {kernel.name for kernel in kernels if kernel.asm["cubin"]}:
        sys.exit(f"never compiled: {sorted(missing)}")
    if unsafe := {kernel.name for kernel in kernels if pipelines_wgmma_from_registers(kernel)}:
        sys.exit(f"a pipelined WGMMA reads registers in {sorted(unsafe)}")
    largest = max(kernels, key=lambda kernel: kernel.metadata.shared)
    if largest.metadata.shared > SHARED_BYTES[architecture]:
        sys.exit(f"{largest.name} needs {largest.metadata.shared} bytes of shared memory")
    print(json.dumps({"variants": len(kernels), "most_shared_bytes": largest.metadata.shared}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
