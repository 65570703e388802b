"""Compile every kernel for a GPU that is not here: `python -m tools.gpu.compile 80 bfloat16`.

The backend runs as usual, but each launch stops after `triton.compile`. So the kernels get the very
arguments, and with them the specializations, that they would get on a GPU.
"""

import json
import sys
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from minivllm.kernels.batch import Batch
from minivllm.kernels.cuda.backend import CudaBackend
from minivllm.kernels.cuda.gpu import Interpreter, Work
from minivllm.kernels.cuda.probe import increment
from minivllm.kernels.cuda.runner import OUTPUT_ALIGNMENT
from minivllm.kernels.interface import Attention, AttentionShape
from minivllm.kernels.quantized import quantize
from minivllm.worker.loading import warm_up

SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # for sm_80's code, the limit of an RTX 3060
KERNELS = {"increment", "_embed", "_normalize", "_activate", "_product", "_sample"}
KERNELS |= {"_rotate_and_store", "_attend", "_merge", "_even_out", "_narrow_product"}
ROWS = 80  # enough for wide tiles, and for narrow ones that are not split


class Compiler(Interpreter):
    processors, has_bf16 = 132, True

    def capture(self, works: list[Work]) -> list[Work]:
        works[0]()
        works[-1]()
        return works


def launch_layer(dtype: torch.dtype, like_gpt2: bool, head_size: int) -> None:
    backend, hidden = CudaBackend(Compiler(), deterministic=False), 768 if like_gpt2 else 4096
    products = CudaBackend(Compiler(), deterministic=True)
    shape = AttentionShape(1, *((12, 12) if like_gpt2 else (32, 8)), head_size)
    vocabulary, vector = 50_257 if like_gpt2 else 128_256, torch.ones(hidden)
    table = backend.matrix(torch.empty(1, hidden, dtype=dtype))
    norm = backend.norm(vector, vector if like_gpt2 else None, 1e-5, centred=like_gpt2)
    square, bias = torch.empty(hidden, hidden, dtype=dtype), vector if like_gpt2 else None
    up, down = products.matrix(square, bias, gated=not like_gpt2), products.matrix(square, bias)

    like_gemma = head_size == 256  # and its rope is like Phi's
    head_norms = backend.norm(torch.ones(2 * head_size), None, 1e-5, centred=False)

    def forward(inputs: Any, pool: Any) -> tuple[torch.Tensor, torch.Tensor]:
        x = backend.normalize(backend.embed(inputs, table, table if like_gpt2 else None), norm)
        products.linear(x, up, "gelu_tanh" if like_gpt2 else "silu")
        products.linear(x, down, add_to=x)
        qkv = x.new_empty(len(x), (shape.heads + 2 * shape.kv_heads) * head_size)
        if like_gemma:
            backend.normalize(x, norm, add_to=x)
            backend.normalize_heads(qkv, head_norms, shape)
        backend.attend(inputs, qkv, pool, Attention(0, 0.1, 1024 * like_gemma, 50.0 * like_gemma))
        padded = vocabulary + -vocabulary % OUTPUT_ALIGNMENT
        return x, x.new_empty(inputs.samples, padded)[:, :vocabulary]

    pool = backend.kv_pool(shape, 1, [] if like_gpt2 else [torch.empty(1, head_size >> like_gemma)])
    batch = Batch(ROWS, ROWS, 1)
    warm_up(batch, backend.bind(forward, batch, pool, torch.ones(vocabulary, dtype=torch.bool)))


def launch_quantized(dtype: torch.dtype) -> None:
    """Every tile at 4 bits, and at 8 the one that needs the most shared memory."""
    backend, weight = (
        CudaBackend(Compiler(), deterministic=False),
        torch.ones(128, 4096, dtype=dtype),
    )
    table, narrow = (backend.matrix(quantize(weight, bits), weight[:, 0]) for bits in (8, 4))
    for rows, matrix in ((1, narrow), (64, narrow), (256, narrow), (1, table), (256, table)):
        backend.linear(weight.new_empty(rows, 4096), matrix, add_to=weight.new_empty(rows, 128))
    ids = torch.zeros(1, dtype=torch.int32)
    inputs = mock.Mock(rows=1, sampled=ids, parts={"tokens": ids, "positions": ids})
    backend.embed(inputs, table, table)


def compile_all(architecture: int, dtype: torch.dtype) -> list[Any]:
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
    backend = compile_all(architecture, getattr(torch, dtype))
    if missing := KERNELS - {kernel.name for kernel in backend if kernel.asm["cubin"]}:
        sys.exit(f"never compiled: {sorted(missing)}")
    largest = max(backend, key=lambda kernel: kernel.metadata.shared)
    if largest.metadata.shared > SHARED_BYTES[architecture]:
        sys.exit(f"{largest.name} needs {largest.metadata.shared} bytes of shared memory")
    print(json.dumps({"variants": len(backend), "most_shared_bytes": largest.metadata.shared}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
