"""Whole models through the `cuda` backend: padded buckets, eager steps, and reused buffers."""

import itertools

import pytest
import torch

from minivllm import LLM, SamplingParams
from minivllm.api.pooling import EmbeddingBody
from tests.support import tiny
from tests.support.cuda import DTYPES, ON_GPU, exact_interpreter
from tests.support.engine import (
    change,
    generate_with_logits,
    greedy,
    logprob_error,
    oracle,
    request,
    scheduler_of,
)
from tests.support.rounding import round_like_ours
from tests.support.server import ROOT, Server
from tests.support.strict_device import strict_device

PROMPTS = [tiny.ids(length, seed=length) for length in (3, 31, 45)]
SEEDED = [
    SamplingParams(max_tokens=count, seed=count, top_k=50, top_p=0.9, ignore_eos=True)
    for count in (3, 6, 4)
]
KINDS = ["llama", "gpt2", "gemma3_text", "phi", "gemma2"]  # the last is on transformers' layers
LAYERED = ["gpt_oss", "gemma4_text", "qwen3_next", "lfm2", "granitemoehybrid"]
TOLERANCE = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.4}


def on_cuda(model, **settings):
    return LLM(model, device="cuda", **{"max_batch_size": 4, "max_batch_tokens": 72} | settings)


def tokens(completions):
    return [completion.token_ids for completion in completions]


def assert_same_bits(results, others):
    for (completion, logits), (other, other_logits) in zip(results, others, strict=True):
        assert completion.token_ids == other.token_ids
        assert torch.equal(logits, other_logits)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def expected(llama):
    return tokens(LLM(llama, backend="reference").generate(PROMPTS, SEEDED))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*itertools.product(KINDS, DTYPES)]
    if ON_GPU
    else [(kind, DTYPES[kind == "gpt2"]) for kind in KINDS[1:]],
    ids=str,
)
def test_logprobs_match_transformers(kind, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("minivllm.kernels.cuda.runner.GRAPH_ROWS", 16)  # so the first step is eager
    reference = oracle(tiny.build(tmp_path, kind, dtype), attn_implementation="eager")
    results = generate_with_logits(on_cuda(tmp_path), PROMPTS, greedy(4 if ON_GPU else 2))
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert logprob_error(reference, prompt, *result) < TOLERANCE[dtype]


@pytest.mark.parametrize("kind", [*LAYERED, "mixtral", "qwen3_5_text"] if ON_GPU else LAYERED)
def test_experts_windows_and_recurrent_layers_replay_with_no_wait_for_the_host(kind, tmp_path):
    """The strict device refuses to capture an op whose result the host would read."""
    reference = oracle(tiny.build(tmp_path, kind))
    with strict_device():
        llm = on_cuda(tmp_path, max_batch_size=2, max_batch_tokens=32)
    prompts = PROMPTS[::2]
    for prompt, result in zip(prompts, generate_with_logits(llm, prompts, greedy(2)), strict=True):
        assert logprob_error(reference, prompt, *result) < 0.002


def test_quantized_weights_come_from_their_file_the_second_time(tmp_path, monkeypatch):
    reference = oracle(tiny.build(tmp_path, "gpt2", n_layer=1))
    round_like_ours(reference, 4)
    for _ in range(2):
        [result] = generate_with_logits(on_cuda(tmp_path, precision="int4"), PROMPTS[:1], greedy(2))
        assert logprob_error(reference, PROMPTS[0], *result) < 0.002
        monkeypatch.setattr("minivllm.loader.formats.safetensors.quantize", None)


def test_speculation_gives_the_plain_tokens(tmp_path):
    """On the strict device, so a token that is read before it has reached the host is seen."""
    model, params = tiny.build(tmp_path, num_hidden_layers=1), greedy(8, frequency_penalty=0.1)
    with strict_device():
        llm = on_cuda(model, speculation="draft", draft_model=model)
    plain = LLM(model, backend="reference")
    each = [params, SEEDED[1]]
    assert tokens(llm.generate(PROMPTS[:2], each)) == tokens(plain.generate(PROMPTS[:2], each))
    assert scheduler_of(llm).speculation.spec_stats.figures()["accepted_tokens"] > 1


def test_replayed_graphs_give_the_bits_of_eager_launches(llama):
    with strict_device():
        llm = on_cuda(llama, prefix_cache_mb=0)
    replayed = generate_with_logits(llm, PROMPTS, SEEDED)
    llm._ring.worker.loaded.main.runner._graphs.clear()
    assert_same_bits(replayed, generate_with_logits(llm, PROMPTS, SEEDED))


def test_a_step_is_queued_before_the_last_ones_tokens_reach_the_host(llama, expected):
    with strict_device() as device:
        llm = on_cuda(llama)
    assert tokens(llm.generate(PROMPTS, SEEDED)) == expected
    assert ON_GPU or device.deepest == 2


def test_penalties_and_biases_wait_for_no_step(llama):
    each = [
        greedy(7, repetition_penalty=1.8, frequency_penalty=0.4, logit_bias={7: 3, 9: 3}),
        greedy(7, repetition_penalty=3, repeat_last_n=2, presence_penalty=-1),
    ]
    with strict_device() as device:
        llm = on_cuda(llama)
    right = LLM(llama, backend="reference").generate(PROMPTS[:2], each)
    assert tokens(llm.generate(PROMPTS[:2], each)) == tokens(right)
    assert ON_GPU or device.deepest == 2


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else DTYPES[:1], ids=str)
def test_deterministic_results_do_not_depend_on_batch_chunks_cache_or_preemption(
    dtype, tmp_path, monkeypatch
):
    exact_interpreter(monkeypatch)
    model = tiny.build(tmp_path, dtype=dtype, num_hidden_layers=2 if ON_GPU else 1)
    prompts = [tiny.ids(length, seed=length) for length in (2, 30, 66)]
    llm = on_cuda(model, deterministic=True)
    alone = [generate_with_logits(llm, [p], s)[0] for p, s in zip(prompts, SEEDED, strict=True)]
    again = generate_with_logits(llm, prompts, SEEDED)
    assert_same_bits(alone, again)
    assert again[2][0].cached_tokens == 64

    cramped = on_cuda(model, deterministic=True, max_batch_tokens=27, kv_cache_tokens=96)
    twice = generate_with_logits(cramped, [prompts[1]] * 2, SEEDED[1])
    assert_same_bits([alone[1]] * 2, twice)
    assert scheduler_of(cramped).preemptions


