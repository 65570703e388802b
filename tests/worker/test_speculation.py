"""Speculation changes no token and no logprob, whatever the request."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import LLM, ModelError, SamplingParams, SettingsError
from minivllm.settings import EngineSettings
from minivllm.worker.speculation.method import choose_speculation
from tests.support import tiny
from tests.support.engine import change, greedy, oracle, scheduler_of

FEW = dict.fromkeys(range(10, 14), 9)  # so that a random model repeats itself
NUMBERS = {"type": "array", "items": {"enum": [1, 22]}, "minItems": 12, "maxItems": 20}
LONG = {"max_tokens": 70, "logprobs": 2, "seed": 3}
PARAMS = [
    SamplingParams(**LONG, temperature=0, ignore_eos=True, logit_bias=FEW),
    SamplingParams(**LONG, temperature=0.4, top_k=3, ignore_eos=True),
    SamplingParams(**LONG, temperature=1, top_p=0.9, logit_bias=FEW | {2: 6}, n=2),
    SamplingParams(**LONG, logit_bias=FEW, frequency_penalty=0.2, repetition_penalty=1.1),
    SamplingParams(
        **LONG,
        response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": NUMBERS}},
    ),
    SamplingParams(**LONG, logit_bias=FEW, stop="\x07\x08\x07", echo=True),
]
PROMPTS = [tiny.ids(length, seed=length) for length in (5, 30, 45, 1, 64, 33)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("target"), "mistral")


@pytest.fixture(scope="module")
def draft(model, tmp_path_factory):
    """The model with some noise, a shorter context, and a vocabulary that is padded less."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("draft") / "model")
    torch.manual_seed(1)
    tensors = {
        name: (weight + 0.01 * torch.randn_like(weight))[:330]
        for name, weight in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", vocab_size=330, max_position_embeddings=120)
    return folder


@pytest.fixture(params=["ngram", "draft", "self"])
def speculation(request, draft):
    chosen = {"speculation": request.param, "min_acceptance": 0}
    return chosen | {"draft_model": draft if request.param == "draft" else None}


def replies(llm, prompts=PROMPTS, params=PARAMS):
    return [
        (c.token_ids, c.text, c.finish_reason, c.logprobs) for c in llm.generate(prompts, params)
    ]


def figures(llm):
    return scheduler_of(llm).speculation.spec_stats.figures()


@pytest.mark.parametrize("quantized", [False, True])
def test_each_kind_of_request_alone(model, speculation, quantized):
    narrowest = "int8" if speculation["speculation"] == "self" else "int4"
    precision = narrowest if quantized else "auto"
    plain = LLM(model, precision=precision, speculation="off")
    llm = LLM(model, precision=precision, **speculation)
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        before = figures(llm)["drafted_tokens"]
        assert replies(llm, prompt, params) == replies(plain, prompt, params)
        assert figures(llm)["drafted_tokens"] > before or params.top_k or params.stop
    assert 10 < figures(llm)["accepted_tokens"] < figures(llm)["drafted_tokens"]


def test_together_with_chunks_preemption_and_prefix_hits(model, speculation):
    right = replies(LLM(model, speculation="off"))
    llm = LLM(model, **speculation, max_batch_tokens=7, max_batch_size=4, kv_cache_tokens=224)
    assert replies(llm) == right and replies(llm) == right
    assert scheduler_of(llm).preemptions and figures(llm)["accepted_tokens"] > 10


def test_greedy_tokens_are_transformers(model, speculation):
    llm = LLM(model, **speculation)
    prompt = PROMPTS[1]
    [ours] = llm.generate(prompt, greedy(60, logit_bias=dict.fromkeys(FEW, 100)))
    logits = oracle(model)(torch.tensor([prompt + ours.token_ids[:-1]])).logits[
        0, len(prompt) - 1 :
    ]
    assert ours.token_ids == (10 + logits[:, 10:14].argmax(1)).tolist()
    assert figures(llm)["accepted_tokens"]


def test_a_model_that_drafts_for_itself_is_always_right(model):
    """The draft has the right keys, noise and penalties, through pauses and shared blocks."""
    llm = LLM(model, speculation="draft", draft_model=model, max_batch_tokens=16)
    for _ in range(2):
        replies(llm)
        replies(llm, PROMPTS[4], PARAMS[1])
    assert figures(llm)["acceptance_rate"] == 1 and figures(llm)["accepted_tokens"] > 60


def test_a_draft_reads_a_cached_prefix_only_once(model, monkeypatch):
    llm = LLM(model, speculation="draft", draft_model=model)
    rows = []
    loaded = llm._ring.worker.loaded.draft
    start = loaded.runner.start
    monkeypatch.setattr(
        loaded.runner, "start", lambda: rows.append(loaded.batch.row_count) or start()
    )
    for last in (5, 6):
        llm.generate([*tiny.ids(130), last], greedy(12))
    assert sum(count > 32 for count in rows) == 1


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_a_self_draft_reads_no_prompt_and_leaves_nothing_in_the_cache(model, monkeypatch, kv_dtype):
    settings = {"precision": "bf16", "kv_dtype": kv_dtype}
    plain = LLM(model, speculation="off", **settings)
    llm = LLM(model, speculation="self", min_acceptance=0, **settings)
    copy = llm._ring.worker.loaded.draft
    rows = set()
    start = copy.runner.start
    monkeypatch.setattr(copy.runner, "start", lambda: rows.add(copy.batch.row_count) or start())
    params = greedy(70, logprobs=2)
    [(tokens, *_)] = first = replies(llm, PROMPTS[2], params)
    assert first == replies(plain, PROMPTS[2], params)
    assert rows == {1} and figures(llm)["acceptance_rate"] > 0.25  # chance is 1 in 400
    ours, right = (each.generate(PROMPTS[2] + tokens, params)[0] for each in (llm, plain))
    assert (ours.cached_tokens, ours.logprobs) == (96, right.logprobs)
    assert copy.pools is llm._ring.worker.loaded.main.pools
    assert llm._ring.worker.ready.block_bytes == plain._ring.worker.ready.block_bytes


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ({"decoder": {"config": {}}}, "runs on transformers' layers"),
        ({"decoder": {}, "quantization": "awq", "weight_files": []}, "is quantized already"),
    ],
)
def test_a_self_draft_needs_floats_on_our_own_layers(manifest, cause):
    manifest = SimpleNamespace(name="it", **manifest)
    with pytest.raises(SettingsError, match=cause):
        choose_speculation(manifest, EngineSettings(speculation="self"), None)


