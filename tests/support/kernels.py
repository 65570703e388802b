"""Drive a backend directly. Rows come in through an embedding table, and go out as logits."""

import numpy as np
import torch
from hypothesis import strategies as st

from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import AttentionSpec, cache_groups
from minivllm.kernels.noise import stream_key

TABLE = np.zeros(1, np.int32)


def linear_weight(backend, weight, bias=None, gated=False):
    return backend.ops.load_linear(backend.ops.pack_linear(weight, bias, gated))


def bind(backend, table, batch, allowed, operation=lambda rows: rows):
    ops = backend.ops

    def forward(inputs):
        selected = ops.select_hidden(inputs, ops.embed(inputs, table))
        return selected, operation(ops.select_logit_rows(inputs, selected))

    [group] = cache_groups([AttentionSpec(0, 1, 1, 2, 1)])
    return backend.bind(forward, batch, [backend.kv_pool(group, 1, 1)], allowed)


def apply(backend, table, rows, width, operation):
    """`operation` on the first `rows` rows of `table`. Its result is `width` wide."""
    batch = Batch(rows, rows, 1)
    runner = bind(backend, table, batch, torch.ones(width, dtype=torch.bool), operation)
    for row in range(rows):
        batch.add_decode(row, 0, TABLE)
        batch.add_sample(0, 0, 1, 0)
    runner.start().wait()
    return runner.logits().double()


def sample(backend, logits, samples, allowed=None):
    """A sample is (temperature, top_k, top_p, seed, choice, position, min_p)."""
    table, batch = (
        linear_weight(backend, logits[None]),
        Batch(len(samples), len(samples), 10**5 + 1),
    )
    allowed = torch.ones(len(logits), dtype=torch.bool) if allowed is None else allowed
    runner = bind(backend, table, batch, allowed)
    for temperature, top_k, top_p, seed, choice, position, *min_p in samples:
        batch.add_decode(0, position, TABLE)
        batch.add_sample(temperature, top_k, top_p, stream_key(seed, choice), *min_p)
    return runner.start().wait().tokens


def random_logits(size, spread=2.0, seed=0):
    return spread * torch.randn(size, generator=torch.Generator().manual_seed(seed))


SAMPLES = st.tuples(
    st.sampled_from([0, 1e-40, 0.1, 0.7, 1, 2, 100]),
    st.sampled_from([-1, 0, 1, 2, 40, 10**6]),
    st.sampled_from([0, 1e-9, 0.5, 0.9, 1]),
    st.integers(-(2**63), 2**64 - 1),
    st.integers(0, 3),
    st.integers(0, 10**5),
    st.sampled_from([0, 0, 1e-40, 0.05, 0.5, 1]),
)
