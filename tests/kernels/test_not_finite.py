"""A NaN or an infinity reaches the logits, is reported, and harms no other sequence."""

import pytest
import torch

from minivllm.kernels.batch import Batch
from minivllm.kernels.cache_spec import AttentionSpec
from minivllm.kernels.cpu.backend import CpuBackend
from minivllm.kernels.reference.backend import ReferenceBackend
from minivllm.kernels.rounding import quantize
from tests.support import tiny
from tests.support.adapters import Engine
from tests.support.kernels import TABLE, bind, linear_weight, run_steps

NAN, INF = torch.nan, torch.inf


@pytest.fixture(scope="module")
def cpu(state_dir):
    return CpuBackend(1, "auto", state_dir)


@pytest.fixture(params=["cpu", "reference", "cuda"])
def backend(request, cpu):
    if request.param == "cuda":
        from tests.support.cuda import cuda_backend

        return cuda_backend()
    return cpu if request.param == "cpu" else ReferenceBackend(torch.device("cpu"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_samples_from_broken_logits_are_named(backend):
    logits, allowed = torch.randn(6, 21), torch.arange(21) != 20
    logits[1, 17], logits[2, 3], logits[3] = NAN, INF, -INF
    logits[4, 2], logits[5, 20] = -INF, NAN  # a token that is ruled out, and one that is forbidden
    batch = Batch(6, 6, 1)
    runner = bind(backend, linear_weight(backend, logits), batch, allowed)
    for rows, broken in ((range(6), {1, 2, 3}), ([1, 0, 4], {0})):
        batch.clear()
        for row in rows:
            batch.add_decode(row, 0, TABLE)
            batch.add_sample(1, 5, 0.9, row)
        outcome = runner.start().wait()
        assert outcome.not_finite == broken
        assert all(0 <= token < 20 for token in outcome.tokens)


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("kind", [torch.bfloat16, 8, 4])
def test_rounding_the_activations_hides_none(cpu, kind, value):
    x, weight = torch.randn(3, 210), torch.randn(9, 210)
    x[1, 200] = value
    matrix = linear_weight(cpu, quantize(weight, kind) if kind in (8, 4) else weight.to(kind))
    y = run_steps(cpu, x, lambda _, rows: cpu.ops.linear(rows, matrix), [(1,), (1,), (1,)], [])
    assert y.isfinite().any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("activation", ["sigmoid", "silu", "gelu", "gelu_tanh"])
def test_activations_and_caps_hide_none(cpu, activation):
    def operation(_, rows):
        gated = cpu.ops.gate(cpu.ops.columns(rows, 0, 1), cpu.ops.columns(rows, 1, 1), activation)
        return cpu.ops.soft_cap(gated, 30)

    assert run_steps(cpu, torch.tensor([[1, NAN]]), operation, [(1,)], []).isnan().all()


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("column", [13, 23], ids=["key", "value"])
def test_the_kv_cache_hides_none(cpu, dtype, column):
    spec, qkv = AttentionSpec(0, 1, 1, 10, 1, dtype=dtype), torch.randn(3, 30)
    qkv[1, column] = NAN
    y = run_steps(cpu, qkv, lambda batch, x: cpu.ops.attention(batch, x, spec), [(1,)] * 3, [spec])
    assert y.isnan().any(1).tolist() == [False, True, True]


@pytest.mark.parametrize("kind", ["gemma4_text", "gpt_oss", "qwen3_next", "granitemoehybrid"])
def test_neither_a_neighbour_nor_the_next_owner_of_its_blocks_is_harmed(kind, tmp_path):
    engine = Engine(tiny.build(tmp_path, kind, torch.bfloat16))
    prompts = [(tiny.ids(length, seed=length), 0) for length in (50, 37)]
    before = engine.logits(prompts)
    batch = engine.loaded.batch
    for start in range(0, 90, 30):
        batch.clear()
        for index, table in enumerate(engine.tables[:2]):
            batch.add_prefill(tiny.ids(30), start, table)
            batch.add_sample(0, 0, 1, 0)
            if index == 0:
                batch.give_embeddings(
                    start, torch.full((1, tiny.LLAMA["hidden_size"]), NAN).numpy()
                )
        assert engine.loaded.runner.start().wait().not_finite == {0}
    assert all(map(torch.equal, before, engine.logits(prompts)))
