"""Experts, windows and recurrent state keep the same bits, whatever happens around a request."""

import pytest
import torch

from minivllm import LLM, SamplingParams
from tests.support import tiny
from tests.support.engine import change, greedy, lose_worker, scheduler_of
from tests.support.invariance import Subject, unrelated

KINDS = ["mixtral", "qwen3_moe", "granite", "granitemoe", "gpt_oss", "phi3", "smollm3"]
FAMILIES = {kind: {"kind": kind} for kind in (*KINDS, "gemma4_text", *tiny.HYBRIDS)}
FAMILIES["gemma4 with experts"] = {"kind": "gemma4_text"} | tiny.GEMMA4_MIXTURE
PRECISIONS = {"granitemoe": "int4", "qwen3_next": "int8", "gpt_oss": "fp32"}
REPEATING = SamplingParams(
    max_tokens=70, logprobs=2, seed=3, ignore_eos=True, logit_bias=dict.fromkeys(range(10, 13), 20)
)


@pytest.fixture(scope="module", params=FAMILIES)
def subject(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.build(folder, dtype=torch.bfloat16, **FAMILIES[request.param])
    precision = PRECISIONS.get(request.param, "auto")
    return Subject(folder, unrelated([1, 32, 33, 63, 130]), 36, precision=precision)


@pytest.mark.parametrize(("chunk", "threads"), [(1, 1), (7, 1), (45, 5), (512, 2)])
def test_in_a_crowd_at_any_chunk_size(subject, chunk, threads):
    subject.assert_same_together(subject.load(max_batch_tokens=chunk, threads=threads))


def test_after_a_prefix_hit_and_from_a_snapshot(subject):
    first, second = subject.load(), subject.load()
    subject.assert_same_together(first)
    change(first, "save", name=(name := subject.model.name))
    assert change(second, "load", name=name).content["recomputed_tokens"] == 0
    for llm in (first, second):
        hits = [each.cached_tokens for each in subject.assert_same_together(llm)]
        assert hits == [0, 0, 32, 32, 128]


def test_after_preemption(subject):
    llm = subject.load(kv_cache_tokens=192)
    subject.assert_same_together(llm)
    assert scheduler_of(llm).preemptions > 0


@pytest.mark.parametrize("method", ["ngram", "self", "draft"])
def test_under_speculation(subject, method):
    if method == "self" and subject.settings["precision"] == "int4":
        pytest.skip("it has no narrower copy")
    draft = subject.model if method == "draft" else None
    llm = subject.load(speculation=method, draft_model=draft, min_acceptance=0)
    ours, right = (
        each.generate(subject.prompts[2:4], REPEATING)
        for each in (llm, subject.load(speculation="off"))
    )
    assert [each.logprobs for each in ours] == [each.logprobs for each in right]
    figures = scheduler_of(llm).speculation.spec_stats.figures()
    assert figures["accepted_tokens"] > 5
    if draft:  # it is the model itself, so only a wrong state could make it differ
        assert figures["acceptance_rate"] == 1


def test_after_the_worker_is_lost(subject):
    llm = subject.load(speculation="off")
    worker = llm._ring.worker
    lose_worker(llm, after_steps=40)
    ours, right = (each.generate(subject.prompts, REPEATING) for each in (llm, subject.load()))
    assert [each.logprobs for each in ours] == [each.logprobs for each in right]
    assert llm._ring.worker is not worker


@pytest.mark.parametrize("kind", tiny.HYBRIDS)
def test_a_conversation_is_reused_up_to_where_it_branches(kind, tmp_path):
    """With so small a cache, no checkpoint comes from the even grid."""
    llm, cold = (LLM(tiny.build(tmp_path, kind), prefix_cache_mb=mb) for mb in (2, 0))

    def cached_tokens(prompt):
        [ours], [right] = (each.generate([prompt], greedy(40, logprobs=1)) for each in (llm, cold))
        assert ours.logprobs == right.logprobs
        return ours.cached_tokens, ours.token_ids

    system, question = tiny.ids(70, seed=1), tiny.ids(65, seed=2)
    _, reply = cached_tokens(system + question)
    assert cached_tokens(system + question + reply + tiny.ids(9))[0] == 160  # a second turn
    assert cached_tokens(system + question[:-9] + tiny.ids(30))[0] == 96  # the prompt's end changed
    cached_tokens(system + tiny.ids(60, seed=3))  # this one shows where the system prompt ends
    assert cached_tokens(system + tiny.ids(60, seed=4))[0] == 64
