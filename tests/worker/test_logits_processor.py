"""Penalties, biases, logprobs and embeddings on tiny checkpoints, against transformers."""

import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from minivllm import LLM, RequestError, SamplingParams
from minivllm.api.pooling import EmbeddingBody
from minivllm.kernels.batch import pending_sample
from minivllm.kernels.logit_ops import AdjustLogits
from minivllm.wire.messages import Sampling
from minivllm.worker.sampling.logits_processor import LogitsProcessor
from tests.support import tiny
from tests.support.engine import greedy, oracle, request, scheduler_of

PROMPT = tiny.ids(70)
KNOWN = len(tiny.tokenizer())


@pytest.fixture(scope="module", params=["auto", "reference"])
def llm(request, tiny_llama):
    return LLM(tiny_llama, backend=request.param, max_batch_tokens=37)


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return oracle(tiny_llama).requires_grad_(False)


def test_penalties_and_biases(llm, reference):
    """transformers has the repetition penalty; the other three follow OpenAI's formula."""
    fields = {"repetition_penalty": 1.3, "presence_penalty": -1.5, "frequency_penalty": 0.4}
    biases = {7: 2.5, PROMPT[0]: 3.0, llm.generate(PROMPT, greedy(1))[0].token_ids[0]: -100}
    tokens = llm.generate(PROMPT, greedy(60, **fields, logit_bias=biases))[0].token_ids
    penalize = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for made, logits in enumerate(reference(torch.tensor([PROMPT + tokens])).logits[0, 69:-1]):
        logits = penalize(torch.tensor([PROMPT + tokens[:made]]), logits[None])[0]
        counts = torch.tensor(tokens[:made], dtype=torch.long).bincount(minlength=len(logits))
        logits -= 0.4 * counts - 1.5 * (counts > 0)
        logits[list(biases)] += torch.tensor(list(biases.values()))
        assert tokens[made] == logits[:KNOWN].argmax()
    assert 5 < len(set(tokens)) < 60


def test_min_p_keeps_what_transformers_keeps(llm, reference):
    logits = reference(torch.tensor([PROMPT[:2]])).logits[:, -1, :KNOWN] / 1.5
    allowed = transformers.MinPLogitsWarper(0.3)(None, logits)[0].isfinite().nonzero().flatten()
    params = SamplingParams(max_tokens=1, n=128, temperature=1.5, min_p=0.3, seed=0)
    assert {c.token_ids[0] for c in llm.generate(PROMPT[:2], params)} == set(allowed.tolist())
    assert 2 < len(allowed) < 30


def test_logprobs_of_a_prompt_in_chunks_and_of_the_reply(llm, reference):
    params = SamplingParams(max_tokens=5, echo=True, logprobs=20, seed=0, ignore_eos=True)
    [found] = llm.generate(PROMPT, params)
    exact = reference(torch.tensor([PROMPT + found.token_ids])).logits[0, :-1].log_softmax(-1)
    assert [entry.token_id for entry in found.logprobs] == PROMPT + found.token_ids
    for entry, row in zip(found.logprobs[1:], exact, strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=0.002)
        assert list(entry.top.values()) == pytest.approx(row.topk(20).values.tolist(), abs=0.002)
        assert list(entry.top.values()) == pytest.approx(row[list(entry.top)].tolist(), abs=0.002)


def every_kind(lengths):
    adjusted = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logprobs": 2, "n": 2}
    for length in lengths:
        prompt = tiny.ids(length)
        seeded = {"max_tokens": 70, "seed": length}
        yield request(f"logprobs {length}", prompt, SamplingParams(**seeded, echo=True, logprobs=3))
        yield request(f"read {length}", prompt, SamplingParams(max_tokens=0, echo=True, logprobs=0))
        yield request(
            f"penalized {length}", prompt, SamplingParams(**seeded, **adjusted, ignore_eos=True)
        )
        yield request(
            f"guided {length}",
            prompt,
            SamplingParams(**seeded, response_format={"type": "json_object"}),
        )
        yield EmbeddingBody.check({"input": prompt}).message(f"pooled {length}")


def test_every_kind_of_request_is_the_same_cold_cached_in_a_crowd_and_preempted(tiny_llama):
    def results(llm, at_once=None):
        found = llm._ring.gather(every_kind([1, 31, 32, 33, 63, 64, 65]), at_once)
        return {r.id: [(c.text, c.tokens, c.logprobs, c.embedding) for c in cs] for r, cs in found}

    cold = results(LLM(tiny_llama, prefix_cache_mb=0), at_once=1)
    warm = LLM(tiny_llama)
    cramped = LLM(tiny_llama, kv_cache_tokens=192, max_batch_tokens=9, threads=3)
    assert results(warm) == results(warm) == results(cramped) == cold
    assert scheduler_of(cramped).preemptions
    cramped.generate("My", greedy(1))
    assert not cramped._ring.worker.grammars._by_request


def test_the_pooling_is_the_checkpoints(tmp_path):
    """An embedding model as sentence-transformers saves one: with no head, and its own files."""
    base = transformers.AutoModel.from_pretrained(tiny.build(tmp_path)).requires_grad_(False)
    base.save_pretrained(tmp_path)
    (config := tmp_path / "1_Pooling/config.json").parent.mkdir()
    states = base(torch.tensor([PROMPT])).last_hidden_state[0]
    weights = torch.arange(1.0, 71)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    each = [
        states[0],
        states.amax(0),
        states.mean(0),
        states.sum(0) / 70**0.5,
        weights @ states / weights.sum(),
        states[-1],
    ]
    for written, vector in [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, states[-1]),
        ({"pooling_mode": modes}, torch.cat(each)),
    ]:
        config.write_text(json.dumps(written), "utf-8-sig")
        llm = LLM(tmp_path, max_batch_tokens=16)
        assert llm.embed(PROMPT) == [pytest.approx((vector / vector.norm()).tolist(), abs=1e-4)]
    with pytest.raises(RequestError, match="cannot generate"):
        llm.generate("My")
    (tmp_path / "modules.json").write_text(
        '[{"type": "sentence_transformers.models.Dense", "path": "2"}]'
    )
    with pytest.raises(RequestError, match="a Dense module has no 2/config"):
        LLM(tmp_path).embed("My")


@given(
    st.lists(st.integers(0, 7), min_size=1, max_size=5),
    st.lists(st.integers(0, 7), min_size=1, max_size=6),
    st.sampled_from([-1, 0, 1, 3]),
    st.sampled_from([1, 1.3]),
)
def test_a_token_on_the_device_is_penalized_to_the_bit_as_on_the_host(prompt, reply, last, factor):
    params = Sampling(0, 0, 1, 0, repetition_penalty=factor, repeat_last_n=last)
    params.presence_penalty, params.frequency_penalty, params.logit_bias = 0.3, 0.7, [(2, 1.1)]

    def adjusted(tokens, previous):
        other, processor = (LogitsProcessor(params, prompt, None) for _ in range(2))
        processor.update(prompt + tokens)
        both = AdjustLogits({0: other.adjustment(), 2: processor.adjustment()}, 8)
        return both.apply(torch.linspace(-3, 3, 24).view(8, 3).T, previous)[1]

    pending = adjusted([*reply[:-1], pending_sample(1)], torch.tensor([5, reply[-1]]))
    assert torch.equal(pending, adjusted(reply, None))
