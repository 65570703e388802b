"""The CPU's experts, recurrent layers and windows: against torch, and the same in any chunks."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm.kernels.batch import BLOCK_SIZE, NO_BLOCK, Batch, LogprobsRequest
from minivllm.kernels.cache_spec import AttentionSpec, ConvSpec, RecurrentSpec, cache_groups
from minivllm.kernels.cpu.backend import CpuBackend
from minivllm.kernels.ops import ExpertsSpec
from minivllm.kernels.reference.backend import ReferenceBackend
from minivllm.kernels.rounding import quantize
from tests.support.kernels import linear_weight

LENGTH = 150
BLOCKS = -(-LENGTH // BLOCK_SIZE)
CUTS = st.sets(st.integers(1, LENGTH - 1), max_size=12).map(sorted)
DECODES = list(range(60, 70))


@pytest.fixture(scope="module")
def cpu(state_dir):
    return CpuBackend(3, "auto", state_dir)


def table_for(spec, start, end):
    """Only the blocks that a scheduler must give to the rows start:end."""
    table = np.arange(BLOCKS, dtype=np.int32)
    if isinstance(spec, AttentionSpec):
        table[: max(0, start + 1 - spec.window) // BLOCK_SIZE] = NO_BLOCK
        return table
    needed = [at // BLOCK_SIZE - 1 for at in (start, end)]
    needed += [at // BLOCK_SIZE for at in (start, end) if at % BLOCK_SIZE]
    return np.where(np.isin(table, needed), table, NO_BLOCK)


def run(backend, x, build, width, spec, cuts=()):
    """Apply `build(ops)(batch, rows)` to x, a chunk at a time, in a pool that is full of NaNs."""
    ops, table, operation = backend.ops, linear_weight(backend, x), build(backend.ops)

    def forward(inputs):
        selected = ops.select_hidden(inputs, operation(inputs, ops.embed(inputs, table)))
        return selected, ops.select_logit_rows(inputs, selected)

    pool = backend.kv_pool(cache_groups([spec])[0], BLOCKS, LENGTH)
    for block in range(BLOCKS):
        pool.block(block).view(torch.uint8).fill_(255)
    batch = Batch(LENGTH, LENGTH, LENGTH)
    runner = backend.bind(forward, batch, [pool], torch.ones(width, dtype=torch.bool))
    results = []
    for start, end in itertools.pairwise([0, *cuts, LENGTH]):
        batch.clear()
        batch.add_prefill(list(range(start, end)), start, table_for(spec, start, end))
        for row in range(end - start):
            batch.add_prompt_logprob(row, LogprobsRequest(0, 0))
        runner.start().wait()
        results.append(runner.logits())
    return torch.cat(results)


def check(cpu, x, build, width, cuts, spec=None, tolerance=1e-5):
    spec = spec or AttentionSpec(0, 1, 1, 2, 1, window=1)
    whole = run(cpu, x, build, width, spec)
    expected = run(ReferenceBackend(torch.device("cpu")), x, build, width, spec, cuts)
    assert (whole - expected).abs().max() <= tolerance * expected.abs().max()
    assert torch.equal(whole, run(cpu, x, build, width, spec, sorted({*cuts, *DECODES})))


@settings(max_examples=25)
@given(
    st.sampled_from([(1, 1), (5, 2), (3, 3), (40, 6)]),
    st.sampled_from([(7, 5), (64, 32), (70, 45)]),
    st.sampled_from(["silu", "gelu_tanh", "swiglu_oai"]),
    st.sampled_from([torch.float32, torch.bfloat16, 8, 4]),
    st.booleans(),
    CUTS,
)
def test_experts(cpu, choice, sizes, activation, kind, normalize, cuts):
    torch.manual_seed(0)
    (count, top_k), (hidden, inner) = choice, sizes
    spec = ExpertsSpec(count, top_k, activation, normalize)
    floats = torch.randn(count * 2 * inner, hidden), torch.randn(count * hidden, inner)
    matrices = [quantize(each, kind) if kind in (8, 4) else each.to(kind) for each in floats]
    biases, scales = [torch.randn(len(each)) for each in floats], torch.rand(count) + 0.5
    x = torch.randn(LENGTH, hidden + count)
    x[::7, hidden:] = 1  # ties

    def build(ops):
        packed = map(ops.pack_linear, matrices, biases, (True, False), (count, count))
        weights, factors = tuple(map(ops.load_linear, packed)), ops.load_vector(scales)

        def operation(_, rows):
            inputs, logits = ops.columns(rows, 0, hidden), ops.columns(rows, hidden, count)
            return ops.experts(inputs, logits, weights, spec, factors, ops.scale(inputs, 3))

        return operation

    tolerance = {torch.float32: 1e-5, torch.bfloat16: 1e-3}.get(kind, 0.03)
    check(cpu, x, build, hidden, cuts, tolerance=tolerance)


@settings(max_examples=15)
@given(st.sampled_from([1, 37, 2100]), st.sampled_from([1, 3, 4, 32]), CUTS)
def test_causal_convolution(cpu, channels, taps, cuts):
    torch.manual_seed(0)
    spec, weight = ConvSpec(0, channels, taps), torch.randn(taps + 1, channels)

    def build(ops):
        vector = ops.load_vector(weight)
        return lambda batch, rows: ops.causal_conv(batch, rows, vector, spec, "silu")

    check(cpu, torch.randn(LENGTH, channels), build, channels, cuts, spec)


@settings(max_examples=25)
@given(
    st.sampled_from(["delta", "ssm"]),
    st.sampled_from([(1, 1), (4, 1), (6, 2)]),
    st.sampled_from([(3, 5), (37, 18), (64, 96)]),
    st.booleans(),
    st.sampled_from([0.01, 1, 100]),
    CUTS,
)
def test_linear_attention(cpu, rule, heads, sizes, tiled, forgetting, cuts):
    torch.manual_seed(0)
    spec = RecurrentSpec(0, rule, *heads, *sizes, tiled)
    weight = torch.randn(3, spec.heads)
    weight[0] = -forgetting * torch.rand(spec.heads)
    width = spec.heads * spec.value_size
    qkv, gates = 2 * spec.key_heads * spec.key_size + width, spec.heads * (1 + (rule == "delta"))

    def build(ops):
        vector = ops.load_vector(weight)
        return lambda batch, rows: ops.linear_attention(
            batch, ops.columns(rows, 0, qkv), ops.columns(rows, qkv, gates), vector, spec
        )

    check(cpu, torch.randn(LENGTH, qkv + gates), build, width, cuts, spec)


@settings(max_examples=10)
@given(st.sampled_from([1, 32, 41]), CUTS)
def test_a_window_with_sinks_reads_no_freed_block(cpu, window, cuts):
    torch.manual_seed(0)
    spec, sinks = AttentionSpec(0, 6, 2, 10, 0.3, window), 3 * torch.randn(6)

    def build(ops):
        vector = ops.load_vector(sinks)
        return lambda batch, rows: ops.attention(batch, rows, spec, vector)

    check(cpu, torch.randn(LENGTH, 100), build, 60, cuts, spec)


@pytest.mark.parametrize("activation", [None, "sigmoid", "silu", "gelu_tanh"])
@pytest.mark.parametrize("gates", [1, 21])
def test_gates_and_caps(cpu, activation, gates):
    torch.manual_seed(0)

    def build(ops):
        def operation(_, rows):
            x, gate = ops.columns(rows, 3, 21), ops.columns(rows, 24, gates)
            return ops.soft_cap(ops.gate(x, gate, activation, ops.scale(x, -0.5)), 30)

        return operation

    check(cpu, 5 * torch.randn(LENGTH, 45), build, 21, [])
