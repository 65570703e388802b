"""Norms, products and the sampler against the reference backend, given the same rounded inputs."""

import functools

import pytest
import torch

from minivllm import LLM
from minivllm.kernels.rounding import quantize
from tests.support import tiny
from tests.support.codes import KINDS, random_codes
from tests.support.cuda import (
    ON_GPU,
    REFERENCE,
    assert_agrees,
    cuda_backend,
    each_dtype,
    exact_interpreter,
    random,
    run_rows,
)
from tests.support.engine import generate_with_logits, greedy, logprob_error
from tests.support.kernels import linear_weight, random_logits, sample
from tests.support.quantized_checkpoints import LLAMA, put_in, read_sample


@each_dtype
@pytest.mark.parametrize(
    ("width", "centred"), [(39, True), (768, True), (54, False), (4096, False)]
)
def test_norms(dtype, width, centred):
    def compute(backend):
        bias = random(dtype, width, seed=1) if centred else None
        norm = backend.ops.load_norm(random(dtype, width), bias, 0.1, centred)
        return run_rows(backend, random(dtype, 3, width) + 1, lambda x: backend.ops.norm(x, norm))

    assert_agrees(compute, dtype)


ON_VIEWS = {
    "scale": lambda ops, x, y: ops.scale(x, 0.3, ops.scale(y, -2)),
    "gate": lambda ops, x, y: ops.gate(ops.gate(x, y), y, "silu"),
    "one gate": lambda ops, x, y: ops.gate(x, ops.columns(y, 4, 1), "sigmoid", ops.scale(y, 1)),
    "soft_cap": lambda ops, x, y: ops.concat([ops.soft_cap(x, 1.5), y]),
    "norm": lambda ops, x, y: ops.norm(x, ops.load_norm(torch.arange(39.0), None, 0.1, False)),
    "norm_heads": lambda ops, x, y: ops.concat(
        [ops.norm_heads(x, ops.load_norm(torch.arange(20.0), None, 0.1, False), 10), y]
    ),
    "float32 weights": lambda ops, x, y: ops.linear(
        x, ops.load_linear(ops.pack_linear(random(torch.float32, 9, 39), torch.ones(9), False))
    ),
}


@each_dtype
@pytest.mark.parametrize("name", ON_VIEWS)
def test_ops_on_views_of_columns(dtype, name):
    def compute(backend):
        def operation(rows):
            x, y = (backend.ops.columns(rows, start, 39) for start in (1, 40))
            return ON_VIEWS[name](backend.ops, x, y)

        return run_rows(backend, 2 * random(dtype, 3, 80), operation)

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

        up, down = matrix(wide * (1 + gated), hidden, gated), matrix(hidden, wide)

        def mlp(x):
            return backend.ops.linear(backend.ops.linear(x, up, activation), down, residual=x)

        return run_rows(backend, 3 * random(dtype, rows, hidden), mlp)

    assert_agrees(compute, dtype, deterministic)


@each_dtype
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "hidden", "wide"), [(2, 300, 83), (67, 39, 70), (130, 64, 32)])
def test_products_with_quantized_weights(dtype, bits, rows, hidden, wide):
    def compute(backend):
        def matrix(outputs, inputs, gated=False):
            weight = quantize(random(dtype, outputs, inputs) / inputs**0.5, bits)
            return linear_weight(backend, weight, random(dtype, outputs), gated=gated)

        up, down = matrix(2 * wide, hidden, True), matrix(hidden, wide)

        def mlp(x):
            return backend.ops.linear(backend.ops.linear(x, up, "silu"), down, residual=x)

        return run_rows(backend, quantize(random(dtype, rows, hidden), 8), mlp)

    assert_agrees(compute, dtype)


@each_dtype
def test_a_quantized_row_has_the_same_bits_in_any_batch(dtype, monkeypatch):
    exact_interpreter(monkeypatch)
    backend = cuda_backend(deterministic=True)
    table = quantize(random(dtype, 70, 150), 8)
    matrix = linear_weight(backend, quantize(random(dtype, 9, 150), 4))
    few, many = (
        run_rows(backend, table.rows(slice(n)), lambda x: backend.ops.linear(x, matrix))
        for n in (2, 70)
    )
    assert torch.equal(few, many[:2])


each_kind = pytest.mark.parametrize("kind", KINDS)


@each_dtype
@each_kind
def test_products_with_every_kind_of_codes(dtype, kind):
    """The depth ends inside a block and inside a tile. On a GPU, each tile size is tried."""

    def compute(rows, backend):
        matrix = linear_weight(backend, random_codes(kind, 37, 300, dtype))
        return run_rows(backend, random(dtype, rows, 300), lambda x: backend.ops.linear(x, matrix))

    for rows in (2, 67, 130) if ON_GPU else (2,):
        assert_agrees(functools.partial(compute, rows), dtype)


@each_kind
def test_an_embedding_of_any_kind_gives_the_dequantized_rows(kind):
    backend, table = cuda_backend(), random_codes(kind, 3, 1100)
    found = run_rows(backend, table, lambda rows: rows).float()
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
    table = random(torch.float16, 20, 300)
    matrix = linear_weight(backend, random_codes(kind, 9, 300, torch.float16))
    few, many = (
        run_rows(backend, table[:n], lambda x: backend.ops.linear(x, matrix)) for n in (2, 20)
    )
    assert torch.equal(few, many[:2])


def test_a_checkpoint_of_codes_and_floats_runs_from_its_packed_file(tmp_path):
    reference = put_in(tiny.build(tmp_path, **LLAMA), *read_sample("ct-g-idx"))
    llm = LLM(tmp_path, device="cuda", max_batch_size=1, max_batch_tokens=4)
    (result,) = generate_with_logits(llm, [tiny.ids(3)], greedy(2))
    assert logprob_error(reference, tiny.ids(3), *result) < 0.002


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
