from concurrent.futures import ThreadPoolExecutor

import pytest

from minivllm import LLM, RequestError, SamplingParams, SettingsError
from tests.support.engine import greedy, scheduler_of


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama)


def seeded(seed):
    return SamplingParams(max_tokens=60, seed=seed, ignore_eos=True)


def assert_nothing_is_kept(llm):
    llm.generate("My", greedy(1))  # aborts travel with the next call
    stages, scheduler = llm._ring._stages, scheduler_of(llm)
    assert not (scheduler.running or scheduler.waiting or scheduler.cache.pool.ref_counts)
    assert not (stages["detokenizer"]._writers or stages["tokenizer"]._encoding)
    assert len(llm._ring.worker.model_runner._sequences) <= 1


def test_results_come_in_the_order_of_the_prompts(llm):
    prompts, params = ["My dog", [1, 50], "My " * 400], [greedy(9), greedy(2), greedy(5)]
    together = [completion.token_ids for completion in llm.generate(prompts, params)]
    alone = [llm.generate(*pair)[0].token_ids for pair in zip(prompts, params, strict=True)]
    assert together == alone and list(map(len, alone)) == [9, 2, 5]
    assert llm.generate([]) == []


def test_a_stream_joins_to_the_completion(llm):
    assert "".join(llm.stream("My", seeded(1))) == llm.generate("My", seeded(1))[0].text


def test_closing_a_stream_stops_its_work(llm):
    stream = llm.stream("My", greedy(5000))
    next(stream)
    stream.close()
    assert_nothing_is_kept(llm)


def test_a_refused_prompt_raises_and_leaves_the_engine_usable(llm):
    with pytest.raises(RequestError, match="outside the vocabulary"):
        llm.generate(["My", [10**6]], greedy(5000))
    assert_nothing_is_kept(llm)


def test_threads_may_share_it(llm):
    with ThreadPoolExecutor(6) as pool:
        shared = list(pool.map(lambda seed: llm.generate("My", seeded(seed))[0], range(12)))
    assert shared == llm.generate(["My"] * 12, [seeded(seed) for seed in range(12)])


def test_arguments_that_would_have_no_effect_are_refused(tiny_llama):
    with pytest.raises(SettingsError, match="only to a server"):
        LLM(tiny_llama, port=1)
    with pytest.raises(RequestError, match="temprature"):
        SamplingParams(temprature=1)