def test_adjustments_logprobs_and_pooling_share_steps_with_plain_samples(llama, expected):
    """On the strict device, so a token or an output that the host read too soon is seen."""
    with strict_device():
        llm = on_cuda(llama)
    adjusted = {"repetition_penalty": 1.5, "logit_bias": {7: 4}, "min_p": 0.1, "seed": 1}
    work = [
        request("plain", PROMPTS[0], SEEDED[0]),
        request("echoed", PROMPTS[1], greedy(2, echo=True, logprobs=2)),
        request(
            "adjusted",
            [5],
            SamplingParams(max_tokens=4, response_format={"type": "json_object"}, **adjusted),
        ),
        EmbeddingBody.check({"input": PROMPTS[2]}).message("pooled"),
    ]
    ours, right = (
        {r.id: c[0] for r, c in each._ring.gather(work)}
        for each in (llm, LLM(llama, backend="reference"))
    )
    assert {name: c.tokens for name, c in ours.items()} == {
        name: c.tokens for name, c in right.items()
    }
    assert ours["plain"].tokens == expected[0]
    assert ours["pooled"].vector() == pytest.approx(right["pooled"].vector(), abs=1e-4)
    for found, exact in zip(ours["echoed"].logprobs, right["echoed"].logprobs, strict=True):
        assert found.logprob == pytest.approx(exact.logprob, abs=0.002)
        assert [token for token, *_ in found.top] == [token for token, *_ in exact.top]


def test_a_snapshot_and_a_larger_batch_in_the_middle_of_a_stream(llama):
    first, prompt = on_cuda(llama, max_batch_size=1, max_batch_tokens=40), PROMPTS[2][:33]
    stream = first._ring.run([request("a", prompt, greedy(4))])
    deltas = [next(stream)[1]]
    change(first, "save", name="cuda")
    assert change(first, "config", max_batch_size=2, max_batch_tokens=48).content
    deltas += [delta for _, delta, _ in stream]
    second = on_cuda(llama, max_batch_size=1, max_batch_tokens=8)
    assert change(second, "load", name="cuda").content["tokens"] == 32
    [restored] = second.generate(prompt, greedy(4))
    [right] = LLM(llama, backend="reference").generate(prompt, greedy(4))
    assert [delta.token for delta in deltas] == restored.token_ids == right.token_ids
    assert restored.cached_tokens == 32


def test_behind_the_real_processes(llama):
    flags = ["--device=cuda", "--max-batch-size=4", "--max-batch-tokens=8", "--model", llama]
    with Server(*flags, cwd=ROOT) as server:
        reply = server.wait_until_ready().generate(PROMPTS[0], **SEEDED[0].model_dump())
        stats = server.settled()
    assert reply["text"] == LLM(llama, backend="reference").generate(PROMPTS[0], SEEDED[0])[0].text
    assert stats["totals"]["padding_rows"] == 1  # 3 tokens in a bucket of 4
    memory = stats["workers"][0]["gpu_memory"]
    assert memory["tensor_bytes"] < memory["used_bytes"] if ON_GPU else memory is None
