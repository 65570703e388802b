"""Compile the kernels for a GPU that is not here: `python -m tools.gpu.compile 86 hot`.

`hot` is what real models' steps launch in bf16, where no kernel may spill registers. A dtype
instead, such as `float16`, compiles every kernel, at other models' shapes too.

The backend runs as usual, but each launch stops after `triton.compile`. So the kernels get the very
arguments, and with them the specializations, that they would get on a GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from minivllm.kernels.cuda.probe import increment
from tools.gpu import launches

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most for one program
KERNELS = {"increment", "_embed", "_normalize", "_activate", "_product", "_sample"}
KERNELS |= {"_rotate_and_store", "_attend", "_merge", "_smooth_and_rotate", "_quantized_product"}
KERNELS |= {"_route", "_sort", "_weighted_sum", "_convolve", "_prepare", "_recur"}
KERNELS |= {"_attend_both_ways", "_shrink", "_expand"}


def launch_all(architecture: int, dtype: torch.dtype) -> None:
    """Models are shared out, so that each meets old and new targets, and both 16-bit types."""
    increment[(1,)](torch.zeros(1))
    launches.launch_quantized(dtype)
    turn = (architecture < 90) == (dtype == torch.float16)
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


def compile_all(architecture: int, launch: Callable[[], None]) -> list[Any]:
    launches.Compiler.architecture = architecture
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        kernel = run(function, *args, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launch()
    return list(compiled.values())


def reads_weights_ahead(kernel: Any) -> bool:
    """Whether a quantized product's codes are on their way while earlier ones are multiplied."""
    return bool(re.search(r"async_copy_global_to_local .*ptr<i8>", kernel.asm["ttgir"]))


def faults(kernel: Any, architecture: int, hot: bool) -> Iterator[str]:
    if pipelines_wgmma_from_registers(kernel):
        yield "has a pipelined WGMMA that reads registers"
    if kernel.metadata.shared > SHARED_KB[architecture] << 10:
        yield f"needs {kernel.metadata.shared} bytes of shared memory"
    if hot and (spilled := spilled_bytes(kernel)):
        yield f"spills {spilled} bytes"
    pipelined = kernel.name == "_quantized_product" and kernel.metadata.num_stages > 1
    if hot and pipelined and not reads_weights_ahead(kernel):
        yield "does not read its weights ahead"


def describe(kernel: Any) -> str:
    names = kernel.src.fn.arg_names
    sizes = (f"{names[at[0]]}={v}" for at, v in kernel.src.constants.items() if type(v) is int)
    return f"{kernel.name}({', '.join(each for each in sizes if each[0].isupper())})"


def main(architecture: int, work: str) -> None:
    if hot := work == "hot":
        kernels = compile_all(architecture, lambda: launches.launch_hot_path(torch.bfloat16))
    else:
        kernels = compile_all(architecture, lambda: launch_all(architecture, getattr(torch, work)))
        if missing := KERNELS - {kernel.name for kernel in kernels if kernel.asm["cubin"]}:
            sys.exit(f"never compiled: {sorted(missing)}")
    found = [f"{describe(k)} {fault}" for k in kernels for fault in faults(k, architecture, hot)]
    if found:
        sys.exit("\n".join(found))
    most = max(kernel.metadata.shared for kernel in kernels)
    print(json.dumps({"variants": len(kernels), "most_shared_bytes": most}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
