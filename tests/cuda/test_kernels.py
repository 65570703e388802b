"""Every kernel against the reference backend, which gets the same rounded inputs."""

import functools

import numpy as np
import pytest
import torch

from minivllm import LLM
from minivllm.kernels.batch import BLOCK_SIZE, Batch
from minivllm.kernels.cache_spec import AttentionSpec, Rope
from minivllm.kernels.reference.backend import ReferenceBackend
from minivllm.kernels.rounding import quantize
from tests.support import tiny
from tests.support.codes import KINDS, random_codes
from tests.support.cuda import ON_GPU, cuda_backend, each_dtype, exact_interpreter
from tests.support.engine import generate_with_logits, greedy, logprob_error
from tests.support.kernels import apply, linear_weight, random_logits, sample
from tests.support.quantized_checkpoints import LLAMA, put_in, read_sample

REFERENCE = ReferenceBackend(torch.device("cpu"))
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def random(dtype, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def assert_agrees(compute, dtype, deterministic=False):
    """Row by row, so that one wrong row of many shows."""
    ours, right = compute(cuda_backend(deterministic)), compute(REFERENCE)
    assert ours.shape == right.shape
    assert ((ours - right).norm(dim=1) / right.norm(dim=1)).max() < TOLERANCE[dtype]


@each_dtype
@pytest.mark.parametrize(
    ("width", "centred"), [(39, True), (768, True), (54, False), (4096, False)]
)
def test_norms(dtype, width, centred):
    def compute(backend):
        table, bias = (
            linear_weight(backend, random(dtype, 3, width) + 1),
            random(dtype, width, seed=1),
        )
        norm = backend.ops.load_norm(random(dtype, width), bias if centred else None, 0.1, centred)
        return apply(backend, table, 3, width, lambda rows: backend.ops.norm(rows, norm))

    assert_agrees(compute, dtype)


@each_dtype
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("rows", "hidden", "wide"), [(67, 39, 83), (2, 128, 1100)])
@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu_tanh", False)])
def test_products_with_activation_bias_and_residual(
    dtype, deterministic, rows, hidden, wide, activation, gated
):
    def compute(backend):
        def matrix(outputs, inputs, gated=False):
            bias = None if activation == "silu" else random(dtype, outputs)
            return linear_weight(
                backend, random(dtype, outputs, inputs) / inputs**0.5, bias, gated=gated
            )

        table = linear_weight(backend, 3 * random(dtype, rows, hidden))
        up, down = matrix(wide * (1 + gated), hidden, gated), matrix(hidden, wide)

        def mlp(x):
            return backend.ops.linear(backend.ops.linear(x, up, activation), down, residual=x)

        return apply(backend, table, rows, hidden, mlp)

    assert_agrees(compute, dtype, deterministic)


@each_dtype
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "hidden", "wide"), [(2, 300, 83), (67, 39, 70), (130, 64, 32)])
def test_products_with_quantized_weights(dtype, bits, rows, hidden, wide):
    def compute(backend):
        def matrix(outputs, inputs, gated=False):
            weight = quantize(random(dtype, outputs, inputs) / inputs**0.5, bits)
            return linear_weight(backend, weight, random(dtype, outputs), gated=gated)

        table = linear_weight(backend, quantize(random(dtype, rows, hidden), 8))
        up, down = matrix(2 * wide, hidden, True), matrix(hidden, wide)

        def mlp(x):
            return backend.ops.linear(backend.ops.linear(x, up, "silu"), down, residual=x)

        return apply(backend, table, rows, hidden, mlp)

    assert_agrees(compute, dtype)


@each_dtype
def test_a_quantized_row_has_the_same_bits_in_any_batch(dtype, monkeypatch):
    exact_interpreter(monkeypatch)
    backend = cuda_backend(deterministic=True)
    table, matrix = (
        linear_weight(backend, quantize(random(dtype, rows, 150), bits))
        for rows, bits in ((70, 8), (9, 4))
    )
    few, many = (
        apply(backend, table, n, 9, lambda x: backend.ops.linear(x, matrix)) for n in (2, 70)
    )
    assert torch.equal(few, many[:2])


each_kind = pytest.mark.parametrize("kind", KINDS)


@each_dtype
@each_kind
def test_products_with_every_kind_of_codes(dtype, kind):
    """The depth ends inside a block and inside a tile. On a GPU, each tile size is tried."""

    def compute(rows, backend):
        table = linear_weight(backend, random(dtype, rows, 300))
        matrix = linear_weight(backend, random_codes(kind, 37, 300, dtype))
        return apply(backend, table, rows, 37, lambda x: backend.ops.linear(x, matrix))

    for rows in (2, 67, 130) if ON_GPU else (2,):
        assert_agrees(functools.partial(compute, rows), dtype)


@each_kind
def test_an_embedding_of_any_kind_gives_the_dequantized_rows(kind):
    backend, table = cuda_backend(), random_codes(kind, 3, 1100)
    found = apply(backend, linear_weight(backend, table), 3, 1100, lambda rows: rows).float()
    torch.testing.assert_close(found, table.floats(), rtol=0, atol=1e-6 * ON_GPU)  # it may fuse


@each_kind
def test_codes_keep_their_size(kind):
    weight = random_codes(kind, 64, 512)
    factors = (weight.scales, weight.sub_scales, weight.mins, weight.sub_mins)
    held = linear_weight(cuda_backend(), weight).weight.planes
    size = 64 * 512 * weight.bits // 8 + sum(each.nbytes for each in factors if each is not None)
    assert sum(plane.nbytes for plane in held if plane is not None) == size


