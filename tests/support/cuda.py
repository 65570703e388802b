"""The `cuda` backend on a GPU if there is one, and otherwise in Triton's interpreter."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from minivllm.kernels.cuda.backend import CudaBackend
from minivllm.kernels.cuda.gpu import Gpu, Interpreter
from minivllm.kernels.cuda.ops import CudaOps as CudaOps

ON_GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]  # the interpreter has no bf16
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])


def exact_interpreter(monkeypatch):
    """The interpreter multiplies through BLAS, which rounds a row by its place in the tile."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj", a, b, dtype=dtype))


def cuda_backend(deterministic=False):
    return CudaBackend(Gpu(torch.device("cuda", 0)) if ON_GPU else Interpreter(), deterministic)
