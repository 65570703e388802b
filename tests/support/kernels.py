"""Drive a backend directly. Rows come in through an embedding table, and go out as logits."""

import numpy as np
import torch
from hypothesis import strategies as st

from minivllm.kernels.batch import Batch
from minivllm.kernels.interface import AttentionShape
from minivllm.kernels.noise import stream_key

TABLE = np.zeros(1, np.int32)


def bind(kernels, table, batch, allowed, operation=lambda rows: rows):
    def forward(inputs, _):
        kept = kernels.keep(inputs, kernels.embed(inputs, table, None))
        return kept, operation(kernels.keep_drawn(inputs, kept))

    return kernels.bind(forward, batch, kernels.kv_pool(AttentionShape(1, 1, 1, 2), 1, []), allowed)


def apply(kernels, table, rows, width, operation):
    """`operation` on the first `rows` rows of `table`. Its result is `width` wide."""
    batch = Batch(rows, rows, 1)
    runner = bind(kernels, table, batch, torch.ones(width, dtype=torch.bool), operation)
    for row in range(rows):
        batch.add_decode(row, 0, TABLE)
        batch.add_draw(0, 0, 1, 0)
    runner.start().wait()
    return runner.logits().double()


def draw(kernels, logits, draws, allowed=None):
    """A draw is (temperature, top_k, top_p, seed, choice, position, min_p)."""
    table, batch = kernels.matrix(logits[None]), Batch(len(draws), len(draws), 10**5 + 1)
    allowed = torch.ones(len(logits), dtype=torch.bool) if allowed is None else allowed
    runner = bind(kernels, table, batch, allowed)
    for temperature, top_k, top_p, seed, choice, position, *min_p in draws:
        batch.add_decode(0, position, TABLE)
        batch.add_draw(temperature, top_k, top_p, stream_key(seed, choice), *min_p)
    return runner.start().wait().tokens


def random_logits(size, spread=2.0, seed=0):
    return spread * torch.randn(size, generator=torch.Generator().manual_seed(seed))


DRAWS = st.tuples(
    st.sampled_from([0, 1e-40, 0.1, 0.7, 1, 2, 100]),
    st.sampled_from([-1, 0, 1, 2, 40, 10**6]),
    st.sampled_from([0, 1e-9, 0.5, 0.9, 1]),
    st.integers(-(2**63), 2**64 - 1),
    st.integers(0, 3),
    st.integers(0, 10**5),
    st.sampled_from([0, 0, 1e-40, 0.05, 0.5, 1]),
)
