import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm.kernels.cpu.backend import CpuBackend
from tests.support.kernels import apply, linear_weight


def product(backend, x, weight, bias=None, activation=None):
    table, matrix = linear_weight(backend.exact, x), linear_weight(backend, weight, bias)
    return apply(
        backend,
        table,
        len(x),
        len(weight),
        lambda rows: backend.ops.linear(rows, matrix, activation),
    )


@pytest.fixture(scope="module", params=["float32", "int16"])
def backend(request, state_dir):
    chosen = CpuBackend(2, request.param, state_dir)
    chosen.exact = CpuBackend(1, "float32", state_dir)
    chosen.tolerance = 1e-6 if request.param == "float32" else 2e-4
    return chosen


def assert_close(backend, x, weight, bias=None):
    exact = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    scale = x.double().norm(dim=1)[:, None] * weight.double().norm(dim=1) + exact.abs()
    assert (
        (product(backend, x, weight, bias) - exact).abs() <= 5 * backend.tolerance * scale
    ).all()


@settings(max_examples=60)
@given(
    st.integers(1, 200),
    st.integers(1, 1700),
    st.integers(1, 300),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_any_size_and_weight_format(backend, rows, inputs, outputs, dtype):
    torch.manual_seed(rows)
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
    assert_close(backend, torch.randn(rows, inputs), weight, bias)


def test_operands_that_line_up_do_not_overflow(backend):
    """The worst case for an integer sum: each row is parallel to a column of weights."""
    ramp = torch.linspace(0.5, 1, 200)[:, None]
    flat, spike = ramp * torch.ones(500), ramp * torch.eye(500)[3]
    weight = torch.cat([flat, spike, torch.zeros(1, 500)])
    assert_close(backend, torch.cat([1e4 * weight[::20], -1e-4 * weight[::20]]), weight)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activations_over_their_whole_range(backend, activation):
    x = torch.cat([torch.linspace(-100, 100, 1999), torch.tensor([-1e6, 1e6])])[:, None]
    gelu = torch.nn.functional.gelu(x.double(), approximate="tanh")
    exact = torch.nn.functional.silu(x.double()) if activation == "silu" else gelu
    result = product(backend, x, torch.ones(1, 1), activation=activation)
    assert torch.allclose(result, exact, rtol=backend.tolerance, atol=1e-6)
