"""The CPU's kernels for each kind of quantized weight, against its dequantized values."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from minivllm.kernels.cpu.backend import CpuBackend
from minivllm.kernels.cpu.quantized.layout import SHORT_SUMS
from tests.support.codes import KINDS, random_codes
from tests.support.kernels import apply, linear_weight

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def backend(state_dir):
    return CpuBackend(2, "float32", state_dir)


def product(backend, x, weight, bias=None, activation=None, gated=False):
    table, matrix = linear_weight(backend, x), linear_weight(backend, weight, bias, gated)
    width = len(weight) // (1 + gated)
    return apply(backend, table, len(x), width, lambda x: backend.ops.linear(x, matrix, activation))


def whole_numbers(rows, inputs, order=None):
    """Activations that 8 bits hold exactly: each group that the kernel makes has a 127."""
    x = torch.randint(-127, 128, (rows, inputs), generator=torch.Generator().manual_seed(rows))
    x[:, torch.arange(inputs)[::32] if order is None else order[::32]] = 127
    return x.float()


def assert_close(found, x, weight, bias=0):
    floats = weight.floats().double()
    size = x.double().norm(dim=1)[:, None] * floats.norm(dim=1)
    assert ((found - (x.double() @ floats.T + bias)).abs() <= 1e-6 * size + 1e-6).all()


@each_kind
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 512, 70), (13, 700, 33), (50, 20, 5)])
def test_products_use_the_very_codes(backend, kind, rows, inputs, outputs):
    weight = random_codes(kind, outputs, inputs)
    x, bias = whole_numbers(rows, inputs, weight.order), torch.randn(outputs)
    assert_close(product(backend, x, weight, bias), x, weight, bias)


@each_kind
def test_the_extreme_codes_do_not_overflow(backend, kind):
    weight = random_codes(kind, 4, 256)
    if kind != "FP8":
        codes = torch.tensor([0, 2**weight.bits - 1] * 2, dtype=torch.uint8)[:, None].repeat(1, 256)
        weight = replace(weight, codes=codes)
    if extremes := KINDS[kind].get("sub_scales"):
        weight.sub_scales[:2], weight.sub_scales[2:] = extremes[1:]
    x = 127 * torch.tensor([[1.0] * 256, [-1.0] * 256, [1.0, 1.0, -1.0, -1.0] * 64])
    assert_close(product(backend, x, weight), x, weight)


@each_kind
def test_a_row_has_the_same_bits_in_any_batch(backend, kind):
    weight, x = random_codes(kind, 74, 512), torch.randn(25, 512)
    whole = product(backend, x, weight, activation="silu", gated=True)
    gate, up = (x @ weight.floats().T).chunk(2, dim=1)
    assert (whole - torch.nn.functional.silu(gate) * up).norm() < 0.02 * whole.norm()
    for rows in range(1, 13):
        assert torch.equal(product(backend, x[:rows], weight, None, "silu", True), whole[:rows])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("GPTQ", "FP8")])
def test_an_embedding_gives_the_dequantized_rows(backend, kind):
    table = random_codes(kind, 67, 300)
    found = apply(backend, linear_weight(backend, table), 67, 300, lambda rows: rows)
    assert torch.equal(found.float(), table.floats())


def test_products_of_different_kinds_join_side_by_side(backend):
    weights = [random_codes("Q4_K", 21, 256), random_codes("Q6_K", 10, 256)]
    loaded, x = [linear_weight(backend, each) for each in weights], whole_numbers(3, 256)

    def both(rows):
        return backend.ops.concat([backend.ops.linear(rows, each) for each in loaded])

    found = apply(backend, linear_weight(backend, x), 3, 31, both)
    assert torch.equal(found, torch.cat([product(backend, x, each) for each in weights], dim=1))


@pytest.mark.skipif(not SHORT_SUMS, reason="the other tests sum in 32 bits already")
def test_with_32_bit_sums_too():
    """VNNI and ARM take this path. Without AVX2, it runs here in portable instructions."""
    portable = {"NUMBA_CPU_NAME": "ivybridge", "NUMBA_CPU_FEATURES": "+avx,+fma,+f16c"}
    only = "(very_codes or extreme) and (Q4_K or Q6_K or Q8_0 or IQ4_XS)"
    command = [sys.executable, "-m", "pytest", "-qx", __file__, "-k", only]
    result = subprocess.run(command, env=os.environ | portable, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