def test_a_self_draft_of_four_bits_is_refused(model):
    with pytest.raises(SettingsError, match="gains nothing with precision = int4"):
        LLM(model, speculation="self", precision="int4")


def test_ids_past_the_drafts_vocabulary(model, draft):
    prompt = [400, 399, 7]
    params = greedy(20, logit_bias={400: 1, 8: 1})
    llm = LLM(model, draft_model=draft)
    assert replies(llm, prompt, params) == replies(LLM(model, speculation="off"), prompt, params)
    assert figures(llm)["drafted_tokens"]


def test_a_draft_with_another_vocabulary_is_refused(model):
    with pytest.raises(ModelError, match="draft_model gpt2 has another vocabulary"):
        LLM(model, speculation="draft", draft_model="gpt2")


def test_min_acceptance_is_live(model):
    llm = LLM(model, speculation="ngram")
    assert change(llm, "config", min_acceptance=0.9).content["min_acceptance"] == 0.9
    assert scheduler_of(llm).speculation.min_acceptance == 0.9


@pytest.mark.parametrize(
    "given", [{"speculation": "draft"}, {"speculation": "off", "draft_model": "gpt2"}]
)
def test_settings_that_disagree_about_the_draft_are_refused(model, given):
    with pytest.raises(SettingsError, match="needs"):
        LLM(model, **given)


@pytest.mark.parametrize(
    ("place", "decoder", "settings", "expected"),
    [
        ("cpu", {}, {}, "ngram"),
        ("cpu", {}, {"draft_model": "small"}, "draft"),
        ("cpu", {}, {"speculation": "off"}, "off"),
        ("cpu", {}, {"backend": "reference"}, "off"),
        ("cpu", {"config": {}}, {}, "off"),
        ("cuda", {}, {"draft_model": "small"}, "off"),
        ("cuda", {}, {"speculation": "ngram"}, "ngram"),
    ],
)
def test_what_auto_means(place, decoder, settings, expected):
    manifest = SimpleNamespace(decoder=decoder, draft=settings.get("draft_model"))
    backend = SimpleNamespace(place=torch.device(place))
    assert choose_speculation(manifest, EngineSettings(**settings), backend) == expected


def test_the_default_drafts_a_reply_that_repeats_itself(model):
    llm = LLM(model)
    llm.generate(PROMPTS[0], greedy(60, logit_bias={10: 100}))
    assert figures(llm)["accepted_tokens"] == figures(llm)["drafted_tokens"] > 0
