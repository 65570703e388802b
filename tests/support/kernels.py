"""Drive a backend directly. Rows come in through an embedding table, and go out as logits."""

import numpy as np
import torch
from hypothesis import strategies as st

from minivllm.kernels.batch import BLOCK_SIZE, NO_BLOCK, Batch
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


def run_steps(backend, table, operation, steps, specs, describe=lambda *_: None):
    """Return `operation(batch, x)` for all rows. A step has a count of tokens for each sequence.

    Each sequence goes through the rows of `table` in order, from a start of its own. After a
    span is added, `describe(batch, sequence, start, count)` may say more of it.
    """
    ops, groups, embedding = backend.ops, cache_groups(specs), linear_weight(backend, table)
    sequences, length = len(steps[0]), int(np.sum(steps, axis=0).max())
    blocks = sequences * -(-length // BLOCK_SIZE)
    ids = [np.random.default_rng(group).permutation(blocks) for group in range(len(groups))]
    tables = np.reshape(ids, (len(groups), sequences, blocks // sequences)).swapaxes(0, 1)

    def forward(batch):
        x = ops.embed(batch, embedding)
        logits = ops.select_logit_rows(batch, ops.columns(x, 0, 1)) if specs else None
        return ops.select_hidden(batch, operation(batch, x)), logits

    batch = Batch(max(map(sum, steps)) + 1, sequences, length, len(groups))
    pools = [backend.kv_pool(group, blocks + 1, length) for group in groups]
    runner = backend.bind(forward, batch, pools, torch.ones(1, dtype=torch.bool))
    known, results = np.zeros(sequences, int), []
    for counts in steps:
        batch.clear()
        for index, (count, start) in enumerate(zip(counts, known, strict=True)):
            if count:
                own = zip(groups, tables[index], strict=True)
                table_now = [_as_kept(*each, start, start + count, blocks) for each in own]
                tokens = (np.arange(start, start + count) + 29 * index) % len(table)
                batch.add_prefill(tokens, start, np.reshape(table_now, tables[index].shape))
                describe(batch, index, start, count)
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
