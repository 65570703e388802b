"""Rounding to 8 and 4 bits, and the CPU's products with the result."""

import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from minivllm import LLM, SettingsError
from minivllm.kernels import quantized, rounding
from minivllm.kernels.cpu.backend import CpuBackend
from minivllm.kernels.rounding import quantize
from tests.support import tiny
from tests.support.engine import generate_with_logits, greedy, logprob_error, oracle, worst_error
from tests.support.kernels import apply, linear_weight
from tests.support.rounding import round_like_ours

each_width = pytest.mark.parametrize("bits", [8, 4])


@pytest.fixture(scope="module")
def backend(state_dir):
    return CpuBackend(2, "auto", state_dir)


def product(backend, x, weight, bias=None):
    table, matrix = linear_weight(backend, x), linear_weight(backend, weight, bias)
    return apply(backend, table, len(x), len(weight.codes), lambda x: backend.ops.linear(x, matrix))


def error(found, right):
    return float((found - right).norm() / right.norm())


@pytest.mark.parametrize(("bits", "most"), [(8, 0.006), (4, 0.083)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_error_of_normal_weights(bits, most, dtype):
    """With no search for the scales it would be 0.086 at 4 bits."""
    torch.manual_seed(0)
    weight = (0.02 * torch.randn(2048, 300)).to(dtype).t()  # as GPT-2 stores them
    assert 0 < error(quantize(weight, bits).floats(), weight.float()) < most


def test_small_inputs_keep_their_digits_at_4_bits():
    torch.manual_seed(0)
    weight = torch.randn(500, 64) * torch.tensor([0.05, *[1.0] * 63])
    assert error(quantize(weight, 4).floats()[:, 0], weight[:, 0]) < 0.15  # not 1.6


@each_width
def test_zeros_stay_zeros(bits):
    assert not quantize(torch.zeros(3, 40), bits).floats().any()


@each_width
def test_the_codes_do_not_depend_on_the_threads(bits, monkeypatch):
    weight = torch.randn(700, 576)
    several = quantize(weight, bits)
    monkeypatch.setattr(rounding, "MAX_THREADS", 1)
    assert torch.equal(several.floats(), quantize(weight, bits).floats())


@each_width
@settings(max_examples=30)
@given(st.integers(1, 40), st.integers(1, 700), st.integers(1, 150))
def test_products_of_any_size(backend, bits, rows, inputs, outputs):
    torch.manual_seed(rows)
    x, bias = torch.randn(rows, inputs), torch.randn(outputs)
    weight = quantize(torch.randn(outputs, inputs), bits)
    scale = x.norm(dim=1)[:, None] * weight.floats().norm(dim=1) / inputs**0.5
    found = product(backend, x, weight, bias) - (x @ weight.floats().T + bias)
    assert (found.abs() <= 0.04 * scale + 1e-6).all()  # only the activations' rounding


@each_width
def test_the_largest_codes_multiply_exactly(backend, bits):
    """Sums that would saturate 16 bits, with activations that need no rounding."""
    signs = torch.tensor([[1.0], [-1.0]])
    top = 2**bits - 1
    codes = torch.tensor([[top], [bits == 8]], dtype=torch.uint8).repeat(1, 64)
    scales = torch.ones(2, 2).bfloat16()
    weight = quantized.Quantized(bits, 64, torch.float32, codes, scales, 2 ** (bits - 1))
    x = 127 * signs * torch.ones(64)
    assert torch.equal(product(backend, x, weight), (x @ weight.floats().T).double())


@pytest.mark.parametrize("kind", ["gpt2", "phi", "gemma3_text"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_model_computes_with_its_rounded_weights(kind, precision, tmp_path):
    reference = oracle(tiny.build(tmp_path, kind))
    unrounded = worst_error(tmp_path, reference, precision=precision, backend="reference")
    round_like_ours(reference, rounding.BITS[precision])
    assert worst_error(tmp_path, reference, precision=precision, backend="reference") < 0.002
    assert unrounded > 0.01

    # The CPU rounds activations too. Now and then one falls the other way, hence the median.
    reference, prompts = oracle(tmp_path), [tiny.ids(2, seed) for seed in range(15)]
    round_like_ours(reference, rounding.BITS[precision], activations=True)
    results = generate_with_logits(
        LLM(tmp_path, precision=precision, kv_dtype="fp32"), prompts, greedy(1)
    )
    errors = [logprob_error(reference, p, *r) for p, r in zip(prompts, results, strict=True)]
    assert statistics.median(errors) < 0.002


def test_weights_are_quantized_only_once(tiny_llama, monkeypatch):
    first = LLM(tiny_llama, precision="int4").generate("dog", greedy(4, logprobs=0, seed=0))
    monkeypatch.setattr("minivllm.loader.formats.safetensors.quantize", None)
    assert LLM(tiny_llama, precision="INT4").generate("dog", greedy(4, logprobs=0, seed=0)) == first


def test_another_arithmetic_is_refused(tiny_llama):
    with pytest.raises(SettingsError, match="precision = int8 has its own arithmetic"):
        LLM(tiny_llama, precision="int8", arithmetic="float32")
