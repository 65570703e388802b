"""What the worker and the ring do when steps run out of memory, whatever the backend."""

import pytest
import torch

from minivllm import LLM, RequestError, SamplingParams
from minivllm.kernels.interface import Run
from minivllm.wire import messages as m
from tests.support import tiny
from tests.support.engine import ready_gateway, request, scheduler_of

PROMPTS = [tiny.ids(length, seed=length) for length in (1, 40, 70)]
PARAMS = SamplingParams(max_tokens=12, seed=5, ignore_eos=True)
POISON = 350  # a token that no prompt has, and that is never sampled


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return [completion.token_ids for completion in LLM(tiny_llama).generate(PROMPTS, PARAMS)]


def short_of_memory(model, monkeypatch, fails):
    """`fails(batch, releases)` decides for each run."""
    llm = LLM(model, max_batch_tokens=64)
    releases = []
    worker = llm._ring.worker
    start = worker.loaded.main.runner.start

    def start_or_fail() -> Run:
        if fails(worker.loaded.main.batch, len(releases)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return start()

    monkeypatch.setattr(worker.loaded.main.runner, "start", start_or_fail)
    monkeypatch.setattr("minivllm.kernels.device_memory.release", releases.append)
    return llm, releases


def poisoned(batch, _):
    return POISON in batch.tokens[: batch.row_count]


def test_freeing_memory_comes_first_and_may_be_enough(tiny_llama, monkeypatch, expected):
    llm, releases = short_of_memory(tiny_llama, monkeypatch, lambda _, released: not released)
    assert [c.token_ids for c in llm.generate(PROMPTS, PARAMS)] == expected
    assert len(releases) == 1


@pytest.mark.parametrize("room", [1, 2, 20])
def test_smaller_parts_give_the_same_tokens(tiny_llama, monkeypatch, expected, room):
    llm, releases = short_of_memory(tiny_llama, monkeypatch, lambda b, _: b.row_count > room)
    assert [c.token_ids for c in llm.generate(PROMPTS, PARAMS)] == expected
    assert releases


def test_only_a_request_that_cannot_run_alone_fails(tiny_llama, monkeypatch, expected):
    llm, _ = short_of_memory(tiny_llama, monkeypatch, poisoned)
    beside = llm._ring.run([request("beside", PROMPTS[0], PARAMS)])
    first = next(beside)
    with pytest.raises(RequestError, match="out of memory") as caught:
        llm.generate([*PROMPTS[2][:45], POISON, *tiny.ids(100)], PARAMS)
    assert (caught.value.code, caught.value.status) == ("out_of_memory", 503)
    assert [delta.token for _, delta, _ in [first, *beside]] == expected[0]
    assert not scheduler_of(llm).cache.pool.ref_counts


def test_blocks_that_a_failed_step_left_empty_are_not_reused(tiny_llama, monkeypatch, expected):
    broken = [True]
    llm, _ = short_of_memory(tiny_llama, monkeypatch, lambda *_: broken)
    with pytest.raises(RequestError):
        llm.generate(PROMPTS[2], PARAMS)
    broken.clear()
    [completion] = llm.generate(PROMPTS[2], PARAMS)
    assert (completion.cached_tokens, completion.token_ids) == (0, expected[2])


def test_a_stream_that_fails_keeps_its_tokens_and_gets_the_error():
    gateway = ready_gateway()
    with gateway.exchange(request("a", "My", PARAMS)) as reply:
        gateway.handle(m.Deltas({"a/0": 1}, [delta := m.OutputDelta("a/0", 1, "dog")]))
        gateway.handle(m.RequestFailed("a", "no room", "out_of_memory", None, 503))
        assert (gateway.take(reply), reply.error.status) == ([(0, delta)], 503)


def test_a_failed_allocation_shrinks_later_batches(tiny_llama, monkeypatch):
    llm, _ = short_of_memory(tiny_llama, monkeypatch, lambda _, released: not released)
    llm.generate(PROMPTS, PARAMS)
    assert scheduler_of(llm).limits.batch_tokens == 32
