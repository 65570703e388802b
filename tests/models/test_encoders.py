"""Encoders, rerankers and classifiers, against sentence-transformers and transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from minivllm import LLM
from minivllm.api.dialects.scoring import ClassifyBody, RerankBody
from minivllm.api.pooling import EmbeddingBody
from minivllm.errors import ModelError, RequestError
from minivllm.loader import screening
from minivllm.loader.prepare import prepare
from minivllm.loader.rerankers import QWEN3_PROMPT, QWEN3_TASK
from minivllm.models import registry
from tests.support import encoders, gguf_files, tiny
from tests.support.encoders import TEXTS
from tests.support.engine import lose_worker, oracle

QUERY, LONG = "a lazy dog", "my dog likes to play " * 40
ROLES = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>answer\n{% endif %}"
)


def run(llm, body, **fields):
    return [choice for _, choice in llm._run([body.check(fields).message(next(llm._ids))])]


def vectors(llm, body=EmbeddingBody, **fields):
    return np.array([choice.vector() for choice in run(llm, body, **fields)])


def scores(llm, query=QUERY, documents=TEXTS, **fields):
    return vectors(llm, RerankBody, query=query, documents=documents, **fields)[:, 0]


def close(expected, within=2e-4):
    return pytest.approx(np.asarray(expected), abs=within)


def exact(model, **settings):
    return LLM(model, precision="fp32", **settings)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoders.build(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return encoders.build_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.mark.parametrize("kind", encoders.KINDS)
def test_each_family_embeds_and_reranks_as_sentence_transformers(kind, tmp_path):
    folder = encoders.build(tmp_path / "embedder", kind)
    expected = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True)
    assert vectors(exact(folder), input=TEXTS) == close(expected)

    folder = encoders.build(tmp_path / "reranker", kind, labels=1)
    documents = ["", *TEXTS, LONG]
    expected = CrossEncoder(str(folder), max_length=150).predict([(QUERY, d) for d in documents])
    assert scores(exact(folder), QUERY, documents, truncate_prompt_tokens=150) == close(expected)


@pytest.mark.parametrize("kind", ["mpnet", "modernbert"])
def test_the_reference_backend_agrees(kind, tmp_path):
    expected = SentenceTransformer(str(encoders.build(tmp_path, kind))).encode(TEXTS)
    found = vectors(exact(tmp_path, backend="reference"), input=TEXTS, normalize=False)
    assert found == close(expected)


def test_the_screening_knows_every_encoder():
    assert set(screening.ENCODERS) == registry.ENCODERS.keys()


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_the_bits_are_the_same_alone_in_a_crowd_and_after_a_crash(precision, bert):
    texts = [LONG[: 1 + 7 * number] for number in range(30)]
    llm = LLM(bert, precision=precision)
    alone = np.concatenate([vectors(llm, input=text) for text in texts])
    expected = SentenceTransformer(str(bert)).encode(texts, normalize_embeddings=True)
    assert (alone * expected).sum(1).min() > (0.99999 if precision == "auto" else 0.999)
    assert (vectors(llm, input=texts) == alone).all()

    llm = LLM(bert, precision=precision, threads=2, max_batch_size=4, max_batch_tokens=40)
    first = llm._ring.worker.name
    lose_worker(llm, after_steps=5)
    choices = run(llm, EmbeddingBody, input=texts * 2)
    assert llm._ring.worker.name != first and llm._ring.worker.ready.block_bytes == 0
    assert [each.vector() for each in choices] == alone.tolist() * 2
    assert not any(each.finish.cached_tokens for each in choices)


@pytest.mark.parametrize("normalize", [False, True])
def test_the_modules_prompts_case_and_length_are_the_checkpoints(normalize, bert, tmp_path):
    cased = shutil.copytree(bert, tmp_path / "cased")
    encoders.tokenizer("bert", do_lower_case=False).save_pretrained(cased)
    torch.manual_seed(0)
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    layers = [
        modules.Transformer(str(cased)),
        modules.Pooling(60, modes, include_prompt=normalize),
        modules.Dense(360, 50),
        modules.LayerNorm(50),
        modules.Dense(50, 21, bias=False, activation_function=None),
        *[modules.Normalize()] * normalize,
    ]
    prompts = {"query": "query ", "document": "a page "}
    folder = tmp_path / "saved"
    SentenceTransformer(modules=layers, prompts=prompts, default_prompt_name="document").save(
        str(folder), create_model_card=False
    )
    tiny.edit_json(folder / "sentence_bert_config.json", max_seq_length=64, do_lower_case=True)
    reference, llm = SentenceTransformer(str(folder)), exact(folder)
    for ours, theirs in [
        ({}, {}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"instruction": "so "}, {"prompt": "so "}),
        ({"dimensions": 8, "normalize": True}, {"truncate_dim": 8, "normalize_embeddings": True}),
    ]:
        expected = reference.encode(TEXTS, **theirs)
        assert vectors(llm, input=TEXTS, truncate=True, **ours) == close(expected)
    with pytest.raises(RequestError, match=r"'query', 'document'|'document', 'query'"):
        vectors(llm, input="dog", prompt_name="passage")
    with pytest.raises(RequestError, match="embeddings have 21"):
        vectors(llm, input="dog", dimensions=22)

    (folder / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"no 2_Dense/model\.safetensors"):
        LLM(folder)


def test_a_long_input_is_refused_or_cut_as_asked(bert):
    llm = LLM(bert, max_model_len=12)
    fits = llm.embed("dog " * 10)
    for text, count in (("dog " * 11, "of 13"), ("dog " * 2_000_000, "of at least")):
        with pytest.raises(RequestError, match=rf"is 12 tokens, but input\[1\] .* {count}"):
            vectors(llm, input=["dog", text])
        assert vectors(llm, input=text, truncate_prompt_tokens=-1).tolist() == fits
    assert llm.embed(" " * 50_000 + "dog " * 10) == fits
    left = vectors(llm, input="a b c d", truncate_prompt_tokens=4, truncation_side="left")
    assert left.tolist() == llm.embed("c d")
    for length, cause in ((13, "over the model's limit"), (2, "cannot be cut"), (0, "at least 1")):
        with pytest.raises(RequestError, match=cause):
            vectors(llm, input="dog", truncate_prompt_tokens=length)


def test_a_pair_is_cut_as_by_a_cross_encoder(tmp_path):
    folder = encoders.build(tmp_path, labels=1)
    tiny.edit_json(folder / "config.json", sbert_ce_default_activation_function="torch.nn.Identity")
    llm, reference = exact(folder, max_model_len=20), CrossEncoder(str(folder), max_length=20)
    texts = ["dog " * 3, "a " * 9, "b " * 12, "c " * 30]
    for query in texts:
        expected = reference.predict([(query, each) for each in texts])
        assert scores(llm, query, texts, truncate=True) == close(expected)
    assert scores(llm, "a", ["b c d"], max_tokens_per_doc=2) == scores(llm, "a", ["b c"])
    with pytest.raises(RequestError, match=r"documents\[3\] makes a prompt of 34"):
        scores(llm, "a", texts)


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_classifier_gives_transformers_probabilities(problem, tmp_path):
    folder = encoders.build(tmp_path, labels=3, problem_type=problem)
    expected = transformers.pipeline("text-classification", str(folder))(TEXTS, top_k=None)
    llm = exact(folder)
    for choice, ranked in zip(run(llm, ClassifyBody, input=TEXTS), expected, strict=True):
        assert choice.text == ranked[0]["label"]
        by_label = sorted(ranked, key=lambda each: each["label"])
        assert choice.vector() == close([each["score"] for each in by_label])
    for ask, cause in [
        (lambda: scores(llm), "cannot rerank: it gives 3 scores"),
        (lambda: llm.embed("dog"), "cannot embed: it is a classifier"),
        (lambda: llm.generate("dog"), "cannot generate"),
    ]:
        with pytest.raises(RequestError, match=cause):
            ask()


def test_a_decoder_with_a_classifiers_head(tiny_llama, tmp_path):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSequenceClassification
    (model := auto.from_pretrained(tiny_llama, num_labels=4)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    expected = model(torch.tensor([tiny.ids(50)])).logits.detach()
    llm = LLM(tmp_path, max_batch_tokens=16, max_batch_size=4)
    assert vectors(llm, ClassifyBody, input=tiny.ids(50), use_activation=False) == close(expected)


@torch.no_grad()
def yes_or_no(folder, documents, task=QWEN3_TASK, model=None):
    """Score as the model card of Qwen3's rerankers does."""
    model, words = model or oracle(folder), transformers.AutoTokenizer.from_pretrained(folder)
    prompt = QWEN3_PROMPT.replace(QWEN3_TASK, task)
    found = []
    for document in documents:
        ids = words(prompt.format(query=QUERY, document=document), add_special_tokens=False)
        logits = model(torch.tensor([ids.input_ids])).logits[0, -1]
        found.append(logits[words.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1])
    return found


