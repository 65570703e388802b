"""Routing and the grouped products against the reference backend."""

import pytest
import torch

from minivllm.kernels.ops import ExpertsSpec
from minivllm.kernels.rounding import quantize
from tests.support.codes import KINDS, random_codes
from tests.support.cuda import (
    ON_GPU,
    assert_agrees,
    cuda_backend,
    each_dtype,
    exact_interpreter,
    random,
    run_rows,
)

HIDDEN, INNER = 39, 20


def floats(dtype):
    return lambda outputs, inputs: 2 * random(dtype, outputs, inputs) / inputs**0.5


def mixture(backend, dtype, rows, spec, matrix, extras=False, logits=None):
    """With `extras` it has biases in float32, a scale for each expert, and a residual."""
    ops = backend.ops

    def load(outputs, inputs, gated):
        bias = 4 * random(torch.float32, spec.count * outputs) if extras else None
        weight = matrix(spec.count * outputs, inputs)
        return ops.load_linear(ops.pack_linear(weight, bias, gated, spec.count))

    def operation(x):
        weights = load(2 * INNER, HIDDEN, True), load(HIDDEN, INNER, False)
        scales = ops.load_vector(random(torch.float32, spec.count)) if extras else None
        inputs, by = ops.columns(x, 0, HIDDEN), ops.columns(x, HIDDEN, spec.count)
        return ops.experts(
            inputs, by, weights, spec, scales, ops.scale(inputs, 1) if extras else None
        )

    if logits is None:  # in halves, so that there are ties
        logits = (2 * random(dtype, 1200, spec.count)).round() / 2
    table = torch.cat([random(dtype, 1200, HIDDEN)[:rows], logits[:rows].to(dtype)], dim=1)
    return run_rows(backend, table, operation)


@each_dtype
@pytest.mark.parametrize(
    ("rows", "spec", "extras"),
    [
        (1, ExpertsSpec(8, 2, "silu"), False),
        (21, ExpertsSpec(5, 3, "swiglu_oai"), True),
        (70, ExpertsSpec(2, 2, "gelu_tanh"), True),  # each expert has two tiles
        (3, ExpertsSpec(6, 1, "silu", normalize=False), False),
        *[(1100, ExpertsSpec(128, 8, "silu"), True)] * ON_GPU,
    ],
    ids=str,
)
def test_experts_of_floats(dtype, rows, spec, extras):
    assert_agrees(lambda b: mixture(b, dtype, rows, spec, floats(dtype), extras), dtype)


@pytest.mark.parametrize("kind", [*KINDS, "int4"])
def test_experts_of_every_kind_of_codes(kind):
    def matrix(outputs, inputs):
        if kind == "int4":
            return quantize(floats(torch.float32)(outputs, inputs), 4)
        return random_codes(kind, outputs, inputs)

    spec = ExpertsSpec(3, 1 + ON_GPU, "swiglu_oai" if kind == "MXFP4" else "silu")
    logits = torch.tensor([[0.0, 1, 2]]).repeat(300, 1)
    for rows in (2, 67, 300) if ON_GPU else (2,):
        assert_agrees(
            lambda b, n=rows: mixture(b, torch.float32, n, spec, matrix, kind == "MXFP4", logits),
            torch.float32,
        )


def test_only_the_chosen_experts_get_tiles_and_padding_chooses_none(monkeypatch):
    from minivllm.kernels.cuda import kernels, routing

    routed = []

    def spy(*args):
        routed.append(routing.route(*args))
        return routed[-1]

    monkeypatch.setattr(kernels.Kernels, "route", staticmethod(spy))
    logits = torch.eye(8)[[5, 2, 5]]  # three rows, in a bucket of four
    mixture(
        cuda_backend(),
        torch.float32,
        3,
        ExpertsSpec(8, 1, "silu"),
        floats(torch.float32),
        logits=logits,
    )
    groups, _ = routed[-1]
    assert groups.rows == 4 and groups.counts.tolist() == [0, 0, 1, 0, 0, 2, 0, 0]
    assert groups.members[5, :2].tolist() == [0, 2]


def test_rows_are_sorted_across_several_rounds():
    from minivllm.kernels.cuda.routing import route

    logits = random(torch.float32, 700, 3)
    groups, _ = route(logits.to(cuda_backend().place), ExpertsSpec(3, 2, "silu"), None)
    chosen = logits.topk(2).indices.flatten()
    for expert, (count, pairs) in enumerate(zip(groups.counts, groups.members, strict=True)):
        assert pairs[:count].tolist() == torch.where(chosen == expert)[0].tolist()


@pytest.mark.parametrize("kind", ["floats", "MXFP4"])
def test_a_row_has_the_same_bits_in_any_batch(kind, monkeypatch):
    exact_interpreter(monkeypatch)
    dtype, spec = torch.float32, ExpertsSpec(4, 3, "silu")
    matrix = floats(dtype) if kind == "floats" else lambda *shape: random_codes(kind, *shape)
    few, many = (mixture(cuda_backend(True), dtype, rows, spec, matrix, True) for rows in (2, 23))
    assert torch.equal(few, many[:2])
