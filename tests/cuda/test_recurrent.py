"""The convolution and linear attention against the reference backend, over several steps."""

import pytest
import torch

from minivllm.kernels.cache_spec import ConvSpec, RecurrentSpec
from minivllm.kernels.torch_pool import TorchKVPool
from tests.support.cuda import DTYPES, ON_GPU, assert_agrees, cuda_backend, random, run_steps

# Tokens for each of two sequences. The first step keeps no first block, and all have padding.
STEPS = [(65, 2), (1, 2), (2, 1)]
# Spans begin at a block's first, second and last slot.
CUTS = [(1,), (30,), (1,), (1,), (3,)]
SPECS = [
    RecurrentSpec(0, "delta", 6, 2, 10, 7),
    RecurrentSpec(0, "ssm", 4, 2, 12, 5, tiled=True),
    RecurrentSpec(0, "delta", 2, 1, 128, 32),  # a program has lanes of only one head
    *[RecurrentSpec(0, "delta", 32, 16, 128, 128), RecurrentSpec(0, "ssm", 48, 1, 128, 64)]
    * ON_GPU,
]


def with_dtypes(cases):
    """The interpreter is slow, so there only the first case runs in 16 bits."""
    pairs = [(d, c) for d in DTYPES for c in (cases if ON_GPU or d == torch.float32 else cases[:1])]
    return pytest.mark.parametrize(("dtype", "case"), pairs, ids=str)


@pytest.fixture(autouse=True)
def guarded_pools(monkeypatch):
    """NO_BLOCK would be the block before a pool's first, which must stay unwritten."""
    guards = []

    def of_states(group, blocks, place):
        floats = sum(spec.floats for spec in group.states)
        whole = torch.full((1 + blocks, floats), torch.nan, device=place)
        guards.append(whole[0])
        return TorchKVPool(group, whole[1:], 0)

    monkeypatch.setattr(TorchKVPool, "of_states", of_states)
    yield
    assert all(guard.isnan().all() for guard in guards)


def convolve(backend, dtype, steps, channels, taps, activation):
    ops, spec = backend.ops, ConvSpec(1, channels, taps)
    weight = ops.load_vector(random(torch.float32, taps + 1, channels))

    def operation(batch, x):
        return ops.causal_conv(batch, ops.columns(x, 3, channels), weight, spec, activation)

    table = random(dtype, 97, channels + 3)
    return run_steps(backend, table, operation, steps, [ConvSpec(0, 5, 2), spec])


def recur(backend, dtype, steps, spec):
    ops = backend.ops
    width = 2 * spec.key_heads * spec.key_size + spec.heads * spec.value_size
    gates = spec.heads * (2 if spec.rule == "delta" else 1)
    rates, bias, skip = random(torch.float32, 3, spec.heads)
    weight = ops.load_vector(torch.stack([-rates.exp(), 2 * bias - 4, skip]))

    def operation(batch, x):
        qkv, own = ops.columns(x, 0, width), ops.columns(x, width, gates)
        return ops.linear_attention(batch, qkv, own, weight, spec)

    table = random(dtype, 97, width + gates)
    return run_steps(backend, table, operation, steps, [ConvSpec(0, 5, 2), spec])


@with_dtypes([(39, 4, "silu"), (130, 3, None)])
def test_convolution(dtype, case):
    assert_agrees(lambda backend: convolve(backend, dtype, STEPS, *case), dtype)


@with_dtypes(SPECS)
def test_linear_attention(dtype, case):
    steps = STEPS if ON_GPU or case.key_size < 128 else [(33,), (2,)]
    assert_agrees(lambda backend: recur(backend, dtype, steps, case), dtype)


@pytest.mark.parametrize("spec", [None, *SPECS[:2], *SPECS[3:]], ids=str)
def test_the_bits_do_not_depend_on_where_a_sequence_is_cut(spec):
    def compute(steps):
        if spec:
            return recur(cuda_backend(), torch.float32, steps, spec)
        return convolve(cuda_backend(), torch.float32, steps, 39, 4, "silu")

    assert torch.equal(compute(CUTS), compute([(36,)]))