def test_qwen3s_reranker_answers_its_own_prompt(qwen3, tmp_path):
    llm = LLM(shutil.copytree(qwen3, tmp_path / "Qwen3-Reranker"), max_model_len=600)
    cold = scores(llm)
    assert cold == close(yes_or_no(qwen3, TEXTS))
    warm = run(llm, RerankBody, query=QUERY, documents=TEXTS)
    assert all(each.finish.cached_tokens > 200 for each in warm)
    assert [each.vector()[0] for each in warm] == cold.tolist()
    assert scores(llm, instruction="Find dogs") == close(yes_or_no(qwen3, TEXTS, "Find dogs"))

    [cut] = run(llm, RerankBody, query=QUERY, documents=["dog " * 900], truncate=True)
    [one] = run(llm, RerankBody, query=QUERY, documents=["dog"])
    kept = " ".join(["dog"] * (601 - one.finish.prompt_tokens))
    assert cut.finish.prompt_tokens == 600 and cut.vector() == close(yes_or_no(qwen3, [kept]))

    assert (scores(LLM(qwen3, pooling="rank")) == cold).all()
    with pytest.raises(RequestError, match="cannot rerank: it has no head that gives scores"):
        scores(LLM(qwen3))


def test_a_decoder_saved_as_a_cross_encoder_uses_its_template(qwen3, tmp_path):
    (shutil.copytree(qwen3, source := tmp_path / "source") / "chat_template.jinja").write_text(
        ROLES
    )
    tiny.edit_json(source / "tokenizer_config.json", pad_token="<unk>")
    saved = CrossEncoder(str(source), prompts={"web": "Find dogs"}, default_prompt_name="web")
    saved[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    saved.save(str(folder := tmp_path / "saved"), create_model_card=False)
    expected = CrossEncoder(str(folder)).predict([(QUERY, each) for each in TEXTS], batch_size=1)
    assert scores(LLM(folder)) == close(expected)


def test_a_cross_encoder_made_of_modules(bert, tmp_path):
    torch.manual_seed(0)
    last = modules.Dense(60, 1, activation_function=None, module_output_name="scores")
    layers = [modules.Transformer(str(bert)), modules.Pooling(60, "cls"), modules.LayerNorm(60)]
    CrossEncoder(modules=[*layers, last]).save(str(tmp_path), create_model_card=False)
    expected = CrossEncoder(str(tmp_path)).predict([(QUERY, each) for each in TEXTS])
    assert scores(exact(tmp_path)) == close(expected)


MODERN = {"attention.sliding_window": 18, "rope.freq_base": 160_000.0}


@pytest.mark.parametrize(
    ("kind", "labels", "architecture", "metadata"),
    [
        ("bert", 0, "bert", {"pooling_type": 1}),
        ("nomic_bert", 0, "nomic-bert", {"rope.freq_base": 1000.0}),
        ("xlm-roberta", 1, "bert", {}),
        ("modernbert", 1, "modern-bert", MODERN),
    ],
)
def test_a_gguf_file_gives_its_checkpoints_results(kind, labels, architecture, metadata, tmp_path):
    folder = encoders.build(tmp_path / "folder", kind, labels)
    file = encoders.convert(folder, tmp_path / "model.gguf", architecture, **metadata)
    if labels:
        expected = CrossEncoder(str(folder)).predict([(QUERY, each) for each in TEXTS])
        assert scores(exact(file)) == close(expected)
    else:
        expected = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True)
        assert vectors(exact(file), input=TEXTS) == close(expected)