@pytest.mark.parametrize("kind", ["Q5_K", "GPTQ", "FP8"])
def test_a_row_of_codes_has_the_same_bits_in_any_batch(kind, monkeypatch):
    exact_interpreter(monkeypatch)
    backend = cuda_backend(deterministic=True)
    table = linear_weight(backend, random(torch.float16, 20, 300))
    matrix = linear_weight(backend, random_codes(kind, 9, 300))
    few, many = (
        apply(backend, table, n, 9, lambda x: backend.ops.linear(x, matrix)) for n in (2, 20)
    )
    assert torch.equal(few, many[:2])


def test_a_checkpoint_of_codes_and_floats_runs_from_its_packed_file(tmp_path):
    reference = put_in(tiny.build(tmp_path, **LLAMA), *read_sample("ct-g-idx"))
    llm = LLM(tmp_path, device="cuda", max_batch_size=1, max_batch_tokens=4)
    (result,) = generate_with_logits(llm, [tiny.ids(3)], greedy(2))
    assert logprob_error(reference, tiny.ids(3), *result) < 0.002


# Each step gives a number of tokens to each of four sequences.
STEPS = [(70, 31, 1, 0), (1, 1, 9, 2), (1, 1, 60, 5), (1, 0, 0, 0), (1, 1, 1, 1)]
if ON_GPU:
    STEPS += [(500, 1, 1, 9)] * 5 + [(1, 1, 1, 1), (1, 0, 0, 0)]


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "turned", "window", "softcap", "deterministic"),
    [
        (2, 2, 13, 0, 0, 0, False),
        (6, 2, 64, 64, 0, 0, False),
        (20, 1, 80, 32, 0, 2, False),
        (4, 1, 128, 128, 0, 0, False),
        (4, 1, 128, 128, 0, 0, True),
        (2, 1, 256, 256, 5, 0, True),
        (2, 1, 256, 256, 21, 0, False),
    ],
)
def test_rope_cache_and_attention(
    dtype, heads, kv_heads, size, turned, window, softcap, deterministic
):
    if not ON_GPU and dtype == torch.float16 and size != 64:
        pytest.skip("the interpreter is slow, and float32 checks these shapes more closely")
    length = sum(step[0] for step in STEPS)
    rope = Rope(tuple(random(torch.float32, turned // 2).tolist()), 1) if turned else None
    specs = [
        AttentionSpec(layer, heads, kv_heads, size, size**-0.5, window, softcap, rope)
        for layer in range(2)
    ]
    blocks = -(-length // BLOCK_SIZE)
    tables = np.random.default_rng(0).permutation(4 * blocks).astype(np.int32).reshape(4, -1)
    rows = max(map(sum, STEPS))

    def compute(backend):
        table = linear_weight(backend, random(dtype, 997, (heads + 2 * kv_heads) * size))

        def forward(inputs):
            ops = backend.ops
            mixed = ops.attention(inputs, ops.embed(inputs, table), specs[1])
            return mixed, ops.select_logit_rows(inputs, ops.select_hidden(inputs, mixed))

        batch, pool = Batch(rows, rows, length), backend.kv_pool(specs, 4 * blocks, length)
        runner = backend.bind(forward, batch, pool, torch.ones(heads * size, dtype=torch.bool))
        known, results, tokens = np.zeros(4, int), [], np.random.default_rng(0)
        for counts in STEPS:
            batch.clear()
            for count, start, blocks_of in zip(counts, known, tables, strict=True):
                if count:
                    batch.add_prefill(tokens.integers(997, size=count), start, blocks_of)
            batch.selected[:] = batch.samples["selected"] = range(rows)
            batch.selected_count = batch.sample_count = batch.row_count
            runner.start().wait()
            results.append(runner.logits())
            known += counts
        return torch.cat(results)

    assert_agrees(compute, dtype, deterministic)


@each_dtype
@pytest.mark.parametrize(
    ("size", "spread"), [(1, 1), (401, 0), (401, 2), (20_001, 4), *[(128_256, 1)] * ON_GPU]
)
def test_sampling_gives_the_reference_tokens(dtype, size, spread):
    logits = random_logits(size, spread).to(dtype)
    allowed = torch.arange(size) != (logits.argmax() if size > 1 else -1)
    rules = [(0, 40, 1), (1e-40, 0, 1), (1, 0, 1), (100, 0, 1), (0.7, 2, 1), (2, 10**6, 0.5)]
    rules += [(1, 0, 0.9), (0.8, 40, 0.95), (1, 0, 1e-9), (0.1, 300, 1)]
    seeds = [-(2**63), 2**64 - 1, *range(40 if ON_GPU else 1)]
    samples = [(*rule, seed, i % 3, 997 * i) for seed in seeds for i, rule in enumerate(rules)]
    assert sample(cuda_backend(), logits, samples, allowed) == sample(
        REFERENCE, logits, samples, allowed
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_broken_logits_still_give_a_token_of_the_vocabulary(value):
    samples = [(0, 0, 1, 0, 0, 0), (1, 0, 1, 0, 0, 0), (1, 3, 0.5, 0, 0, 0)]
    assert all(
        0 <= token < 21 for token in sample(cuda_backend(), torch.full((21,), value), samples)
    )
