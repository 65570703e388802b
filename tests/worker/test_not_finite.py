"""A request for which the model gives NaN fails, and no other does."""

import pytest
from safetensors.torch import load_file, save_file

from minivllm import LLM, RequestError, SamplingParams
from minivllm.scheduler.disk.costs import Costs
from tests.support import tiny

GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logit_bias={350: -100})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Token 350 is finite, but its square is not."""
    folder = tiny.build(tmp_path_factory.mktemp("overflowing"), "gpt2", tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["transformer.wte.weight"][350] = 3e38
    weights["transformer.wte.weight"][350, ::2] *= -1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, kv_cache_tokens=96, max_batch_tokens=48)


@pytest.mark.parametrize("asked", ["tokens", "prompt logprobs", "an embedding"])
def test_it_is_an_error_and_leaves_nothing_behind_in_the_pool(llm, asked):
    [expected] = llm.generate([tiny.ids(20, 1) * 2], GREEDY)
    prompt = [*tiny.ids(40), 350, *tiny.ids(30)]
    with pytest.raises(RequestError, match="NaN or infinity") as caught:
        if asked == "an embedding":
            llm.embed([prompt])
        else:
            scoring = SamplingParams(max_tokens=0, echo=True, logprobs=1)
            llm.generate([prompt], GREEDY if asked == "tokens" else scoring)
    assert caught.value.status == 500
    assert llm.generate([prompt[:40]], GREEDY)[0].cached_tokens == 0
    assert llm.generate([tiny.ids(20, 1) * 2], GREEDY)[0].text == expected.text


def test_it_leaves_nothing_behind_on_disk(folder, monkeypatch):
    """The first chunk is written, with rows that token 350 spoils, before the last one fails."""
    monkeypatch.setattr(Costs, "choose_reading", lambda *_: True)  # a tiny model computes quickly
    prefix = tiny.ids(40, seed=2)
    settings = {"backend": "reference", "max_batch_tokens": 48, "disk_cache_mb": 50}
    with pytest.raises(RequestError, match="NaN or infinity"):
        LLM(folder, **settings).generate([[*prefix, 350, *tiny.ids(190)]], GREEDY)
    [after] = LLM(folder, **settings).generate([prefix], GREEDY)
    assert after.cached_tokens == 0
