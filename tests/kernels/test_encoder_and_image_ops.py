"""What encoders and images need of the CPU and of the reference backend."""

import numpy as np
import pytest
import torch

from minivllm.kernels.batch import Batch
from minivllm.kernels.cpu.backend import CpuBackend
from minivllm.kernels.reference.backend import ReferenceBackend
from tests.support.kernels import TABLE, linear_weight, run_steps
from tests.support.rows import Encoder, Picture, random

# The second starts at row 256, where the CPU cuts a step, and the fourth lies across row 512.
LENGTHS = (256, 1, 33, 300, 13)
ENCODERS = {
    "plain": Encoder(3, 10),
    "local, with rope": Encoder(2, 64, reach=20, rope=True),
    "biased": Encoder(2, 10, bias=True),
}


@pytest.fixture(scope="module")
def cpu(state_dir):
    return CpuBackend(3, "auto", state_dir)


@pytest.fixture(params=["cpu", "reference"])
def backend(request, cpu):
    return cpu if request.param == "cpu" else ReferenceBackend(torch.device("cpu"))


@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoders_attention_matches_torch(backend, kind):
    encoder = ENCODERS[kind]
    assert (encoder.run(backend, LENGTHS) - encoder.expected(LENGTHS)).abs().max() < 1e-5


@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoders_bits_do_not_depend_on_its_company(cpu, kind):
    together = ENCODERS[kind].run(cpu, LENGTHS).split(LENGTHS)
    for index, length in enumerate(LENGTHS):
        assert torch.equal(together[index], ENCODERS[kind].run(cpu, (0,) * index + (length,)))


@pytest.mark.parametrize("gated", [False, True])
def test_gelu_is_the_exact_one(backend, gated):
    x = torch.cat([torch.linspace(-9, 9, 1998), torch.tensor([-1e30, 1e30])])[:, None]
    matrix, bias = torch.tensor([[1, 0], [0, 0.5]])[: 1 + gated].T
    weight = linear_weight(backend, matrix[:, None], bias, gated)
    found = run_steps(backend, x, lambda _, h: backend.ops.linear(h, weight, "gelu"), [(2000,)], [])
    expected = torch.nn.functional.gelu(x.double()) * (0.5 if gated else 1)
    assert torch.allclose(found, expected, rtol=3e-7, atol=3e-7 if backend.packing(False) else 2e-6)


def test_token_types_last_for_one_step(backend):
    tables = [random(rows, 21) for rows in (97, 9, 2)]
    tokens, positions, types = (linear_weight(backend, table) for table in tables)

    def describe(batch, sequence, start, count):
        if sequence == 0:
            batch.set_token_type(3, 1)

    def embed(batch, _):
        return backend.ops.embed(batch, tokens, positions, types=types)

    found = run_steps(backend, tables[0], embed, [(5, 2, 0), (0, 0, 6)], [], describe)
    places = torch.tensor([*range(5), *range(2), *range(6)])
    ids = places + 29 * torch.tensor([0] * 5 + [1] * 2 + [2] * 6)
    expected = tables[0][ids] + tables[1][places] + tables[2][[0, 0, 0, 1, 1] + [0] * 8]
    assert torch.equal(found.float(), expected)


@pytest.mark.parametrize("window", [0, 21])
def test_an_image_in_any_chunks_and_the_text_beside_it(backend, cpu, window):
    picture = Picture(window)
    text, whole = picture.run(backend, [(75, 75)])
    assert (whole - picture.expected()).abs().max() < 1e-5
    if backend is cpu:
        cut = picture.run(cpu, [(1, 29), (1, 42), (70, 1), (1, 1), (2, 2)])
        assert torch.equal(torch.cat(cut), torch.cat([text, whole]))
        assert torch.equal(text, picture.run(cpu, [(75, 0)])[0])


def test_rows_outside_the_last_span_cannot_be_described():
    batch = Batch(8, 2, 32)
    batch.add_prefill([1, 2, 3], 4, TABLE)
    for position, count in ((3, 2), (6, 2)):
        with pytest.raises(ValueError, match="do not lie in the last span"):
            batch.give_embeddings(position, np.zeros((count, 5), np.float32))
