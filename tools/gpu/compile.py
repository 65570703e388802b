"""Compile every kernel for a GPU that is not here: `python -m tools.gpu.compile 80 bfloat16`.

The backend runs as usual, but each launch stops after `triton.compile`. So the kernels get the very
arguments, and with them the specializations, that they would get on a GPU.
"""

import itertools
import json
import re
import sys
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import AttentionSpec, Rope
from minivllm.kernels.cuda.backend import CudaBackend
from minivllm.kernels.cuda.gpu import Interpreter, Work
from minivllm.kernels.cuda.inputs import CudaBatch
from minivllm.kernels.cuda.ops import CudaOps
from minivllm.kernels.cuda.probe import increment
from minivllm.kernels.cuda.runner import OUTPUT_ALIGNMENT
from minivllm.kernels.rounding import quantize
from minivllm.worker.loading import warm_up
from tests.support.codes import KINDS, random_codes

SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # for sm_80's code, the limit of an RTX 3060
KERNELS = {"increment", "_embed", "_normalize", "_activate", "_product", "_sample"}
KERNELS |= {"_rotate_and_store", "_attend", "_merge", "_smooth_and_rotate", "_quantized_product"}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ROWS = 80  # enough for prefill tiles, and for decode tiles that are not split


class Compiler(Interpreter):
    sm_count = 132
    has_bf16 = True

    def capture(self, works: list[Work]) -> list[Work]:
        works[0]()
        works[-1]()
        return works


def load(ops: CudaOps, weight: Any, bias: torch.Tensor | None = None, gated: bool = False) -> Any:
    return ops.load_linear(ops.pack_linear(weight, bias, gated))


def launch_layer(dtype: torch.dtype, like_gpt2: bool, head_size: int) -> None:
    backend = CudaBackend(Compiler(), deterministic=False)
    ops, products = backend.ops, CudaOps(Compiler(), deterministic=True)
    hidden, vocabulary = (768, 50_257) if like_gpt2 else (4096, 128_256)
    heads, kv_heads = (12, 12) if like_gpt2 else (32, 8)
    bias = torch.ones(hidden) if like_gpt2 else None
    table = load(ops, torch.empty(1, hidden, dtype=dtype))
    norm = ops.load_norm(torch.ones(hidden), bias, 1e-5, centred=like_gpt2)
    square = torch.empty(hidden, hidden, dtype=dtype)
    up, down = load(products, square, bias, gated=not like_gpt2), load(products, square, bias)

    like_gemma = head_size == 256  # and its rope is like Phi's
    qk_norm = ops.load_norm(torch.ones(2 * head_size), None, 1e-5, centred=False)
    rope = None if like_gpt2 else Rope((1.0,) * (head_size // 2 >> like_gemma), 1)
    window, softcap = (1024, 50.0) if like_gemma else (0, 0.0)
    spec = AttentionSpec(0, heads, kv_heads, head_size, 0.1, window, softcap, rope)

    def forward(batch: CudaBatch) -> tuple[torch.Tensor, torch.Tensor]:
        x = ops.norm(ops.embed(batch, table, table if like_gpt2 else None), norm)
        products.linear(x, up, "gelu_tanh" if like_gpt2 else "silu")
        products.linear(x, down, residual=x)
        qkv = x.new_empty(len(x), (heads + 2 * kv_heads) * head_size)
        if like_gemma:
            ops.norm(x, norm, residual=x)
            ops.qk_norm(qkv, qk_norm, spec)
        ops.attention(batch, qkv, spec)
        padded = vocabulary + -vocabulary % OUTPUT_ALIGNMENT
        return x, x.new_empty(batch.inputs.samples, padded)[:, :vocabulary]

    pool = backend.kv_pool([spec], 1, 1)
    batch = Batch(ROWS, ROWS, 1)
    warm_up(batch, backend.bind(forward, batch, pool, torch.ones(vocabulary, dtype=torch.bool)))


def launch_quantized(dtype: torch.dtype) -> None:
    """Every tile at 4 bits, and at 8 the one that needs the most shared memory.

    The kinds that checkpoints have are shared out among the dtypes and the tiles, to save time.
    """
    ops = CudaOps(Compiler(), deterministic=False)
    weight = torch.ones(128, 4096, dtype=dtype)
    int8, int4 = (load(ops, quantize(weight, bits), weight[:, 0]) for bits in (8, 4))
    kinds = list(KINDS)[DTYPES.index(dtype) :: len(DTYPES)]
    others = [load(ops, random_codes(kind, *weight.shape, dtype)) for kind in kinds]
    launches = [(1, int4), (64, int4), (256, int4), (256, int8)]
    for rows, matrix in (*launches, *zip(itertools.cycle([64, 256, 1]), others)):
        ops.linear(weight.new_empty(rows, 4096), matrix, residual=weight.new_empty(rows, 128))
    ids = torch.zeros(1, dtype=torch.int32)
    inputs = mock.Mock(rows=1, sampled=ids, parts={"tokens": ids, "positions": ids})
    for table in others:
        ops.embed(mock.Mock(inputs=inputs), table, int8)


def pipelines_wgmma_from_registers(kernel: Any) -> bool:
    """Whether it has the pattern that ptxas before 13.3 can miscompile."""
    code = kernel.asm["ttgir"]
    from_registers = re.search(r"warp_group_dot .* : tensor<", code)
    return bool(from_registers and re.search(r"warp_group_dot_wait .*pendings = [1-9]", code))


def compile_all(architecture: int, dtype: torch.dtype) -> list[Any]:
    Compiler.architecture = architecture
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        kernel = run(function, *args, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        increment[(1,)](torch.zeros(1))
        launch_layer(dtype, like_gpt2=True, head_size=64)
        launch_layer(dtype, like_gpt2=False, head_size=128)
        launch_quantized(dtype)
        if architecture == 80:  # the largest head, where shared memory is scarce
            launch_layer(dtype, like_gpt2=False, head_size=256)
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