def test_qwen3s_reranker_as_a_gguf_file(tmp_path):
    folder = tiny.build(tmp_path, "qwen3", use_sliding_window=False, layer_types=None)
    answers = load_file(folder / "model.safetensors")["lm_head.weight"][[7, 8]]
    model = gguf_files.convert(
        folder,
        file := tmp_path / "model.gguf",
        metadata={"tokenizer.chat_template.rerank": '"{query}"\n{document}?'},
        tensors={"cls.output.weight": (answers, Kind.F32), "output.weight": None},
    )
    llm = LLM(file)
    ids = llm._ring._stages["tokenizer"]._encoders.get(1)._ids(f'"{QUERY}"\ndog?', False)
    logits = model(torch.tensor([ids])).logits[0, -1, [7, 8]].detach()
    assert scores(llm, documents=["dog"]) == close(logits.softmax(0)[:1])


@pytest.mark.parametrize(
    ("cause", "kind", "config"),
    [
        ("position embedding 'relative_key'", "bert", {"position_embedding_type": "relative_key"}),
        ("the activation 'relu'", "bert", {"hidden_act": "relu"}),
        ("moe_every_n_layers = 2", "nomic_bert", {"moe_every_n_layers": 2}),
    ],
)
def test_a_variant_that_we_lack_is_refused_without_its_weights(cause, kind, config, tmp_path):
    encoders.tokenizer(kind).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | config))
    with pytest.raises(ModelError, match=cause):
        prepare(1, str(tmp_path), None, tmp_path)


def test_a_gguf_classifier_that_lost_its_pooler_is_refused(tmp_path):
    file = encoders.convert(encoders.build(tmp_path, labels=1), tmp_path / "model.gguf", "bert")
    with pytest.raises(ModelError, match="pooler the converter left out"):
        prepare(1, str(file), None, tmp_path)
