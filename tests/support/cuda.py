"""The `cuda` backend on a GPU if there is one, and otherwise in Triton's interpreter."""

from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from minivllm.kernels.batch import BLOCK_SIZE, NO_BLOCK, Batch
from minivllm.kernels.cache_spec import AttentionSpec, cache_groups
from minivllm.kernels.cuda.backend import CudaBackend
from minivllm.kernels.cuda.gpu import Gpu, Interpreter
from minivllm.kernels.cuda.ops import CudaOps as CudaOps
from minivllm.kernels.reference.backend import ReferenceBackend
from tests.support.kernels import linear_weight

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


def assert_agrees(compute, dtype, deterministic=False):
    """Row by row, so that one wrong row of many shows."""
    ours, right = compute(cuda_backend(deterministic)), compute(REFERENCE)
    assert ours.shape == right.shape
    assert ((ours - right).norm(dim=1) / right.norm(dim=1)).max() < TOLERANCE[dtype]


def run_rows(backend, table, operation):
    """`operation` on all the rows of `table`, in one step."""
    specs = [AttentionSpec(0, 1, 1, 2, 1)]
    return run_steps(backend, table, lambda _, x: operation(x), [(len(table),)], specs)


def run_steps(backend, table, operation, steps, specs):
    """Return `operation(batch, x)` for all rows. A step has a count of tokens for each sequence.

    Each sequence goes through the rows of `table` in order, from a start of its own.
    """
    ops, groups, embedding = backend.ops, cache_groups(specs), linear_weight(backend, table)
    sequences, length = len(steps[0]), int(np.sum(steps, axis=0).max())
    blocks = sequences * -(-length // BLOCK_SIZE)
    ids = [np.random.default_rng(group).permutation(blocks) for group in range(len(groups))]
    tables = np.reshape(ids, (len(groups), sequences, -1)).swapaxes(0, 1)

    def forward(batch):
        x = ops.embed(batch, embedding)
        logits = ops.select_logit_rows(batch, ops.columns(x, 0, 1))
        return ops.select_hidden(batch, operation(batch, x)), logits

    batch = Batch(max(map(sum, steps)) + 1, sequences, length, len(groups))
    pools = [backend.kv_pool(group, blocks + 1, length) for group in groups]
    with mock.patch.object(Gpu, "capture", Interpreter.capture):  # a step that pools needs no graph
        runner = backend.bind(forward, batch, pools, torch.ones(1, dtype=torch.bool))
    known, results = np.zeros(sequences, int), []
    for counts in steps:
        batch.clear()
        for index, (count, start) in enumerate(zip(counts, known, strict=True)):
            if count:
                own = zip(groups, tables[index], strict=True)
                table_now = [_as_kept(*each, start, start + count, blocks) for each in own]
                tokens = (np.arange(start, start + count) + 29 * index) % len(table)
                batch.add_prefill(tokens, start, np.array(table_now))
                batch.add_pooled(count)
        results.append(torch.from_numpy(runner.start().wait().hidden))
        known += counts
    return torch.cat(results).double()


def _as_kept(group, table, start, end, unwritten):
    """The least that a span may be given. What it must not read is a block of NaN."""
    table = table.copy()
    if group.states:
        table[: max(0, start // BLOCK_SIZE - 1)] = unwritten
        table[-(-start // BLOCK_SIZE) : max(0, end // BLOCK_SIZE - 1)] = NO_BLOCK
    elif group.window:
        table[: max(0, start + 1 - group.window) // BLOCK_SIZE] = unwritten
    return table
