"""Encoders' attention, the rows of images, and LoRA, against torch and PEFT."""

import itertools

import pytest
import torch

from tests.support import tiny
from tests.support.cuda import (
    DTYPES,
    ON_GPU,
    TOLERANCE,
    assert_agrees,
    cuda_backend,
    each_dtype,
    exact_interpreter,
    random,
    run_steps,
)
from tests.support.engine import oracle
from tests.support.kernels import linear_weight
from tests.support.rounding import round_like_ours
from tests.support.rows import Encoder, Picture
from tests.support.strict_device import strict_device

LENGTHS = (64, 1, 70)  # the second starts where a step is cut, and the third is cut
ENCODERS = [{"reach": 20, "rope": True}, {"bias": True}]


@pytest.mark.parametrize(
    ("dtype", "options"), [*(itertools.product if ON_GPU else zip)(DTYPES, ENCODERS)], ids=str
)
def test_an_encoders_attention(dtype, options, monkeypatch):
    exact_interpreter(monkeypatch)
    encoder = Encoder(2, 10, dtype=dtype, **options)
    together = encoder.run(cuda_backend(), LENGTHS, run_steps)
    assert (together - encoder.expected(LENGTHS)).abs().max() < 3 * TOLERANCE[dtype]
    alone = encoder.run(cuda_backend(), (0, 0, LENGTHS[2]), run_steps)
    assert torch.equal(alone, together.split(LENGTHS)[2])


@each_dtype
def test_token_types_and_exact_gelu(dtype):
    def compute(backend):
        ops, table = backend.ops, random(dtype, 97, 24)
        tokens, types = (linear_weight(backend, each) for each in (table, random(dtype, 2, 24)))
        gated = linear_weight(backend, random(dtype, 40, 24) / 5, gated=True)

        def operation(batch, _):
            return ops.linear(ops.embed(batch, tokens, types=types), gated, "gelu")

        return run_steps(
            backend, table, operation, [(5, 4)], [], lambda b, *_: b.set_token_type(2, 1)
        )

    assert_agrees(compute, dtype)


@pytest.mark.parametrize("deterministic", [False, True][: 1 + ON_GPU])
def test_an_image_beside_text(deterministic):
    picture = Picture(window=21)
    steps = [(1, 71), (1, 4)]
    _, found = picture.run(cuda_backend(deterministic), steps, run_steps)
    assert (found - picture.expected()).abs().max() < 2e-5


@pytest.mark.parametrize("precision", ["int8", "fp32"][: 1 + ON_GPU])
def test_graphs_follow_adapters_as_they_come_and_go(precision, tmp_path, monkeypatch):
    """On the strict device, whose graphs repeat the very launches that were captured."""
    pytest.importorskip("peft")
    from tests.support.adapters import Engine, logprob_error, save_adapter

    exact_interpreter(monkeypatch)
    folder, prompt = tiny.build(tmp_path / "base", num_hidden_layers=1), tiny.ids(5)
    options = {"wide": {"r": 19}, "narrow": {"target_modules": ["v_proj", "gate_proj"]}}
    base = oracle(folder)
    if precision == "int8":
        round_like_ours(base, 8)
    models = [save_adapter(base, tmp_path / name, **each) for name, each in options.items()]
    settings = {"precision": precision, "max_batch_size": 1, "max_batch_tokens": 1}
    with strict_device():
        engine = Engine(folder, 15, 3, device="cuda", deterministic=True, **settings)
    [before] = engine.logits([(prompt, 0)])
    slots = [engine.load(tmp_path / name) for name in options]
    *adapted, beside = engine.logits([(prompt, slot) for slot in (*slots, 0)])
    assert torch.equal(before, beside)
    for model, logits in zip(models, adapted, strict=True):
        assert logprob_error(model, prompt, logits) < 0.002
    for name in options:
        engine.adapters.unload(name)
    assert engine.load(tmp_path / "narrow") == slots[0]
    assert torch.equal(engine.logits([(prompt, slots[0])])[0], adapted[1])
