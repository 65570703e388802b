"""The `cuda` backend on a GPU if there is one, and otherwise in Triton's interpreter."""

from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.cuda.backend import CudaBackend
from minivllm.kernels.cuda.gpu import Gpu, Interpreter
from minivllm.kernels.cuda.ops import CudaOps as CudaOps
from minivllm.kernels.reference.backend import ReferenceBackend
from tests.support import kernels

ON_GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]  # the interpreter has no bf16
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
REFERENCE = ReferenceBackend(torch.device("cpu"))
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def exact_interpreter(monkeypatch):
    """The interpreter multiplies through BLAS, which rounds a row by its place in the tile."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj", a, b, dtype=dtype))


def cuda_backend(deterministic=False):
    return CudaBackend(Gpu(torch.device("cuda", 0)) if ON_GPU else Interpreter(), deterministic)


def random(dtype, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def assert_agrees(compute, dtype, deterministic=False, error=None):
    """Row by row, so that one wrong row of many shows."""
    ours, right = compute(cuda_backend(deterministic)), compute(REFERENCE)
    assert ours.shape == right.shape
    assert ((ours - right).norm(dim=1) / right.norm(dim=1)).max() < (error or TOLERANCE[dtype])


def run_rows(backend, table, operation):
    """`operation` on all the rows of `table`, in one step."""
    specs = [AttentionSpec(0, 1, 1, 2, 1)]
    return run_steps(backend, table, lambda _, x: operation(x), [(len(table),)], specs)


def run_steps(*arguments, **options):
    with mock.patch.object(Gpu, "capture", Interpreter.capture):  # a step that pools needs no graph
        return kernels.run_steps(*arguments, **options)
