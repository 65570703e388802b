import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minivllm.kernels.cpu.backend import CpuBackend
from minivllm.kernels.reference.backend import ReferenceBackend
from tests.support.kernels import SAMPLES, random_logits, sample


@pytest.fixture(scope="module")
def backends(state_dir):
    return {
        "cpu": CpuBackend(2, "float32", state_dir),
        "reference": ReferenceBackend(torch.device("cpu")),
    }


@given(
    st.integers(1, 3000), st.sampled_from([0, 1, 30]), st.lists(SAMPLES, min_size=1, max_size=12)
)
def test_the_backends_sample_the_same_tokens(backends, size, spread, samples):
    logits = random_logits(size, spread, seed=size)
    assert sample(backends["cpu"], logits, samples) == sample(
        backends["reference"], logits, samples
    )


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1), (0.6, 5, 1), (1.5, 0, 0.8), (0.8, 12, 0.9)]
)
@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_frequencies_follow_the_distribution_of_transformers(
    backends, temperature, top_k, top_p, varied
):
    logits, count = random_logits(45), 4000
    warped = transformers.TemperatureLogitsWarper(temperature)(None, logits[None])
    warped = transformers.TopKLogitsWarper(top_k or 45)(None, warped)
    expected = count * transformers.TopPLogitsWarper(top_p)(None, warped)[0].softmax(0)
    keys = [
        [i if name == varied else 0 for name in ("seed", "choice", "position")]
        for i in range(count)
    ]
    tokens = sample(backends["cpu"], logits, [(temperature, top_k, top_p, *key) for key in keys])
    seen = torch.tensor(tokens).bincount(minlength=45)
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() < 4 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_edges_side_by_side_in_one_batch(backends, backend):
    logits = random_logits(100, spread=0.1)
    kinds = [(0, 40, 1), (5, 0, 0), (5, 1, 1), (5, 3, 1), (5, 0, 1)]
    tokens = sample(
        backends[backend], logits, [(*k, seed, 0, 0) for seed in range(900) for k in kinds]
    )
    ranked = logits.argsort(descending=True).tolist()
    assert [set(tokens[i :: len(kinds)]) for i in range(len(kinds))] == [
        set(ranked[:count]) for count in (1, 1, 1, 3, 100)
    ]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_forbidden_tokens_are_never_sampled(backends, backend):
    logits, allowed = torch.tensor([9.0, -5, 9, -5, 9]), torch.tensor([0, 1, 0, 1, 0]).bool()
    samples = [(t, k, 1, seed, 0, 0) for seed in range(30) for t, k in ((0, 0), (1, 0), (1, 4))]
    assert set(sample(backends[backend], logits, samples, allowed)) == {1, 3}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(backends, value):
    samples = [(0, 0, 1, 0, 0, 0), (1, 0, 1, 0, 0, 0), (1, 3, 0.5, 0, 0, 0)]
    assert all(
        0 <= token < 21 for token in sample(backends["cpu"], torch.full((21,), value), samples)
    )
